"""Compiles the validators' regular expressions with the `regex` package, whose matching has a timeout."""

from functools import lru_cache

import regex

from toolkit.errors import GrammarError
from toolkit.grammar.limits import MAX_PATTERN_CHARACTERS, MAX_REPEATS, check_size, truncate_message

_PATTERN_TOKEN = regex.compile(
    r"\\[pPxu]\{\w*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*+\]|\{(\d+)(?:,\d*)?\}|.", regex.DOTALL
)
_ESCAPE = regex.compile(r"\\[xu]\{([0-9a-fA-F]{1,6})\}|\\.", regex.DOTALL)


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> regex.Pattern[str]:
    """Raises GrammarError if `pattern` is invalid or exceeds a size limit."""
    check_size("pattern", len(pattern), MAX_PATTERN_CHARACTERS)
    if _estimate_unrolled_size(pattern) > MAX_REPEATS:
        raise GrammarError(
            f"The pattern {truncate_message(pattern, 80)!r} repeats more than {MAX_REPEATS:,} times."
        )
    # Rust and JavaScript write a code point as \u{1F98A}.
    translated = _ESCAPE.sub(lambda match: rf"\U{match[1]:0>8}" if match[1] else match[0], pattern)
    try:
        return regex.compile(translated)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise GrammarError(
            f"{truncate_message(pattern, 80)!r} is not a regular expression: {truncate_message(error)}."
        ) from None


def _estimate_unrolled_size(pattern: str) -> int:
    """The approximate atom count after compilation, which unrolls `(a{1000}){1000}` to a million atoms."""
    group_sizes, last_size = [0], 0  # of each open group, and of the last atom or group
    for token in _PATTERN_TOKEN.finditer(pattern):
        if token[0] == "(":
            group_sizes.append(0)
        elif token[1]:
            group_sizes[-1] += last_size * max(int(token[1][:12]) - 1, 0)
        else:
            last_size = group_sizes.pop() if token[0] == ")" and len(group_sizes) > 1 else 1
            group_sizes[-1] += last_size
        if group_sizes[-1] > MAX_REPEATS:
            break
    return sum(group_sizes)
