"""What every check of one choice reads: its output, the optional request and tokenizer, and its tokens."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from toolkit.errors import TokenglassError
from toolkit.instruments.inspection.request import CapturedRequest
from toolkit.instruments.inspection.response import Output
from toolkit.instruments.token_view import quote_token
from toolkit.output.parsing import parse_output
from toolkit.output.records import Reply
from toolkit.tokens import Tokenizer
from toolkit.tokens.formats.families import OUTPUT_FORMATS

MAX_EXCERPT_CHARACTERS = 40
EOS_TEXTS = frozenset(text for family in OUTPUT_FORMATS.values() for text in family.eos_texts)
CALL_MARKERS = frozenset(
    marker.text
    for family in OUTPUT_FORMATS.values()
    for variant in family.call_formats
    for marker in variant.markers
)
_MARKERS = EOS_TEXTS | {text for family in OUTPUT_FORMATS.values() for text in family.markers}
# The markers of every known format, and any text in the usual notation of special tokens.
MARKER_PATTERN = re.compile(
    "|".join(
        [*map(re.escape, sorted(_MARKERS, key=lambda text: (-len(text), text))), r"<[|｜][\w▁]{1,64}[|｜]>"]
    )
)
_UNDECODED_TOKEN = re.compile(r"\ufffd|\\x[0-9a-f]{2}|^token_id:")


@dataclass(frozen=True)
class TokenSource:
    """A choice's tokens, according to its token ids or its logprob entries."""

    name: str
    pieces: list[bytes]  # a control token has its name, if the response or the tokenizer gives one
    control_names: frozenset[str]  # the text may include or omit these

    @cached_property
    def raw_text(self) -> str:
        return b"".join(self.pieces).decode(errors="replace")

    @property
    def ends_with_control_token(self) -> bool:
        return not self.pieces[-1] or self.pieces[-1].decode(errors="replace") in self.control_names

    def remove_control_names(self, text: str) -> str:
        return self._control_pattern.sub("", text)

    @cached_property
    def _control_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.control_names, key=len, reverse=True))))


@dataclass(frozen=True)
class ChoiceContext:
    output: Output
    request: CapturedRequest | None
    tokenizer: Tokenizer | None
    notes: list[str]  # remarks that are not faults; checks append to it

    @cached_property
    def id_source(self) -> TokenSource | None:
        if self.tokenizer is None or not (token_ids := self.output.token_ids):
            return None
        table = self.tokenizer.table
        names = frozenset(table.name(token_id) for token_id in token_ids if not table.rows[token_id])
        pieces = [table.rows[token_id] or table.name(token_id).encode() for token_id in token_ids]
        return TokenSource("token ids", pieces, names)

    @cached_property
    def logprob_source(self) -> TokenSource | None:
        entries = self.output.entries
        if not entries or any(
            entry.byte_values is None and _UNDECODED_TOKEN.search(entry.token) for entry in entries
        ):
            return None
        pieces = [entry.token_bytes or entry.token.encode(errors="replace") for entry in entries]
        names = {
            piece.decode(errors="replace")
            for piece, entry in zip(pieces, entries, strict=True)
            if piece and entry.is_control_like
        }
        return TokenSource("logprob entries", pieces, frozenset(names))

    @property
    def sources(self) -> list[TokenSource]:
        return [source for source in (self.id_source, self.logprob_source) if source]

    @property
    def stops(self) -> list[str]:
        return self.request.stop if self.request else list(filter(None, [self.output.stop_string]))

    @property
    def may_have_matched_stop(self) -> bool:
        """Whether a stop string can have ended the output. Not every server reports that."""
        if self.output.stop_string:
            return True
        has_eos = any(source.ends_with_control_token for source in self.sources)
        return self.output.finish_reason == "stop" and not has_eos and (not self.request or bool(self.stops))

    @property
    def allows_calls(self) -> bool:
        return self.output.is_chat and (self.request is None or self.request.allows_calls)

    def iter_parses(self, raw_text: str) -> Iterator[tuple[str, Reply]]:
        """Parse `raw_text` with each format that has a marker in it. Yields the format's name and result."""
        tools = self.request.tools if self.request and self.request.tool_schemas else None
        for name, family in OUTPUT_FORMATS.items():
            if any(marker in raw_text for marker in family.markers):
                try:
                    yield name, parse_output(raw_text, output_format=name, tools=tools)
                except TokenglassError:  # a lone surrogate in the text, or a tool that is not a function
                    continue


def quote_excerpt(text: str) -> str:
    return quote_token(text[:MAX_EXCERPT_CHARACTERS]) + "…" * (len(text) > MAX_EXCERPT_CHARACTERS)
