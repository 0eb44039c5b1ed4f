"""Reading text and JSON files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from toolkit.errors import LoadError

Source = str | os.PathLike[str]


@contextmanager
def report_read_errors(path: Source) -> Iterator[None]:
    """Raises a failure to read or decode the text file `path` as a LoadError that names the cause."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise LoadError(f"{path} is not UTF-8 text (see byte {error.start}); save it as UTF-8.") from None
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Source) -> str:
    """Read a UTF-8 file, ignoring a byte order mark. Raises LoadError on failure."""
    with report_read_errors(path):
        return Path(path).expanduser().read_text(encoding="utf-8-sig")


def read_json(path: Path, **decoder_options: Any) -> dict[str, Any]:
    """Read a file that contains a JSON object. `decoder_options` are those of `json.loads`."""
    try:
        value = json.loads(read_text(path), **decoder_options)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise LoadError(f"{path} must hold a JSON object.")
    return value
