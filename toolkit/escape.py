"""Escape control characters, so that text from a model or a file cannot control the terminal."""

import re

# C0 and C1 controls except tab and newline, line separators, bidirectional controls, and surrogates.
_UNSAFE_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace control characters with escapes such as `\\x1b`. Newlines and tabs are kept."""
    return _UNSAFE_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
