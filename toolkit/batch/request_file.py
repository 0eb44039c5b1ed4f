"""The input file, read a line at a time."""

import hashlib
import json
from array import array
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from toolkit.batch.processing import BatchRequestInput, Line, parse_line
from toolkit.errors import RequestError, TokenglassError
from toolkit.protocol.limits import MAX_BODY_BYTES


class RequestFile:
    """The constructor reads the whole file, to count its requests and compute its digest."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            cause = "is not a regular file, so it cannot be read again" if path.exists() else "does not exist"
            raise RequestError(f"The input {path} {cause}.")
        self.path = path
        self._initial_stat = self._read_size_and_mtime()
        self.request_count = self.last_line_number = 0
        digest = hashlib.sha256()
        first_data = last_data = b""
        for line in self._read_lines():
            digest.update(b"%d %b\n" % line)
            self.request_count, self.last_line_number = self.request_count + 1, line.number
            first_data, last_data = first_data or line.data, line.data
        self.digest = digest.hexdigest()
        self._check_format(first_data.strip(), last_data.strip())

    def compute_fingerprints(self) -> Sequence[int]:
        """Each request's fingerprint, indexed by line number, with 0 where there is no request."""
        fingerprints = array("Q", [0]) * (self.last_line_number + 1)
        for line in self:
            fingerprints[line.number] = _fingerprint_request(line.data)
        return fingerprints

    def __iter__(self) -> Iterator[Line]:
        for line in self._read_lines():
            if self._read_size_and_mtime() != self._initial_stat:
                break
            yield line
        if self._read_size_and_mtime() != self._initial_stat:
            raise RequestError(f"The input {self.path} changed while its job was running.")

    def _read_lines(self) -> Iterator[Line]:
        # Bytes that are not UTF-8 pass through, so that only their own line fails.
        with self.path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            line_number = 0
            while text := file.readline(MAX_BODY_BYTES + 1):
                line_number += 1
                remainder = text
                while remainder and not remainder.endswith("\n"):
                    remainder = file.readline(MAX_BODY_BYTES)  # discarded: the line exceeds the limit
                data = text.removesuffix("\n").encode(errors="surrogateescape")
                if data.strip() or len(data) > MAX_BODY_BYTES:
                    yield Line(line_number, data)

    def _check_format(self, first_data: bytes, last_data: bytes) -> None:
        """A file in another format gets one error, not an error row for each line."""
        if not self.request_count:
            raise RequestError(f"The input {self.path} is empty: it has no requests.")
        if first_data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            raise RequestError(f"The input {self.path} is UTF-16 text; save it as UTF-8.")
        # A single line may have been truncated at the size limit, before its closing bracket.
        if first_data.startswith(b"[") and (last_data.endswith(b"]") or self.request_count == 1):
            raise RequestError(
                f"The input {self.path} is one JSON array, not JSON Lines; "
                "write one request on each line, as jq -c '.[]' does."
            )
        first_error = None
        for line in self._read_lines():
            try:
                BatchRequestInput.from_fields(parse_line(line.data, allow_duplicate_keys=True))
                return
            except TokenglassError as error:
                first_error = first_error or f"line {line.number}: {error}"
        raise RequestError(
            f"The input {self.path} is not JSON Lines with one request on each line; see {first_error}"
        )

    def _read_size_and_mtime(self) -> tuple[int, int]:
        stat = self.path.stat()
        return stat.st_size, stat.st_mtime_ns


def _fingerprint_request(data: bytes) -> int:
    """Ignores JSON whitespace and escaping, but not key order, which determines a schema's output."""
    with suppress(TokenglassError):
        data = json.dumps(parse_line(data, allow_duplicate_keys=True)).encode()
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) or 1
