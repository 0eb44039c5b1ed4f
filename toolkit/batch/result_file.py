"""The output file, which is also the job's only record of its progress.

Each row's id names its model, tokenizer, request and line. Rows are appended, and the file is otherwise only
replaced atomically. There is no checkpoint file that a crash could leave inconsistent with it.
"""

import fcntl
import json
import os
import re
import shutil
import tempfile
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from io import FileIO
from itertools import count
from pathlib import Path
from typing import IO, Self

from toolkit.batch.identity import JobIdentity
from toolkit.batch.pinning import OutputHistory
from toolkit.batch.request_file import RequestFile
from toolkit.batch.resume import StoredRow, plan_resume
from toolkit.errors import RequestError, TokenglassError
from toolkit.protocol.errors import Json

FORMAT_VERSION = 2
MAX_V1_PROMPT_SAMPLES = 16
_ROW_PREFIX = b'{"id": "batch_req_v'
_COMPACT_ROW_PREFIX = _ROW_PREFIX.replace(b" ", b"")  # as jq -c and pandas write the rows that a user keeps
_ID_VERSION = re.compile(r"batch_req_v(\d+)_")
_ID_FORMATS = {
    "1": re.compile(r"batch_req_v1_(?P<job>\w+)_(?P<line>[1-9]\d*)"),
    "2": re.compile(
        r"batch_req_v2_(?P<model>[^_]+)_(?P<tokenizer>[^_]+)_(?P<request>[0-9a-f]{16})_(?P<line>[1-9]\d*)"
    ),
}


def read_output_history(path: Path, model_fingerprint: str) -> OutputHistory:
    """Skips corrupt rows and those of another model, which `ResultFile` reports."""
    v1_time_range = None
    with path.open("rb") as file:
        for data in file:
            with suppress(ValueError, RecursionError, LookupError, TypeError, AttributeError):
                row = json.loads(data)
                if row["error"] is not None:
                    continue
                if row["id"].startswith(f"batch_req_v{FORMAT_VERSION}_{model_fingerprint}_"):
                    return OutputHistory(commit=str(row["revision"]))
                if row["id"].startswith("batch_req_v1_"):
                    # With no `created`, the range starts at 0 and no commit fits it.
                    created = int(row.get("response", {}).get("body", {}).get("created", 0))
                    start_time, end_time = v1_time_range or (created, created)
                    v1_time_range = min(start_time, created), max(end_time, created)
    return OutputHistory(v1_time_range=v1_time_range)


