"""tiktoken files: one base64 token and its rank on each line."""

import unicodedata
from base64 import b64decode
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import tiktoken

from toolkit.errors import LoadError
from toolkit.hub import read_text
from toolkit.tokens.codec import Codec, build_table

# Control tokens as {text: id}, or a list of {"id": 7, "text": "<think>", "special": false}.
AddedTokens = Mapping[str, int] | Sequence[Mapping[str, Any]]
NormalForm = Literal["NFC", "NFD", "NFKC", "NFKD"]


class TiktokenCodec(Codec):
    def __init__(self, path: Path, pattern: str, added: AddedTokens, normalizer: NormalForm | None) -> None:
        ranks = read_ranks(path)
        if any(bytes([byte]) not in ranks for byte in range(256)):
            raise LoadError(f"{path} lacks a token for some byte, which tiktoken needs.")
        if normalizer not in (None, "NFC", "NFD", "NFKC", "NFKD"):
            raise LoadError(f"The normalizer must be NFC, NFD, NFKC or NFKD, not {normalizer!r}.")
        texts = {rank: token for token, rank in ranks.items()}
        controls, markers = _partition_added_tokens(added)
        if duplicate_ids := texts.keys() & {*controls, *markers}:
            raise LoadError(f"The added token with id {min(duplicate_ids)} has the id of a token in {path}.")
        self.table = build_table(texts, controls, markers)
        self.auto_bos_id = self.markers.get("<|begin_of_text|>")
        self._normalizer = normalizer
        try:
            self._encoding = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        except ValueError as error:
            raise LoadError(f"The pattern for {path} is not a valid regular expression: {error}.") from None

    def encode(self, text: str) -> list[int]:
        normalized_text = unicodedata.normalize(self._normalizer, text) if self._normalizer else text
        return self.encode_continuation(normalized_text)

    def encode_continuation(self, text: str) -> list[int]:
        ids = self._encoding.encode(text, disallowed_special=())
        if self._encoding.decode_bytes(ids) != text.encode():
            raise ValueError("its pattern skips part of the text")
        return ids


def read_ranks(path: Path) -> dict[bytes, int]:
    ranks: dict[bytes, int] = {}
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if line.strip():
            try:
                token, rank = line.split()
                ranks[b64decode(token, validate=True)] = int(rank)
            except ValueError:
                raise LoadError(f"Line {line_number} of {path} is not a base64 token and its rank.") from None
    if len(set(ranks.values())) < len(ranks):
        raise LoadError(f"{path} assigns two tokens the same rank.")
    return ranks


def _partition_added_tokens(added: AddedTokens) -> tuple[dict[int, str], dict[int, str]]:
    """The control tokens and the markers, each by id."""
    if isinstance(added, Mapping):
        added = [{"id": token, "text": text} for text, token in added.items()]
    controls: dict[int, str] = {}
    markers: dict[int, str] = {}
    for entry in added:
        match entry:
            case {"id": int(token), "text": str(text)} | {"id": int(token), "content": str(text)} if text:
                (controls if entry.get("special", True) else markers)[token] = text
            case _:
                raise LoadError(f"Each entry of added_tokens needs an id and a text; got {entry!r}.")
    return controls, markers
