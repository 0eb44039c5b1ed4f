"""The structured-output bug: grammar token tables that are built from strings instead of bytes."""

from functools import lru_cache

from toolkit.errors import GrammarError
from toolkit.tokens import Tokenizer
from toolkit.tokens.table import TokenKind, TokenTable


def token_strings(table: TokenTable) -> list[str]:
    """A string for each id, as Tekken's `vocab()` returns: a partial character becomes U+FFFD."""
    return [
        table.control_names.get(token_id) or row.decode(errors="replace")
        for token_id, row in enumerate(table.rows)
    ]


@lru_cache(maxsize=4)  # grammars are cached by their table's identity
def collapsed_table(tokenizer: Tokenizer) -> TokenTable:
    """vLLM 0.8.2: equal strings merge in a dict, and a key's index in the sorted dict is used as its id."""
    ids = {string: token_id for token_id, string in enumerate(token_strings(tokenizer.table))}
    # The list was declared to be a SentencePiece vocabulary, where this mark stands for a space.
    strings = [string.replace("▁", " ") for string in sorted(ids, key=ids.__getitem__)]
    return _build_text_table(strings).pad_to_width(len(tokenizer))


@lru_cache(maxsize=4)
def lossy_table(tokenizer: Tokenizer) -> TokenTable:
    """vLLM 0.8.3: ids do not shift, but their bytes still come from the lossy strings."""
    return _build_text_table(token_strings(tokenizer.table))


def hugging_face_only(tokenizer: Tokenizer) -> TokenTable:
    """vLLM 0.8.2's older engine: it supports only Hugging Face tokenizer classes."""
    if tokenizer.mistral_chat:
        raise GrammarError("Unsupported tokenizer type: MistralTokenizer.")
    return tokenizer.table


def _build_text_table(strings: list[str]) -> TokenTable:
    """A list of strings does not identify control tokens, so their names are treated as text."""
    return TokenTable(
        [string.encode() for string in strings],
        [TokenKind.TEXT if string else TokenKind.PADDING for string in strings],
    )
