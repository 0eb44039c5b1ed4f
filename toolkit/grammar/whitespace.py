"""How much whitespace JSON may contain between its values and punctuation."""

import re
from dataclasses import dataclass

WHITESPACE_BYTES = b" \t\r\n"
MAX_MARKUP_WHITESPACE = (
    8  # newlines after the reasoning, and bytes of whitespace beside a tool call's markers
)


@dataclass(frozen=True)
class Whitespace:
    """0 gives exactly `", "` and `": "`, which can be forced. None is unbounded: a model can loop on it."""

    longest_run: int | None = 0


DEFAULT_WHITESPACE = Whitespace()
UNBOUNDED_WHITESPACE = Whitespace(None)

# A string, possibly unterminated; a separator with its whitespace; or whitespace that joins no two values.
_STRING_OR_WHITESPACE = re.compile(
    r"""
      (?P<string> "(?:[^"\\]|\\.)*+"? )
    | (?P<separator> [,:] ) (?: [ \t\r\n]++ | (?=.) )
    | (?: ^ | (?<=["\[\]{}]) ) [ \t\r\n]++
    | (?<![ \t\r\n]) [ \t\r\n]++ (?=[,\]}]|\Z)
    """,
    re.DOTALL | re.VERBOSE,
)


def normalize_json_prefix(prefix: str) -> str:
    """The start of a JSON text, reformatted with the default separators that the mask expects."""
    return _STRING_OR_WHITESPACE.sub(
        lambda match: f"{match['separator']} " if match["separator"] else match["string"] or "", prefix
    )


def has_terminated_scalar(prefix: str) -> bool:
    """Whether `prefix` ends with a number or literal, complete or not, and then whitespace."""
    return prefix[-1:].isspace() and bool(re.fullmatch(r"[\w.+-]", normalize_json_prefix(prefix)[-1:]))
