"""The logprobs bug: formatters that convert a row of ids to a list of strings, and zip the two."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from toolkit.output.logprobs import MIN_LOGPROB, TopLogprobs, describe_token
from toolkit.output.records import Token
from toolkit.tokens.table import TokenKind, TokenTable

# Should be one string for each id. The bug is that there may be fewer, and that they may be bytes.
Names = list[Any]


def names_without_specials(table: TokenTable, ids: Sequence[int]) -> Names:
    """Convert all `ids` at once, skipping special ones. One partial character makes every name bytes."""
    kept_ids = [id for id in ids if not _is_skipped_as_special(table, id)]
    names = [table.control_names.get(id) or _decode_token(table, id) for id in kept_ids]
    return [table.rows[id] for id in kept_ids] if any("\ufffd" in name for name in names) else names


def decode_names_individually(table: TokenTable, ids: Sequence[int]) -> Names:
    """Decode each id separately: a control token becomes "", and a partial character U+FFFD."""
    return [_decode_token(table, id) for id in ids]


def _decode_token(table: TokenTable, id: int) -> str:
    return table.rows[id].decode(errors="replace")


def _is_skipped_as_special(table: TokenTable, id: int) -> bool:
    if table.control_names.get(id) == "[TOOL_CALLS]":  # exempt, for the tool-call parser
        return False
    return (
        TokenKind.CONTROL in table.kinds[max(id - 1, 0) : id + 1]
    )  # off by one: includes the first text token


@dataclass(frozen=True)
class ZippedLogprobsFormatter:
    """With `has_missing_entry_guard`, a sampled token without an entry gets MIN_LOGPROB, not a KeyError."""

    convert_ids: Callable[[TokenTable, Sequence[int]], Names]
    has_missing_entry_guard: bool

    def __call__(self, table: TokenTable, id: int, logprob: float | None, top: TopLogprobs) -> Token:
        if logprob is None:
            return describe_token(table, id)
        row = [(id, logprob), *top]
        names = self.convert_ids(table, [other for other, _ in row])
        entries = {other: (name, value) for (other, value), name in zip(row, names, strict=False)}
        if self.has_missing_entry_guard and id not in entries:
            return _build_token(id, _decode_token(table, id), MIN_LOGPROB)
        token = _build_token(id, *entries[id])
        token.top = tuple(_build_token(other, *entry) for other, entry in islice(entries.items(), len(top)))
        return token

    def prompt_names(self, table: TokenTable, rows: Sequence[Sequence[int]]) -> list[dict[int, str]]:
        """A prompt's rows are converted as one long list, so a dropped id shifts every later position."""
        names = iter(self.convert_ids(table, [id for row in rows for id in row]))
        return [dict(zip(row, names, strict=False)) for row in rows]


def _build_token(id: int, name: str, logprob: float) -> Token:
    return Token(id, name.encode(), name, max(logprob, MIN_LOGPROB))


FORMATTERS = {
    "0.8.5": ZippedLogprobsFormatter(names_without_specials, has_missing_entry_guard=False),
    "0.9.0": ZippedLogprobsFormatter(names_without_specials, has_missing_entry_guard=True),
    "0.10.0": ZippedLogprobsFormatter(decode_names_individually, has_missing_entry_guard=True),
}
