"""Compare two tokenizers on the same texts."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from toolkit.errors import RequestError
from toolkit.hub import read_json
from toolkit.instruments.diff.scripts import ScriptCounter
from toolkit.instruments.input_limits import MAX_FILE_BYTES, check_text_size, read_input_file
from toolkit.instruments.saved_keys import saved_keys
from toolkit.tokens import Tokenizer
from toolkit.tokens.messages import check_text
from toolkit.tokens.table import TokenTable
from toolkit_data import DATA

Texts = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
TokenBytes = list[bytes] | None  # None if the tokenizer cannot encode the text

MAX_SHRINK_CHARACTERS = 1_000_000  # the total to encode while minimizing one divergence


def load_edge_case_texts() -> list[str]:
    """The bundled corpus: many scripts, unusual whitespace, code, and control-token literals."""
    return read_json(DATA / "corpora/awkward.json")["texts"]


def iter_texts(texts: Texts | None) -> Iterator[str]:
    """Yield each string, and each non-blank line of each path."""
    if texts is None:
        texts = load_edge_case_texts()
    for text in texts if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]:
        if isinstance(text, os.PathLike):
            content = read_input_file(text, MAX_FILE_BYTES)
            if not content.strip():  # an empty comparison would report no difference
                raise RequestError(f"{text} contains no text to compare on.")
            lines = content.split("\n")
            for line_number, line in enumerate(lines, 1):  # check every line before tokenizing any
                check_text_size(line, f"Line {line_number} of {text}")
            # Not strip(): tokenizers often differ on other whitespace, such as U+00A0 and U+3000.
            yield from (line for line in lines if line.strip(" \t"))
        else:
            check_text_size(text, "A text to compare")
            check_text(text, "A text to compare")
            yield text


@dataclass(frozen=True)
class Segmenter:
    """Splits text into token bytes: encodes with `tokenizer`, and looks the ids up in `table`."""

    tokenizer: Tokenizer
    table: TokenTable

    def __call__(self, text: str) -> TokenBytes:
        try:
            tokens = list(map(self.table.rows.__getitem__, self.tokenizer.encode(text)))
        except RequestError:
            return None
        if tokens and self.tokenizer.prefix_space:  # not in the text; it would shift every offset
            tokens[:1] = [tokens[0].removeprefix(b" ")] if tokens[0] != b" " else []
        return tokens


@dataclass(frozen=True)
class Span:
    """Each tokenizer's tokens between two consecutive token boundaries that both share."""

    offset: int
    a: list[bytes]
    b: list[bytes]


@dataclass(frozen=True)
class Divergence:
    text_index: int
    text: str
    offset: int  # the byte offset of the first token that differs
    segmenters: tuple[Segmenter, Segmenter] = field(repr=False)

    def tokenize(self, text: str) -> tuple[TokenBytes, TokenBytes]:
        return self.segmenters[0](text), self.segmenters[1](text)

    @property
    def spans(self) -> list[Span]:
        """Both tokenizations of the whole text, aligned by byte offset."""
        a, b = self.tokenize(self.text)
        return list(align_tokens(a or [], b or []))

    @cached_property
    def minimal(self) -> str:
        """A 1-minimal example: it diverges, but not with any one character removed."""
        position = len(self.text.encode()[: self.offset].decode(errors="ignore"))
        window_size = 6
        while not self._diverges(
            window := self.text[max(0, position - window_size // 3) : position + window_size]
        ):
            window_size *= 3
        return _shrink_text(window, self._diverges)

    def _diverges(self, text: str) -> bool:
        a, b = self.tokenize(text)
        return a != b


@saved_keys(text_index="number", side="side", text="text", back="back", offset="offset")
@dataclass(frozen=True)
class RoundTripFailure:
    text_index: int
    side: str
    text: str
    back: bytes | None  # the decoded bytes; None if the text could not be encoded
    offset: int  # of the first byte that differs from the input


class TextDiff:
    def __init__(self, a: Segmenter, b: Segmenter, texts: Iterable[str]) -> None:
        self.text_count = 0
        self.divergences: list[Divergence] = []
        self.failed_trips: list[RoundTripFailure] = []
        counters = {"a": ScriptCounter(), "b": ScriptCounter()}
        for text_index, text in enumerate(texts):
            self.text_count += 1
            data, tokenizations = text.encode(), {"a": a(text), "b": b(text)}
            for side, tokens in tokenizations.items():
                decoded = None if tokens is None else b"".join(tokens)
                if decoded != data:
                    offset = get_common_prefix_length(data, decoded or b"")
                    self.failed_trips.append(RoundTripFailure(text_index, side, text, decoded, offset))
                counters[side].add_tokens(tokens or [])
            if tokenizations["a"] != tokenizations["b"]:
                tokens = tokenizations["a"] or []
                offset = sum(map(len, tokens[: get_common_prefix_length(tokens, tokenizations["b"] or [])]))
                self.divergences.append(Divergence(text_index, text, offset, (a, b)))
        self.tokens_per_byte = {side: counter.compute_tokens_per_byte() for side, counter in counters.items()}


def get_common_prefix_length(a: bytes | list, b: bytes | list) -> int:
    """The number of leading items that are equal."""
    differences = (index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y)
    return next(differences, min(len(a), len(b)))


def align_tokens(a: list[bytes], b: list[bytes]) -> Iterator[Span]:
    i = j = start_i = start_j = end_a = end_b = offset = 0
    while i < len(a) or j < len(b):
        if j == len(b) or (i < len(a) and end_a <= end_b):
            end_a, i = end_a + len(a[i]), i + 1
        else:
            end_b, j = end_b + len(b[j]), j + 1
        if end_a == end_b or (i, j) == (len(a), len(b)):
            yield Span(offset, a[start_i:i], b[start_j:j])
            start_i, start_j, offset = i, j, end_a


def _shrink_text(text: str, predicate: Callable[[str], bool]) -> str:
    """Delta debugging: remove spans of decreasing size while `predicate` stays true."""
    size, encoded_length = max(1, len(text) // 2), 0
    while True:
        start, previous = 0, text
        while start < len(text) and encoded_length < MAX_SHRINK_CHARACTERS:
            candidate = text[:start] + text[start + size :]
            encoded_length += len(candidate)
            if predicate(candidate):
                text = candidate
            else:
                start += size
        if size == 1 and text == previous:
            return text
        size = max(1, size // 2)
