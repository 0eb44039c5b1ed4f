"""Resuming after the input, the settings or the model's files have changed."""

import json
import random
import shutil
from collections import Counter

import pytest

import toolkit as tk
from tests.batch.result_files import fill_output, open_output
from tests.batch.support import build_request, read_results, write_requests
from tests.support import read_jsonl
from toolkit.batch.identity import JobIdentity
from toolkit.batch.request_file import RequestFile
from toolkit.commands import main
from toolkit.errors import LoadError, RequestError


def test_corrected_line_and_raised_limit_rerun_only_failed_rows(model, tmp_path, capsys):
    long_request = build_request(2, messages=[{"role": "user", "content": "long " * 100}])
    requests = [build_request(0), "{broken", long_request, build_request(3), build_request(4, model="alias")]
    path, output = write_requests(tmp_path / "in.jsonl", requests), tmp_path / "out.jsonl"
    command = ["batch", str(model), str(path), str(output)]
    assert main([*command, "--max-model-len", "64"]) == 1
    finished = [row for row in read_jsonl(output) if not row["error"]]
    assert sorted(row["line"] for row in finished) == [1, 4]

    requests[1] = build_request(1)
    write_requests(path, requests)
    assert main([*command, "--served-model-name", "alias"]) == 0
    assert "5 rows (2 from earlier runs), 0 with an error" in capsys.readouterr().out
    assert read_jsonl(output)[:2] == finished
    tk.run_batch(model, path, tmp_path / "expected.jsonl", names="alias")
    assert read_results(output) == read_results(tmp_path / "expected.jsonl")

    write_requests(path, requests[1:])
    assert main(command) == 0
    assert f"were moved to {output}.superseded-1" in capsys.readouterr().out
    assert {row["custom_id"]: row["line"] for row in read_jsonl(output)} == {
        f"row-{i}": i for i in (1, 2, 3, 4)
    }


def test_exit_status_is_1_when_every_row_fails(model, tmp_path):
    path = write_requests(tmp_path / "in.jsonl", [build_request(i, bogus=1) for i in range(2)])
    command = ["batch", str(model), str(path), str(tmp_path / "out.jsonl")]
    assert [main(command), main(command)] == [1, 1]


def count_requests(requests):
    return Counter(json.dumps(line) for line in requests if line)


@pytest.mark.parametrize("seed", range(30))
def test_random_edits_keep_unchanged_rows_and_lose_none(tmp_path, seed):
    rng, output = random.Random(seed), tmp_path / "out.jsonl"
    previous, superseded = Counter(), Counter()
    for _ in range(4):
        requests = [
            build_request(99),
            *(rng.choice(["", *map(build_request, range(6))]) for _ in range(rng.randrange(9))),
        ]
        rng.shuffle(requests)
        current = count_requests(requests)
        assert (
            count_requests(requests[number - 1] for number in fill_output(output, requests))
            == current - previous
        )
        assert sorted((row["line"], row["request"]) for row in read_jsonl(output)) == [
            (number, line) for number, line in enumerate(requests, 1) if line
        ]
        superseded, previous = superseded + (previous - current), current
        saved_rows = [row for path in tmp_path.glob("*.superseded-*") for row in read_jsonl(path)]
        assert count_requests(row["request"] for row in saved_rows) == superseded


def test_reformatted_input_keeps_its_rows(tmp_path):
    requests, output = [build_request(0), build_request(1)], tmp_path / "out.jsonl"
    fill_output(output, requests)
    assert fill_output(output, [json.dumps(line, separators=(",", ":")) for line in requests]) == []


def test_rewritten_output_keeps_its_symlink_mode_and_lock(tmp_path):
    target, link = tmp_path / "target.jsonl", tmp_path / "link.jsonl"
    fill_output(target, [build_request(0)])
    target.chmod(0o640)
    link.symlink_to(target)
    with open_output(link, [build_request(1), build_request(0)]) as results:
        results.append_row({"id": "", "line": 1, "error": None})
        with pytest.raises(RequestError, match="Another job is writing"):
            open_output(target, [build_request(0)])
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o640
    assert [row["line"] for row in read_jsonl(target)] == [2, 1]


def test_job_that_cannot_start_leaves_output_unchanged(model, tmp_path):
    path, output = (
        write_requests(tmp_path / "in.jsonl", [build_request(0), build_request(1)]),
        tmp_path / "out.jsonl",
    )
    tk.run_batch(model, path, output)
    content = output.read_bytes()
    with pytest.raises(LoadError, match="max_model_len"):
        tk.run_batch(
            model, write_requests(path, [build_request(1), build_request(2)]), output, max_model_len=10**6
        )
    assert output.read_bytes() == content


def write_template_file(directory):
    (directory / "chat_template.jinja").write_text("{{ messages[0].content }}")


def write_template_json(directory):
    (directory / "chat_template.json").write_text('{"chat_template": "{{ messages[0].content }}"}')
    config = json.loads((directory / "tokenizer_config.json").read_text("utf-8"))
    (directory / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": None}))


def delete_last_merge(directory):
    tokenizer = json.loads((directory / "tokenizer.json").read_text("utf-8"))
    tokenizer["model"]["merges"].pop()
    (directory / "tokenizer.json").write_text(json.dumps(tokenizer))


def change_last_weight(directory):
    path = next(directory.glob("*.safetensors"))
    data = path.read_bytes()
    path.write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])


@pytest.fixture(scope="module")
def finished_output(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("finished")
    tk.run_batch(model, write_requests(directory / "in.jsonl", [build_request(0)]), directory / "out.jsonl")
    return (directory / "out.jsonl").read_bytes()


@pytest.mark.parametrize(
    ("edit_model", "cause"),
    [
        (write_template_file, "from another tokenizer or chat template, so"),
        (write_template_json, "from another tokenizer or chat template, so"),
        (delete_last_merge, "from another tokenizer or chat template, so"),
        (change_last_weight, r"from another model \(.*\), so"),
    ],
)
def test_resume_after_model_edit_is_rejected(model, finished_output, tmp_path, edit_model, cause):
    edit_model(directory := shutil.copytree(model, tmp_path / "model"))
    path, output = (
        write_requests(tmp_path / "in.jsonl", [build_request(0), build_request(1)]),
        tmp_path / "out.jsonl",
    )
    output.write_bytes(finished_output)
    with pytest.raises(RequestError, match=cause):
        tk.run_batch(directory, path, output)
    assert output.read_bytes() == finished_output


def test_version_1_resume_after_template_edit_is_rejected(model, finished_output, tmp_path):
    path, output = (
        write_requests(tmp_path / "in.jsonl", [build_request(0), build_request(1)]),
        tmp_path / "out.jsonl",
    )
    fingerprint = JobIdentity(str(model), tk.EngineConfig(), [], RequestFile(path).digest).v1_fingerprint
    row = json.loads(finished_output) | {"id": f"batch_req_v1_{fingerprint}_1"}
    write_requests(output, [row])
    write_template_file(directory := shutil.copytree(model, tmp_path / "model"))
    with pytest.raises(
        LoadError, match="version 1 rows were generated with another tokenizer or chat template"
    ):
        tk.run_batch(directory, path, output)
    assert read_jsonl(output) == [row]


def test_engine_loaded_after_template_edit_is_rejected(model, tmp_path):
    directory = shutil.copytree(model, tmp_path / "model")
    check = JobIdentity(str(directory), tk.EngineConfig(), [], "").build_engine_check([])
    write_template_file(directory)
    with tk.Engine(directory) as engine, pytest.raises(LoadError, match="changed after the job started"):
        check.verify_engine(engine)
