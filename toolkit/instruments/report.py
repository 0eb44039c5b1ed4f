"""The base class of every instrument's result, with its text, HTML, DataFrame and JSON output."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import is_dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from toolkit.errors import RequestError
from toolkit.instruments.blocks import Block, Plot
from toolkit.instruments.rendering import normalize_html, render_macro, render_page
from toolkit.instruments.saved_keys import to_saved_dict
from toolkit.instruments.token_view import format_inline_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

FORMAT_VERSION = 1


# A subclass sets `kind` and implements the abstract members. A dataclass must pass `repr=False`.
class Report(ABC):
    """The result of an instrument. It displays itself in a notebook, and `print` shows it in a terminal.

    Attributes:
        kind: The type of the report, such as "grammar-trace".
    """

    kind: str

    @property
    @abstractmethod
    def finding(self) -> str:
        """A one-sentence summary of the result."""

    @property
    @abstractmethod
    def ok(self) -> bool:
        """True if no problem was found. It determines a command's exit status."""

    @abstractmethod
    def build_blocks(self) -> Iterable[Block]:
        """The blocks displayed below the finding. Their size must be bounded for any input."""

    @abstractmethod
    def to_records(self) -> list[dict[str, Any]]:
        """The rows of `to_frame`."""

    @abstractmethod
    def to_details(self) -> dict[str, Any]:
        """The body of the saved JSON. It may contain `@saved_keys` records, NumPy values and bytes."""

    def to_frame(self) -> "DataFrame":
        """The report's records as a DataFrame; for a trace, one row per step."""
        from pandas import DataFrame

        return DataFrame(self.to_records())

    def to_json(self) -> str:
        """The versioned JSON document that `tk.load_report` reads. Bytes are encoded as hex."""
        header = {"format": f"tokenglass/{self.kind}", "version": FORMAT_VERSION}
        document = {**header, "finding": self.finding, "ok": self.ok, **self.to_details()}
        return json.dumps(document, default=_encode_json_value, allow_nan=False)

    def to_html(self) -> str:
        """A standalone HTML page, with no scripts and no external resources."""
        return normalize_html(render_page(self.kind.replace("-", " "), self._render_body()))

    def save(self, path: str | Path) -> None:
        """Write JSON or HTML, depending on the suffix of `path`. An existing file is overwritten."""
        path = validate_output_path(path)
        path.write_text(self.to_json() + "\n" if path.suffix.lower() == ".json" else self.to_html(), "utf-8")

    def plot(self) -> "Figure":
        """The report's first plot, as a Matplotlib figure."""
        for block in self.build_blocks():
            if isinstance(block, Plot):
                return block.build_figure()
        raise RequestError(f"This {self.kind.replace('-', ' ')} has nothing to plot.")

    def __repr__(self) -> str:
        return format_inline_text(self.finding)

    def __str__(self) -> str:
        return "\n".join(filter(None, [repr(self), *(block.render_text() for block in self.build_blocks())]))

    def _repr_html_(self) -> str:
        return normalize_html(self._render_body())

    def _render_body(self) -> str:
        return render_macro(
            "report.html", "report", self.finding, "good" if self.ok else "bad", self.build_blocks()
        )


def validate_output_path(path: str | Path) -> Path:
    path = Path(path).expanduser()
    if path.suffix.lower() not in (".json", ".html"):
        raise RequestError(f"The report's path must end in .json or .html, not {path.name!r}.")
    if not path.parent.is_dir():
        raise RequestError(f"The output directory {str(path.parent)!r} does not exist.")
    return path


def _encode_json_value(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.hex()
    if is_dataclass(value):
        return to_saved_dict(value)
    return value.tolist()
