"""Render HTML from the autoescaped Jinja templates in `templates/`.

Templates use inline styles with translucent colors. These suit both light and dark themes, and survive
JupyterLab's sanitizer, which removes style sheets from an untrusted notebook.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jinja2 import Template


def render_macro(template_name: str, macro_name: str, *arguments: Any) -> str:
    """Call a template's macro. The result is a `Markup` string, which templates do not escape again."""
    return _load_macro(template_name, macro_name)(*arguments)


def render_page(title: str, body: str) -> str:
    """Wrap `body`, a result of `render_macro`, in a standalone HTML document."""
    return _load_template("page.html").render(title=title, body=body)


def normalize_html(html: str) -> str:
    """Convert to a plain `str` with the quote entities of `html.escape`, as stored in notebook outputs."""
    return str(html).replace("&#34;", "&quot;").replace("&#39;", "&#x27;")


@cache
def _load_macro(template_name: str, macro_name: str) -> Callable[..., str]:
    return getattr(_load_template(template_name).module, macro_name)


def _load_template(name: str) -> "Template":
    from toolkit.instruments.template_environment import ENVIRONMENT  # terminal output does not need Jinja

    return ENVIRONMENT.get_template(name)
