"""Input size limits. They are checked before tokenization, whose memory use can be 200 times the input."""

from collections.abc import Mapping
from io import BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any

from toolkit.errors import RequestError
from toolkit.hub import Source
from toolkit.hub.reading import report_read_errors

MAX_TEXT_BYTES = 4 * 2**20  # for one text or chat
MAX_JSON_FILE_BYTES = 32 * 2**20  # for a chat file, which includes JSON escapes and indentation
MAX_FILE_BYTES = 256 * 2**20  # for a corpus, a stream capture or a table


def read_input_file(path: Source, max_bytes: int, newline: str | None = None) -> str:
    """Read a UTF-8 file and remove its byte order mark. `newline` has the same meaning as in `open`."""
    with report_read_errors(path):
        with Path(path).expanduser().open("rb") as file:
            data = file.read(max_bytes + 1)  # the size of a pipe is not known in advance
        if len(data) > max_bytes:
            raise RequestError(f"{path} is larger than the limit of {max_bytes // 2**20} MiB.")
        return TextIOWrapper(BytesIO(data), encoding="utf-8-sig", newline=newline).read()


def check_text_size(value: Any, description: str) -> None:
    """`value` is a string, or lists and mappings whose strings are counted together."""
    size, pending = 0, [value]
    while pending and size <= MAX_TEXT_BYTES:
        item = pending.pop()
        if isinstance(item, str):
            size += len(item[: MAX_TEXT_BYTES + 1].encode(errors="surrogatepass"))
        elif isinstance(item, Mapping | list | tuple):
            size += len(item)  # so that a cycle also reaches the limit
            pending += [*item, *item.values()] if isinstance(item, Mapping) else item
    if size > MAX_TEXT_BYTES:
        raise RequestError(f"{description} is larger than the limit of {MAX_TEXT_BYTES // 2**20} MiB.")
