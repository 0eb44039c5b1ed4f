"""No row is lost or duplicated, and no other file is modified."""

import json
import shutil
import signal

import pytest

import toolkit as tk
from tests.batch.result_files import fill_output, open_output
from tests.batch.support import (
    build_request,
    count_rows,
    read_results,
    start_batch_process,
    wait_for_rows,
    write_requests,
)
from tests.support import read_jsonl
from toolkit.errors import LoadError, RequestError
from toolkit.models.synthetic import write_checkpoint


def test_job_resumes_after_sigint_sigkill_and_full_disk(model, reference_job, tmp_path):
    (path, expected), output = reference_job, tmp_path / "out.jsonl"
    command = [model, path, output, "--max-running", 4]

    with start_batch_process(*command) as process:
        wait_for_rows(process, output, 20)
        process.send_signal(signal.SIGINT)
        assert "The same command will resume" in process.communicate()[1]
    assert process.returncode == 130
    kept = output.read_bytes()

    with start_batch_process(*command) as process:
        wait_for_rows(process, output, count_rows(output) + 20)
        process.kill()
    assert process.returncode == -signal.SIGKILL

    with start_batch_process(*command, max_file_bytes=output.stat().st_size + 10_000) as process:
        assert "the same command will resume" in process.communicate()[1]
    assert process.returncode == 2
    finished_count = len(read_results(output))

    assert tk.run_batch(model, path, output).resumed == finished_count < len(expected)
    assert read_results(output) == expected
    assert output.read_bytes().startswith(kept)


def complete_output(path):
    fill_output(path, [build_request(i) for i in range(3)], order=(3, 1, 1, 2))
    return path.read_bytes()


def test_output_truncated_at_any_byte_is_completed(tmp_path):
    output = tmp_path / "out.jsonl"
    complete_content = complete_output(output)
    assert [row["line"] for row in read_jsonl(output)] == [3, 1, 2]
    for size in range(len(complete_content)):
        output.write_bytes(complete_content[:size])
        assert complete_output(output) == complete_content


def test_edited_output_resumes_and_deleted_row_runs_again(tmp_path):
    output = tmp_path / "out.jsonl"
    first, second, third = complete_output(output).splitlines()
    saved = b"\xef\xbb\xbf" + first + b"\r\n\r\n" + third
    output.write_bytes(saved)
    assert complete_output(output) == saved + b"\n" + second + b"\n"


def test_rows_reformatted_by_jq_are_kept(tmp_path):
    output = tmp_path / "out.jsonl"
    *kept, deleted = complete_output(output).splitlines(keepends=True)
    compact = [json.dumps(json.loads(row), separators=(",", ":"), ensure_ascii=False) + "\n" for row in kept]
    output.write_bytes(saved := "".join(compact).encode())
    assert complete_output(output) == saved + deleted


def test_corrupt_output_line_is_reported_by_number(tmp_path):
    output = tmp_path / "out.jsonl"
    output.write_bytes(complete_output(output) + b"\0" * 100)  # as after a power failure
    with pytest.raises(RequestError, match=r"Line 4 .* delete it to resume"):
        complete_output(output)


@pytest.mark.parametrize(
    "corrupt_content",
    [
        lambda rows: b"my notes",
        lambda rows: b'{"id": "batch_req_1", "custom_id": "a"}\n',
        lambda rows: rows.replace(b"_model_", b"_other_")[:40],
        lambda rows: rows.replace(b"_v2_", b"_v3_"),
        lambda rows: rows + b"a note at the end",
        lambda rows: rows + rows,
        lambda rows: rows[:40] + b"\n" + rows,
    ],
)
def test_output_with_unrecognized_content_is_not_modified(tmp_path, corrupt_content):
    output = tmp_path / "out.jsonl"
    output.write_bytes(content := corrupt_content(complete_output(output)))
    with pytest.raises(RequestError, match=r"not modified|delete it to resume"):
        complete_output(output)
    assert output.read_bytes() == content


def test_two_jobs_cannot_share_an_output(tmp_path):
    with (
        open_output(tmp_path / "out.jsonl", [build_request(0)]),
        pytest.raises(RequestError, match="Another job is writing"),
    ):
        complete_output(tmp_path / "out.jsonl")


def test_rejected_second_job_does_not_remove_empty_output(tmp_path):
    with open_output(output := tmp_path / "out.jsonl", [build_request(0)]) as results:
        with pytest.raises(RequestError, match="Another job is writing"):
            open_output(output, [build_request(0)])
        results.append_row({"id": "", "line": 1, "error": None})
    assert count_rows(output) == 1


def test_resume_with_another_input_model_or_dtype_is_rejected(model, tmp_path):
    path, output = write_requests(tmp_path / "in.jsonl", [build_request(0)]), tmp_path / "out.jsonl"
    tk.run_batch(model, path, output)
    content = output.read_bytes()
    moved = shutil.copytree(model, tmp_path / "moved")
    assert tk.run_batch(moved, path, output, kv_cache_tokens=64, dtype="auto").resumed == 1

    config = json.loads((moved / "config.json").read_text())
    write_checkpoint(moved, "llama", tokenizer=False, seed=1, **config)
    other = write_requests(tmp_path / "other.jsonl", [build_request(1)])
    for arguments, settings in [
        ((moved, path, output), {}),
        ((model, other, output), {}),
        ((model, path, output), {"dtype": "float32"}),
    ]:
        with pytest.raises(RequestError, match="not modified"):
            tk.run_batch(*arguments, **settings)
    assert output.read_bytes() == content


def test_mistyped_model_leaves_no_output_file(model, tmp_path):
    path, output = write_requests(tmp_path / "in.jsonl", [build_request(0)]), tmp_path / "out.jsonl"
    with pytest.raises(LoadError):
        tk.run_batch(tmp_path / "nowhere", path, output)
    assert not output.exists()
    assert tk.run_batch(model, path, output).rows == 1


@pytest.mark.parametrize("initial_state", ["missing", "empty", "dangling symlink"])
def test_job_without_rows_removes_only_the_file_it_created(tmp_path, initial_state):
    output = tmp_path / "out.jsonl"
    if initial_state == "empty":
        output.touch()
    elif initial_state == "dangling symlink":
        output.symlink_to(tmp_path / "target.jsonl")
    expected_paths = {*tmp_path.iterdir(), tmp_path / "in.jsonl"}
    with pytest.raises(KeyboardInterrupt), open_output(output, [build_request(0)]):
        raise KeyboardInterrupt
    assert set(tmp_path.iterdir()) == expected_paths


@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
def test_output_cannot_be_the_input(tmp_path, link):
    output = path = write_requests(tmp_path / "in.jsonl", [build_request(0)])
    if link:
        getattr(output := tmp_path / "link.jsonl", link)(path)
    with pytest.raises(RequestError, match="is the input"):
        tk.run_batch("unused-model", path, output)
    assert read_jsonl(path) == [build_request(0)]
