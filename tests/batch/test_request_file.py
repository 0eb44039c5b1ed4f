import json
import os
import tracemalloc

import pytest

from tests.batch.support import build_request, write_requests
from toolkit.batch.request_file import RequestFile
from toolkit.errors import RequestError

LINES = [json.dumps(build_request(i, stop="a\u2028b\x85"), ensure_ascii=False) for i in range(3)]


@pytest.mark.parametrize("bom", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("ending", ["", "\n", "\n\n \n"])
def test_bom_newlines_and_blank_lines_do_not_change_the_job(tmp_path, bom, newline, ending):
    clean = RequestFile(write_requests(tmp_path / "clean.jsonl", LINES))
    (tmp_path / "saved.jsonl").write_text(bom + "\n".join(LINES) + ending, encoding="utf-8", newline=newline)
    saved = RequestFile(tmp_path / "saved.jsonl")
    assert list(saved) == [(i + 1, line.encode()) for i, line in enumerate(LINES)]
    assert (saved.request_count, saved.digest) == (3, clean.digest)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n \n", "is empty"),
        ("\n".join(LINES).encode("utf-16"), "is UTF-16 text"),
        (json.dumps([build_request(0), build_request(1)]).encode(), "is one JSON array"),
        (json.dumps([build_request(0), build_request(1)], indent=2).encode(), "is one JSON array"),
        (("[\n" + ",\n".join(LINES) + "\n]\n").encode(), "is one JSON array"),
        (json.dumps(build_request(0), indent=2).encode(), "one request on each line; see line 1"),
        (b"custom_id,prompt\n1,Hello\n", "one request on each line; see line 1"),
    ],
    ids=["empty", "blank", "utf-16", "array", "indented-array", "array-of-lines", "indented", "csv"],
)
def test_file_in_another_format_gets_one_error(tmp_path, content, cause):
    (tmp_path / "in.jsonl").write_bytes(content)
    with pytest.raises(RequestError, match=cause):
        RequestFile(tmp_path / "in.jsonl")


def test_pipe_and_missing_input_are_rejected(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RequestError, match="not a regular file"):
        RequestFile(tmp_path / "pipe")
    with pytest.raises(RequestError, match="does not exist"):
        RequestFile(tmp_path / "missing")


def test_input_modified_during_job_raises(tmp_path):
    lines = iter(RequestFile(write_requests(tmp_path / "in.jsonl", LINES)))
    next(lines)
    write_requests(tmp_path / "in.jsonl", LINES[:1])
    with pytest.raises(RequestError, match="changed while"):
        next(lines)


def test_memory_does_not_grow_with_file_size(tmp_path):
    path = write_requests(tmp_path / "in.jsonl", LINES * 10_000)
    tracemalloc.start()
    try:
        assert sum(1 for _ in RequestFile(path)) == 30_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 20
    finally:
        tracemalloc.stop()
