"""The operands of a diff: a tokenizer, or any id-to-bytes table."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.errors import RequestError
from toolkit.instruments.input_limits import MAX_FILE_BYTES, read_input_file
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit.tokens.table import TokenKind, TokenTable
from toolkit.tokens.transformers_tokenizer import TransformersTokenizer

MAX_VOCAB_SIZE = 4_000_000


@dataclass(frozen=True)
class DiffOperand:
    name: str
    table: TokenTable
    tokenizer: Tokenizer | None = None
    has_kinds: bool = True  # False for a list of bytes, where control tokens and padding look alike


def load_operand(source: Any) -> DiffOperand:
    """Accept a tokenizer or its source, a transformers tokenizer, a `TokenTable`, an xgrammar
    `TokenizerInfo`, a list or dict of rows, or a JSON file with a list of rows in hex.
    """
    if isinstance(source, TokenTable):
        return DiffOperand("the table", source)
    if isinstance(source, str | os.PathLike) and _is_json_list_file(path := Path(source).expanduser()):
        return DiffOperand(path.name, _build_table(_read_hex_rows(path)), has_kinds=False)
    if isinstance(source, str | os.PathLike | Tokenizer | TransformersTokenizer):
        tokenizer = load_tokenizer(source)
        return DiffOperand(tokenizer.name, tokenizer.table, tokenizer)
    return DiffOperand("the table", _build_table(getattr(source, "decoded_vocab", source)), has_kinds=False)


def _build_table(rows: Any) -> TokenTable:
    """Convert a list of rows, {id: row} or {row: id}. A row is bytes, a string or None."""
    if isinstance(rows, Mapping):
        by_id = rows if all(isinstance(key, int) for key in rows) else {v: k for k, v in rows.items()}
        if not all(isinstance(token_id, int) and 0 <= token_id < MAX_VOCAB_SIZE for token_id in by_id):
            raise RequestError(f"A table's ids must be integers from 0 to {MAX_VOCAB_SIZE - 1:,}.")
        rows = [by_id.get(token_id) for token_id in range(max(by_id, default=-1) + 1)]
    if not isinstance(rows, Iterable):
        raise RequestError(f"A {type(rows).__name__} is neither a tokenizer nor a table from ids to bytes.")
    rows = [row.encode(errors="surrogatepass") if isinstance(row, str) else row for row in rows]
    for token_id, row in enumerate(rows):
        if row is not None and not isinstance(row, bytes):
            raise RequestError(
                f"Row {token_id} of the table is a {type(row).__name__}, not bytes or a string."
            )
    return TokenTable(
        [row or b"" for row in rows], [TokenKind.TEXT if row else TokenKind.PADDING for row in rows]
    )


def _is_json_list_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(256).decode("utf-8-sig", errors="replace").lstrip().startswith("[")


def _read_hex_rows(path: Path) -> list[bytes]:
    content = read_input_file(path, MAX_FILE_BYTES)
    try:
        return [bytes.fromhex("" if row is None else row) for row in json.loads(content)]
    except (ValueError, TypeError, RecursionError):
        raise RequestError(f'{path} must contain each id\'s bytes in hex, like ["", "61", "2062"].') from None
