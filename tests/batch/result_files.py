"""Output files that are written without a model."""

from types import SimpleNamespace

from tests.batch.support import write_requests
from toolkit.batch.request_file import RequestFile
from toolkit.batch.result_file import ResultFile

IDENTITY = SimpleNamespace(
    model_fingerprint="model", tokenizer_fingerprint="tokenizer", v1_fingerprint="job", commit=None
)


def open_output(path, requests):
    return ResultFile(path, RequestFile(write_requests(path.with_name("in.jsonl"), requests)), IDENTITY)


def fill_output(path, requests, order=None):
    """Append a row that echoes its request for each unfinished line. Returns those line numbers."""
    with open_output(path, requests) as results:
        line_numbers = order or [line_number for line_number, request in enumerate(requests, 1) if request]
        unfinished = [line_number for line_number in line_numbers if not results.has_row(line_number)]
        for line_number in unfinished:
            results.append_row(
                {"id": "", "line": line_number, "request": requests[line_number - 1], "error": None}
            )
    return unfinished
