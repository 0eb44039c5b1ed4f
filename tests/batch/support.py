"""Writing requests, starting the command, and reading results."""

import json
import resource
import signal
import subprocess
import sys
import time

from tests.support import read_jsonl


def build_request(index, **fields):
    body = {
        "messages": [{"role": "user", "content": f"Café {index}"}],
        "seed": index,
        "max_tokens": 4,
    } | fields
    return {"custom_id": f"row-{index}", "method": "POST", "url": "/v1/chat/completions", "body": body}


def write_requests(path, rows):
    lines = [row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows]
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8", errors="surrogateescape")
    return path


def extract_result(row):
    """The fields of a row that must not depend on how the job ran."""
    return row["custom_id"], row["error"], row["response"]["body"].get("choices")


def read_results(path):
    rows = read_jsonl(path)
    result_by_line = {row["line"]: extract_result(row) for row in rows}
    assert len(result_by_line) == len(rows), "a row is duplicated"
    return result_by_line


def start_batch_process(*arguments, max_file_bytes=None, cwd=None):
    """The command, as a process. Writes past `max_file_bytes` fail, as on a full disk."""

    def configure_child():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit it ignored
        if max_file_bytes:
            resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))

    command = [sys.executable, "-m", "toolkit", "batch", *map(str, arguments)]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=cwd,
        preexec_fn=configure_child,
    )


def count_rows(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def wait_for_rows(process, path, row_count):
    deadline = time.monotonic() + 600
    while count_rows(path) < row_count:
        assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)