class ResultFile:
    """Nothing is written before the first new row or a clean exit, in case the job cannot start."""

    def __init__(self, path: Path, requests: RequestFile, identity: JobIdentity) -> None:
        if path.exists() and not path.is_file():
            raise RequestError(f"The output {path} is not a regular file, so the job cannot resume from it.")
        if path.exists() and path.samefile(requests.path):
            raise RequestError(f"The output {path} is the input {requests.path}; choose another output.")
        self.path = path
        self.superseded_path: Path | None = None
        self.v1_prompt_lengths: dict[int, int] = {}  # line number: prompt_tokens, for a few chat rows
        self._identity = identity
        self._fingerprints = requests.compute_fingerprints()
        self._valid_size = 0  # up to the end of the last complete row
        self._is_plan_applied = self._lacks_final_newline = False
        is_new, self._is_created = not path.exists(), False
        # Unbuffered, so that an appended row survives SIGKILL.
        self._file = path.open("ab", buffering=0)
        try:
            self._acquire_file_lock()
            self._is_created = is_new  # only the lock's holder may remove the file
            self._plan = plan_resume(self._check_rows(), requests, self._fingerprints)
            if self._plan.superseded and not self._plan.matches_input:
                raise self._build_mismatch_error(f"results for other requests than those of {requests.path}")
        except BaseException:
            self._close_file()
            raise
        self.row_count = self._plan.is_done.count(True)
        self.error_count = len(self._plan.kept_errors)
        self.first_error = next(iter(self._plan.kept_errors.values()), None)
        self.superseded_count = len(self._plan.superseded)

    def has_row(self, line_number: int) -> bool:
        return bool(self._plan.is_done[line_number])

    def append_row(self, row: Json) -> None:
        if self.has_row(row["line"]):
            return  # Ray may run a task twice
        self._apply_plan()
        data = self._serialize_row(row, row["line"])
        try:
            written_bytes = 0
            while written_bytes < len(data):
                written_bytes += self._file.write(data[written_bytes:])
        except OSError as error:
            self._file.truncate(self._valid_size)
            raise self._build_write_error(error) from None
        self._valid_size += len(data)
        self._plan.is_done[row["line"]] = True
        self.row_count += 1
        if row["error"]:
            self.error_count += 1
            self.first_error = self.first_error or row["error"]["message"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *details: object) -> None:
        try:
            if exception_type is None:
                self._apply_plan()
            os.fsync(self._file.fileno())  # a network file system may report ENOSPC only here
        except OSError as error:
            raise self._build_write_error(error) from None
        finally:
            self._close_file()

    def _close_file(self) -> None:
        """Removes a file that this job created only to lock it."""
        with self._file, suppress(OSError):
            if self._is_created and self._is_at_path() and self.path.stat().st_size == 0:
                self.path.resolve().unlink()  # the target, if the path was a dangling symlink

    def _is_at_path(self) -> bool:
        """False if the open file has since been replaced or removed."""
        return self.path.exists() and os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())

    def _acquire_file_lock(self) -> None:
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if self._is_at_path():
                return
        raise RequestError(f"Another job is writing to {self.path}.")

    def _get_id_prefix(self) -> str:
        identity = self._identity
        return f"batch_req_v{FORMAT_VERSION}_{identity.model_fingerprint}_{identity.tokenizer_fingerprint}_"

    def _serialize_row(self, row: Json, line_number: int) -> bytes:
        row_id = f"{self._get_id_prefix()}{self._fingerprints[line_number]:016x}_{line_number}"
        revision = {"revision": self._identity.commit} if self._identity.commit else {}
        return json.dumps(row | {"id": row_id, "line": line_number} | revision).encode() + b"\n"

    def _read_rows(self) -> Iterator[tuple[int, bytes, Json]]:
        """Each complete row's line number in this file, its bytes and its value."""
        with self.path.open("rb") as file:
            if file.read(len(BOM_UTF8)) != BOM_UTF8:  # an editor may have added one
                file.seek(0)
            self._valid_size = file.tell()
            for row_number in count(1):
                # The prefix is read first, so that a huge file in another format is rejected unread.
                if not (prefix := file.readline(len(_ROW_PREFIX))):
                    return
                if not (prefix.isspace() and prefix.endswith(b"\n")):
                    if not (_ROW_PREFIX.startswith(prefix) or prefix.startswith(_COMPACT_ROW_PREFIX)):
                        raise self._build_corruption_error(row_number)
                    data = prefix + file.readline()
                    try:
                        row = json.loads(data)
                    except (ValueError, RecursionError):
                        if self._is_truncated_row(data):
                            return
                        raise self._build_corruption_error(row_number) from None
                    self._lacks_final_newline = not data.endswith(b"\n")
                    yield row_number, data, row
                self._valid_size = file.tell()

    def _is_truncated_row(self, data: bytes) -> bool:
        def matches_id_prefix(id_prefix: str) -> bool:
            start = f'{{"id": "{id_prefix}'.encode()
            return start.startswith(data) or data.startswith((start, start.replace(b" ", b"")))

        return not data.endswith(b"\n") and (
            matches_id_prefix(f"batch_req_v1_{self._identity.v1_fingerprint}_")
            or matches_id_prefix(self._get_id_prefix())
        )

    def _check_rows(self) -> Iterator[StoredRow]:
        is_seen = bytearray(len(self._fingerprints))
        seen_past_end: set[int] = set()
        for row_number, _, row in self._read_rows():
            try:
                stored = self._check_row(row)
            except (LookupError, TypeError, AttributeError):
                raise self._build_corruption_error(row_number) from None
            line_number = stored.line_number
            if line_number in seen_past_end or (line_number < len(is_seen) and is_seen[line_number]):
                raise self._build_corruption_error(row_number)
            if line_number < len(is_seen):
                is_seen[line_number] = True
            else:
                seen_past_end.add(line_number)
            yield stored

    def _check_row(self, row: Json) -> StoredRow:
        """Raises LookupError, TypeError or AttributeError for a corrupt row."""
        version = match[1] if (match := _ID_VERSION.match(row["id"])) else ""
        if version and int(version) > FORMAT_VERSION:
            raise self._build_mismatch_error(f"rows of format version {version}, from a later release")
        id_parts = _ID_FORMATS[version].fullmatch(row["id"])
        if id_parts is None or int(id_parts["line"]) != row["line"]:
            raise LookupError("id")
        line_number = int(id_parts["line"])
        error_message = None if row["error"] is None else str(row["error"]["message"])
        if mismatch := self._describe_mismatch(id_parts.groupdict(), row.get("revision")):
            if error_message is None:
                raise self._build_mismatch_error(mismatch)
            return StoredRow(
                line_number, None, error_message
            )  # it holds no generated text, so it can be retried
        if version != "1":
            return StoredRow(line_number, int(id_parts["request"], 16), error_message)
        body = row.get("response", {}).get("body", {})
        if body.get("object") == "chat.completion" and len(self.v1_prompt_lengths) < MAX_V1_PROMPT_SAMPLES:
            self.v1_prompt_lengths[line_number] = body["usage"]["prompt_tokens"]
        return StoredRow(line_number, self._fingerprints[line_number], error_message)

    def _describe_mismatch(self, id_parts: dict[str, str], commit: object) -> str | None:
        if "job" in id_parts:
            if id_parts["job"] == self._identity.v1_fingerprint:
                return None
            return "version 1 rows, which resume only with the same input, model, served names and settings"
        causes = []
        if id_parts["model"] != self._identity.model_fingerprint:
            causes.append("another model (weights, configs, dtype, quantization or checkpoint format)")
        elif commit != self._identity.commit:
            if commit is None:
                return "rows whose revision field was removed"
            return (
                f"results from commit {commit} (--revision {commit} resumes them), "
                f"not {self._identity.commit}"
            )
        if id_parts["tokenizer"] != self._identity.tokenizer_fingerprint:
            causes.append("another tokenizer or chat template")
        return f"results from {' and '.join(causes)}" if causes else None

    def _apply_plan(self) -> None:
        if self._is_plan_applied:
            return
        try:
            if self._plan.needs_rewrite:
                self._rewrite_file()
            else:
                self._file.truncate(self._valid_size)
                self._valid_size += self._file.write(b"\n" * self._lacks_final_newline)
        except OSError as error:
            raise self._build_write_error(error) from None
        self._is_plan_applied = True

    def _rewrite_file(self) -> None:
        plan, target = self._plan, self.path.resolve()  # a symlink keeps pointing at the output
        if plan.superseded:
            self._save_superseded_rows()
        descriptor, name = tempfile.mkstemp(prefix=f".{target.name}.", dir=target.parent)
        temporary_path = Path(name)
        with ExitStack() as rollback:
            rollback.callback(temporary_path.unlink, missing_ok=True)
            os.close(descriptor)
            replacement = rollback.enter_context(FileIO(temporary_path, "a"))
            fcntl.flock(replacement, fcntl.LOCK_EX)
            with temporary_path.open("wb") as file:
                for _, data, row in self._read_rows():
                    if (line_number := row["line"]) in plan.renumbered:
                        file.write(self._serialize_row(row, plan.renumbered[line_number]))
                    elif line_number not in plan.retried and line_number not in plan.superseded:
                        file.write(data.removesuffix(b"\n") + b"\n")
                self._valid_size = file.tell()
                _flush_to_disk(file)
            shutil.copymode(target, temporary_path)
            temporary_path.replace(target)
            rollback.pop_all()
        self._file.close()
        self._file = replacement

    def _save_superseded_rows(self) -> None:
        """They cost compute and may be the only copy, so they move to a new file and are never deleted."""
        paths = (self.path.with_name(f"{self.path.name}.superseded-{suffix}") for suffix in count(1))
        self.superseded_path = next(path for path in paths if not os.path.lexists(path))
        with self.superseded_path.open("xb") as file:
            shutil.copymode(self.path, self.superseded_path)
            for _, data, row in self._read_rows():
                if row["line"] in self._plan.superseded:
                    file.write(data.removesuffix(b"\n") + b"\n")
            _flush_to_disk(file)

    def _build_corruption_error(self, row_number: int) -> RequestError:
        if row_number == 1 and not self._starts_with_row():
            return self._build_mismatch_error("something other than batch results")
        return RequestError(
            f"Line {row_number} of {self.path} is corrupt, duplicated or from another job; "
            "delete it to resume."
        )

    def _starts_with_row(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(64).removeprefix(BOM_UTF8).startswith((_ROW_PREFIX, _COMPACT_ROW_PREFIX))

    def _build_mismatch_error(self, content: str) -> RequestError:
        return RequestError(f"{self.path} holds {content}, so it was not modified; choose another output.")

    def _build_write_error(self, error: OSError) -> TokenglassError:
        return TokenglassError(
            f"Cannot write to {self.path} ({error.strerror}); the same command will resume."
        )


def _flush_to_disk(file: IO[bytes]) -> None:
    file.flush()
    os.fsync(file.fileno())
