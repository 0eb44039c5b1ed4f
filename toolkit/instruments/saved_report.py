"""A report loaded from a JSON file."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from toolkit.instruments.blocks import Block
from toolkit.instruments.data_view import build_data_blocks, is_table
from toolkit.instruments.report import Report
from toolkit.instruments.report_file import ReportFile


class Content(Protocol):
    """A saved report's parsed data. If the file stores every field, this is the report's own class."""

    def build_blocks(self) -> Iterable[Block]: ...

    def to_records(self) -> list[dict[str, Any]]: ...


@dataclass(frozen=True)
class UntypedContent:
    """The data of a report kind with no registered class. Its records are its first list of objects."""

    data: dict[str, Any]

    def build_blocks(self) -> Iterable[Block]:
        return build_data_blocks(self.data)

    def to_records(self) -> list[dict[str, Any]]:
        return next(filter(is_table, self.data.values()), [self.data])


class SavedReport(Report):
    """A report that `load_report` opened. It also has the members of its kind, where they were saved.

    The finding and the data are kept as saved and not derived from the content, so that a later release's
    wording does not replace them, and keys that it does not know survive another save.

    Attributes:
        data: The file's keys, except the format, version, finding and ok, as plain JSON values.
    """

    def __init__(self, file: ReportFile, content_class: type[Content] | None) -> None:
        self.kind, self.data = file.kind, file.data
        self._file = file
        self._content = file.parse_data(content_class) if content_class else UntypedContent(file.data)
        with file.report_inconsistencies():  # fail now, not when the report is first displayed
            str(self)

    @property
    def finding(self) -> str:
        return self._file.finding

    @property
    def ok(self) -> bool:
        return self._file.ok

    def build_blocks(self) -> Iterable[Block]:
        return self._content.build_blocks()

    def to_records(self) -> list[dict[str, Any]]:
        return self._content.to_records()

    def to_details(self) -> dict[str, Any]:
        return self.data

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # copy and pickle look these up before `_content` exists
            raise AttributeError(name)
        return getattr(self._content, name)

    def __dir__(self) -> list[str]:
        return sorted(
            {*super().__dir__(), *(name for name in dir(self._content) if not name.startswith("_"))}
        )
