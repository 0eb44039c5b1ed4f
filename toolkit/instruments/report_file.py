"""Reading and validating the JSON file that `Report.save` writes."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from toolkit.errors import RequestError
from toolkit.hub import Source, read_json
from toolkit.instruments.report import FORMAT_VERSION

MAX_FILE_BYTES = 256 * 2**20
MAX_DEPTH = 32
_FORMAT = re.compile(r"tokenglass/([a-z0-9-]{1,64})")  # the kind becomes a page's title

Parsed = TypeVar("Parsed")


@dataclass(frozen=True)
class ReportFile:
    path: Path
    kind: str
    finding: str
    ok: bool
    data: dict[str, Any]  # every key but format, version, finding and ok

    def parse_data(self, cls: type[Parsed]) -> Parsed:
        """Validate `data` as a dataclass with `@saved_keys`."""
        try:
            return TypeAdapter(cls).validate_python(self.data)
        except ValidationError as error:
            first = error.errors(include_input=False, include_url=False)[0]
            location = ".".join(map(str, first["loc"]))
            raise _build_invalid_file_error(self.path, f"{location[:200]}: {first['msg']}") from None

    @contextmanager
    def report_inconsistencies(self) -> Iterator[None]:
        """Convert an exception from well-typed but inconsistent data to an error that names the file."""
        try:
            yield
        except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
            cause = f"its data is incomplete or inconsistent ({type(error).__name__}: {str(error)[:200]})"
            raise _build_invalid_file_error(self.path, cause) from error


def read_report_file(source: Source) -> ReportFile:
    if not isinstance(source, str | PathLike):
        raise RequestError(f"path must be a string or a Path, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    if path.suffix.lower() == ".html":
        raise RequestError(f"{path} is an HTML page; only a report that was saved as .json can be loaded.")
    if path.is_file() and (size := path.stat().st_size) > MAX_FILE_BYTES:
        raise RequestError(f"{path} has {size:,} bytes; the limit for a report is {MAX_FILE_BYTES:,}.")
    data = read_json(path)

    format_name = data.pop("format", None)
    if not (isinstance(format_name, str) and (match := _FORMAT.fullmatch(format_name))):
        raise RequestError(f'{path} is not a Tokenglass report: it has no "format" of "tokenglass/KIND".')
    version = data.pop("version", None)
    if type(version) is not int or version < 1:
        raise _build_invalid_file_error(path, '"version" must be a positive integer')
    if version > FORMAT_VERSION:
        raise RequestError(
            f"{path} has format version {version}, and this release reads version {FORMAT_VERSION}; "
            "upgrade Tokenglass."
        )
    finding, ok = data.pop("finding", None), data.pop("ok", None)
    if not isinstance(finding, str):
        raise _build_invalid_file_error(path, '"finding" must be a string')
    if not isinstance(ok, bool):
        raise _build_invalid_file_error(path, '"ok" must be true or false')
    _check_values(path, data)
    return ReportFile(path, match[1], finding, ok, data)


def _check_values(path: Path, value: Any, depth: int = 1) -> None:
    """Reject what `json.loads` accepts but a report cannot display or save again."""
    if isinstance(value, dict | list):
        if depth > MAX_DEPTH:
            raise RequestError(f"{path} is nested deeper than {MAX_DEPTH} levels, the limit for a report.")
        for child in value.values() if isinstance(value, dict) else value:
            _check_values(path, child, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise _build_invalid_file_error(path, f"it contains the non-finite number {value}")


def _build_invalid_file_error(path: Path, cause: str) -> RequestError:
    return RequestError(f"{path} is a damaged report: {cause}.")
