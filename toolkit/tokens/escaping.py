"""Escapes request text, so that a chat template cannot turn it into a special token.

A template is a program that may trim, split, quote or test its input. So that it behaves as it does upstream,
the text stays in place and escapes are inserted into it. They are removed after rendering.
"""

import re
from typing import Any

from toolkit.tokens.messages import REASONING_KEYS
from toolkit.tokens.special_tokens import ESCAPE_NEXT, ESCAPE_PREVIOUS, SEPARATOR, SpecialTokenSplitter

_TOOL_RESPONSE_TAGS = ("<tool_response>", "</tool_response>")
_OPENING_DELIMITERS, _CLOSING_DELIMITERS = "<[|｜/", ">]|｜"
_THROUGH_FIRST_BRACKET = re.compile(r"[^>\]]*[>\]]?")
_ATTRIBUTE_OR_LITERAL = re.compile(r"""[.'"](/?\w+)""")
_MARKUP_REPLACEMENT = re.compile(r"""replace\(\s*['"]([<\[][^'"]*)['"],\s*['"]([^'"]*)['"]""")
_KEYS_READ_BY_REWRITES = {"id", "type", "function", "name", "arguments", "tool_call_id", *REASONING_KEYS}


class TextEscaper:
    def __init__(self, splitter: SpecialTokenSplitter, template_source: str) -> None:
        tokens = splitter.token_ids
        self._token_pattern = splitter.pattern
        self._max_token_length = max(map(len, tokens), default=0)
        self._first_characters = {token[:1] for token in tokens}
        self._token_prefixes = {token[:end] for token in tokens for end in range(1, len(token))}
        # A template that writes `<{{ key }}>` would make a token of the key `|im_end|`. The words that the
        # template looks up or compares with are exempt, because an escape would change its branches.
        keywords = _KEYS_READ_BY_REWRITES.union(_ATTRIBUTE_OR_LITERAL.findall(template_source))
        self._token_stems = {stem for token in tokens for stem in _list_stems(token)} - keywords
        # Some templates escape markup themselves, as in `replace('<|', '< |')`. That loses no text.
        self._self_escaped_markup = {
            old for old, new in _MARKUP_REPLACEMENT.findall(template_source) if new.replace(" ", "") == old
        }
        # A text without these characters contains no markup, and no token or prefix of one.
        characters = {"<", "[", *self._first_characters}
        self._markup_character = re.compile(f"[{re.escape(''.join(characters))}]")

    def escape_value(self, value: Any) -> Any:
        """A copy of a JSON value in which the template can match no `<...>` or `[...]` markup.

        Templates parse the text of messages: they discard what precedes `</think>`, or delete a switch
        such as `/think`, which could join the two halves of a special token.
        """
        if isinstance(value, dict):
            return {self.escape_value(key): self.escape_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.escape_value, value))
        return self._escape_text(value) if isinstance(value, str) else value

    def escape_user_text(self, text: str) -> str:
        """Like `escape_value`, but the template can match `<tool_response>` tags, which still stay text.

        Templates such as Qwen3's treat a user message in these tags as a tool result.
        """
        return self._escape_text(text, _TOOL_RESPONSE_TAGS)

    def _escape_text(self, original: str, matchable_tags: tuple[str, ...] = ()) -> str:
        text = original.rstrip()  # escapes go inside the outer whitespace, which a template may trim
        trailing_whitespace, start = original[len(text) :], len(text) - len(text.lstrip())
        if (
            _THROUGH_FIRST_BRACKET.findall(text[start : start + self._max_token_length])[0]
            in self._token_stems
        ):
            text = text[:start] + SEPARATOR + text[start:]

        if not self._markup_character.search(text):
            return text + trailing_whitespace
        text = _separate_markup(text)
        for markup in self._self_escaped_markup:
            text = text.replace(_separate_markup(markup), markup + SEPARATOR)
        for tag in matchable_tags:
            text = text.replace(_separate_markup(tag), tag)
        # The template's next output could complete a token.
        tail = text[-self._max_token_length :]
        ends_inside_token = not self._first_characters.isdisjoint(tail) and any(
            tail[index:] in self._token_prefixes for index in range(len(tail))
        )

        def escape_token(match: re.Match[str]) -> str:
            # The escape goes on the inner side, for templates that test how a text starts or ends.
            return ESCAPE_NEXT + match[0] if match.end() == len(text) else match[0] + ESCAPE_PREVIOUS

        return (
            self._token_pattern.sub(escape_token, text) + SEPARATOR * ends_inside_token + trailing_whitespace
        )


def _separate_markup(text: str) -> str:
    """Insert SEPARATOR after each `<` and `[`, and into `</think>`, which contains the switch `/think`."""
    text = text.replace("</think>", f"</{SEPARATOR}think>")
    return text.replace("<", "<" + SEPARATOR).replace("[", "[" + SEPARATOR)


def _list_stems(token: str) -> list[str]:
    """`token` without at least one of its opening delimiters, and without any number of its closing ones."""
    last_start = len(token) - len(token.lstrip(_OPENING_DELIMITERS))
    ends = range(len(token.rstrip(_CLOSING_DELIMITERS)), len(token) + 1)
    return [token[start:end] for start in range(1, last_start + 1) for end in ends if end > start]
