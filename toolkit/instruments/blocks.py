"""The block elements of a report's view. Each renders as terminal text and as HTML."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from toolkit.instruments.display_width import get_display_width, pad_to_width
from toolkit.instruments.rendering import render_macro
from toolkit.instruments.token_view import RGB_BY_TONE, Inline, Tone, format_inline_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PADDED_WIDTH = 40  # so that one long cell does not widen every row of a terminal table


class Block(Protocol):
    def render_text(self) -> str:
        """Render for a terminal."""

    def render_html(self) -> str:
        """Render with `render_macro`."""


@dataclass(frozen=True)
class Heading:
    title: str

    def render_text(self) -> str:
        return f"\n{format_inline_text(self.title)}"

    def render_html(self) -> str:
        return render_macro("blocks.html", "heading", self.title)


@dataclass(frozen=True)
class Line:
    """A paragraph of text and token labels. `tone` adds a left border of that color."""

    content: Inline
    tone: Tone | None = None

    def render_text(self) -> str:
        return format_inline_text(self.content)

    def render_html(self) -> str:
        return render_macro("blocks.html", "line", self.content, self.tone)


@dataclass(frozen=True)
class CodeLine:
    """A line of code to copy, such as a shell command. In HTML, one click selects all of it."""

    code: str

    def render_text(self) -> str:
        return f"  {format_inline_text(self.code)}"

    def render_html(self) -> str:
        return render_macro("blocks.html", "code_line", self.code)


@dataclass(frozen=True)
class Table:
    """Displays the first `limit` rows and the number of omitted rows, which bounds the page size."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Inline]]
    limit: int = 30

    def _format_footer(self) -> str:
        omitted_count = len(self.rows) - self.limit
        return f"… and {omitted_count:,} more." if omitted_count > 0 else ""

    def render_text(self) -> str:
        rows = [
            [format_inline_text(cell) for cell in row] for row in [self.columns, *self.rows[: self.limit]]
        ]
        widths = [
            min(max(map(get_display_width, column)), MAX_PADDED_WIDTH) for column in zip(*rows, strict=True)
        ]
        lines = ["  " + "  ".join(map(pad_to_width, row, widths)).rstrip() for row in rows]
        return "\n".join(filter(str.strip, [*lines, self._format_footer()]))

    def render_html(self) -> str:
        header = self.columns if any(self.columns) else None
        return render_macro("blocks.html", "table", header, self.rows[: self.limit], self._format_footer())


@dataclass(frozen=True)
class Plot:
    """A Matplotlib plot, omitted in a terminal. Matplotlib is imported only when the plot is drawn."""

    description: str
    draw: Callable[["Axes"], None]
    height: float = 1.8  # inches

    def build_figure(self) -> "Figure":
        from matplotlib import rc_context
        from matplotlib.figure import Figure

        color_keys = ["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"]
        disabled_keys = ["axes.spines.top", "axes.spines.right", "legend.frameon", "text.parse_math"]
        rc_params: dict[Any, Any] = {
            **dict.fromkeys(color_keys, get_hex_color("muted")),  # readable on white and on black
            **dict.fromkeys(disabled_keys, False),
            "font.size": 9,
        }
        with rc_context(rc_params):
            figure = Figure(figsize=(8.5, self.height), layout="constrained")
            self.draw(figure.subplots())
        return figure

    def render_text(self) -> str:
        return ""

    def render_html(self) -> str:
        png = io.BytesIO()
        self.build_figure().savefig(png, format="png", dpi=150, transparent=True, metadata={"Software": None})
        return render_macro(
            "blocks.html", "plot", base64.b64encode(png.getvalue()).decode(), self.description
        )


def get_hex_color(tone: Tone) -> str:
    """The tone's color as `#rrggbb`, for Matplotlib."""
    return "#" + bytes(RGB_BY_TONE[tone]).hex()
