"""The Jinja environment for `templates/`. `rendering` imports this module on the first HTML render."""

import re
from collections.abc import Iterator

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.ext import Extension
from jinja2.lexer import TOKEN_DATA, Token, TokenStream

from toolkit.instruments.token_view import flatten_inline, format_inline_text, format_rgba, split_code_spans

_VERBATIM_TEMPLATES = {"page.html", "report.css"}
_NEWLINE_AND_INDENT = re.compile(r"\n\s*")


class StripIndentation(Extension):
    """Remove each newline and the indentation after it from a template's literal text, at compile time.

    Templates can then be indented, although whitespace between two token labels would be visible.
    """

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            if token.type == TOKEN_DATA and stream.name not in _VERBATIM_TEMPLATES:
                yield token._replace(value=_NEWLINE_AND_INDENT.sub("", token.value))
            else:
                yield token


ENVIRONMENT = Environment(
    loader=PackageLoader("toolkit.instruments"),
    autoescape=True,
    undefined=StrictUndefined,
    extensions=[StripIndentation],
    keep_trailing_newline=True,
    auto_reload=False,
)
ENVIRONMENT.filters.update(
    flatten_inline=flatten_inline,
    plain_text=format_inline_text,
    rgba=format_rgba,
    split_code_spans=split_code_spans,
)
