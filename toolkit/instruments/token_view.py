"""Token labels, and the inline content (text, numbers and labels) of paragraphs and table cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from toolkit.escape import escape_control_characters
from toolkit.tokens.table import TokenTable

Tone = Literal["plain", "good", "bad", "warning", "accent", "muted"]
RGB_BY_TONE: dict[Tone, tuple[int, int, int]] = {
    "plain": (66, 140, 230),
    "good": (40, 168, 100),
    "bad": (232, 72, 72),
    "warning": (226, 156, 20),
    "accent": (160, 100, 230),
    "muted": (134, 140, 150),
}
MAX_LABEL_CHARACTERS = 120
MAX_TEXT_CHARACTERS = 2000
_CODE_SPAN = re.compile("`([^`]+)`")


@cache
def format_rgba(tone: Tone, opacity: float = 1) -> str:
    red, green, blue = RGB_BY_TONE[tone]
    return f"rgba({red},{green},{blue},{opacity})"


def truncate_text(text: str, limit: int) -> str:
    """Truncate `text` to `limit` characters, the last of which is then an ellipsis."""
    return text if len(text) <= limit else text[: limit - 1] + "…"


def format_count(count: int, noun: str) -> str:
    """For example, "1 token" and "1,200 tokens"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def quote_token(data: bytes | str) -> str:
    """Format a token as a code span, for use in a sentence."""
    return "`" + TokenLabel(data).format_label().replace("`", "\\x60") + "`"


def escape_invisible(data: bytes | str) -> str:
    """Replace a space with `␣`, and unprintable characters and invalid UTF-8 with Python escapes."""
    text = data.decode(errors="surrogateescape") if isinstance(data, bytes) else data
    return "".join(map(_escape_character, text))


def _escape_character(character: str) -> str:
    if character == " ":
        return "␣"
    if "\udc80" <= character <= "\udcff":
        return f"\\x{ord(character) - 0xDC00:02x}"
    if character.isprintable() and character not in "\\␣":
        return character
    if "\x80" <= character <= "\xff":  # \xa0 would be ambiguous with the invalid byte 0xA0
        return f"\\u{ord(character):04x}"
    return character.encode("unicode_escape").decode()


@dataclass(frozen=True)
class TokenLabel:
    """A token, or any short byte string, displayed in a colored box."""

    data: bytes | str
    tone: Tone = "plain"
    tooltip: str = ""

    @classmethod
    def from_token_id(cls, table: TokenTable, token_id: int, tone: Tone | None = None) -> "TokenLabel":
        """Label a token with its bytes, or with its name if it has no bytes."""
        data = table.rows[token_id]
        return cls(data or table.name(token_id), tone or ("plain" if data else "muted"), f"id {token_id}")

    def format_label(self) -> str:
        return (
            truncate_text(escape_invisible(self.data[: 4 * MAX_LABEL_CHARACTERS]), MAX_LABEL_CHARACTERS)
            or "∅"
        )


# The content of a paragraph or a table cell. Strings are always escaped.
Inline = str | int | float | None | TokenLabel | Sequence["Inline"]


def format_inline_text(content: Inline) -> str:
    """Format `content` as one line of plain text, with control characters escaped."""
    if isinstance(content, TokenLabel):
        return f"⟦{content.format_label()}⟧"
    if isinstance(content, str):
        return (
            escape_control_characters(truncate_text(content, MAX_TEXT_CHARACTERS))
            .replace("\n", "\\n")
            .replace("\t", "\\t")
        )
    if isinstance(content, Sequence):
        return "".join(map(format_inline_text, content))
    if isinstance(content, float):
        return f"{content:.3g}"
    return "" if content is None else str(content)


def flatten_inline(content: Inline) -> list[str | TokenLabel]:
    """Flatten nested sequences, and format every item except token labels as plain text."""
    if isinstance(content, TokenLabel):
        return [content]
    if isinstance(content, str) or not isinstance(content, Sequence):
        return [format_inline_text(content)]
    return [item for child in content for item in flatten_inline(child)]


def split_code_spans(sentence: str) -> list[str]:
    """Split at pairs of backticks. Items at odd indices are the code spans."""
    return _CODE_SPAN.split(format_inline_text(sentence))
