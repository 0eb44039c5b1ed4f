import itertools
import json
import re

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

import toolkit as tk
from tests.batch.support import build_request, count_rows, read_results, write_requests
from tests.support import read_jsonl
from toolkit.batch.processing import Line, process_lines
from toolkit.commands import main
from toolkit.engine.core import EngineCore
from toolkit.errors import EngineError

INVALID_LINES = [
    ("{broken", 400, "not valid JSON"),
    ("[1, 2]", 400, "must be a JSON object"),
    ('{"custom_id": "caf\udce9"}', 400, "UTF-8"),
    ("[" * 100_000, 400, "not valid JSON"),
    (build_request(0, user="x" * 9 * 2**20), 400, "larger than 8 MiB"),
    (build_request(0)["body"], 400, "'body' is required"),
    (build_request(0) | {"method": "GET"}, 400, "method"),
    (build_request(0) | {"temperature": 0.5}, 400, "'temperature' is not supported"),
    (build_request(0) | {"url": "/v1/embeddings"}, 404, "url must be"),
    (build_request(0, model="gpt-4o"), 404, "'gpt-4o' is not served"),
    (build_request(0, stream=True), 400, "cannot stream"),
    (build_request(0, temperature=-1), 400, "temperature"),
    (build_request(0, messages=[{"role": "user", "content": "long " * 600}]), 400, "512"),
    (build_request(0, guided_regex="("), 400, "regex|expression"),
    (build_request(0, guided_json={"const": 1, "not": {"const": 1}}), 422, ""),
]


def test_invalid_line_gets_error_row_and_job_continues(model, tmp_path, capsys):
    rows = [
        row
        for i, (invalid_line, _, _) in enumerate(INVALID_LINES)
        for row in (invalid_line, "", build_request(i, model="tiny"))
    ]
    path, output = write_requests(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    assert main(["batch", str(model), str(path), str(output), "--served-model-name", "tiny"]) == 1
    printed = capsys.readouterr()
    assert (
        f"{2 * len(INVALID_LINES)} rows, {len(INVALID_LINES)} with an error.\nThe first error: Line 1: "
        in printed.out
    )
    assert f"{2 * len(INVALID_LINES)}/{2 * len(INVALID_LINES)}" in printed.err

    results = {row["line"]: row for row in read_jsonl(output)}
    for i, (invalid_line, status, cause) in enumerate(INVALID_LINES):
        failed, succeeded = results[3 * i + 1], results[3 * i + 3]
        assert failed["response"]["status_code"] == status, failed
        assert re.match(f"Line {3 * i + 1}: .*({cause})", failed["error"]["message"])
        if isinstance(invalid_line, dict) and "larger" not in cause:
            assert failed["custom_id"] == invalid_line.get("custom_id")
        assert (succeeded["custom_id"], succeeded["error"]) == (f"row-{i}", None)


def test_duplicate_key_gets_error_row_that_names_it(model, tmp_path):
    schema = '{"properties": {"city": {"type": "string"}, "city": {"type": "null"}}}'
    line = json.dumps(build_request(0, guided_json="SCHEMA")).replace('"SCHEMA"', schema)
    path, output = write_requests(tmp_path / "in.jsonl", [line]), tmp_path / "out.jsonl"
    assert tk.run_batch(model, path, output).errors == 1
    (row,) = read_jsonl(output)
    assert (row["custom_id"], row["response"]["status_code"]) == ("row-0", 400)
    assert re.match('Line 1: .*duplicate key "city" at column', row["error"]["message"])

    write_requests(path, [line.replace('"city": {"type": "string"}, ', "")])
    assert tk.run_batch(model, path, output).errors == 0


def test_rows_are_openai_bodies_that_equal_python_api(model, tmp_path):
    completion = {"prompt": ["a", "b"], "n": 2, "seed": 5, "max_tokens": 3, "model": str(model)}
    rows = [build_request(1), {"custom_id": "two", "url": "/v1/completions", "body": completion}]
    tk.run_batch(model, write_requests(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl")
    bodies = {row["custom_id"]: row["response"]["body"] for row in read_jsonl(tmp_path / "out.jsonl")}
    with tk.Engine(model) as engine:
        chat = engine.chat("Café 1", seed=1, max_tokens=4)
        texts = [
            reply.text for prompt in "ab" for reply in engine.generate(prompt, n=2, seed=5, max_tokens=3)
        ]
    assert ChatCompletion.model_validate(bodies["row-1"]).choices[0].message.content == chat.text
    assert [choice.text for choice in Completion.model_validate(bodies["two"]).choices] == texts


def test_lines_are_read_only_while_engine_has_capacity(model):
    line_numbers = itertools.count(1)
    infinite_lines = (Line(i, json.dumps(build_request(i)).encode()) for i in line_numbers)
    with tk.Engine(model, max_running=2) as engine:
        rows = list(itertools.islice(process_lines(engine, infinite_lines), 40))
    assert [row["error"] for _, row in rows] == [None] * 40
    assert next(line_numbers) <= 40 + 2 * 2 + 1


def test_closed_engine_raises_without_error_rows(model):
    with tk.Engine(model) as engine:
        rows = process_lines(engine, (Line(i, json.dumps(build_request(i)).encode()) for i in (1, 2)))
    with pytest.raises(EngineError, match="closed"):
        next(rows)


def test_submit_failure_affects_only_its_row(model, monkeypatch):
    def submit_unless_second(engine, prepared, *arguments, **options):
        if prepared.options.seed == 2:
            raise MemoryError
        return submit(engine, prepared, *arguments, **options)

    submit = tk.Engine.submit
    monkeypatch.setattr(tk.Engine, "submit", submit_unless_second)
    with tk.Engine(model) as engine:
        rows = dict(
            process_lines(engine, (Line(i, json.dumps(build_request(i)).encode()) for i in (1, 2, 3)))
        )
    assert [rows[index]["response"]["status_code"] for index in range(3)] == [200, 500, 200]


def test_names_accepts_a_single_string(model, tmp_path):
    path = write_requests(tmp_path / "in.jsonl", [build_request(0, model="gpt-4o")])
    assert tk.run_batch(model, path, tmp_path / "out.jsonl", names="gpt-4o").errors == 0


def test_rows_in_flight_at_engine_crash_run_on_resume(model, tmp_path, monkeypatch):
    path, output = (
        write_requests(tmp_path / "in.jsonl", map(build_request, range(20))),
        tmp_path / "out.jsonl",
    )
    step = EngineCore.step

    def step_until_five_rows(core):
        if count_rows(output) >= 5:
            raise MemoryError("gone")
        return step(core)

    monkeypatch.setattr(EngineCore, "step", step_until_five_rows)
    with pytest.raises(EngineError, match="gone"):
        tk.run_batch(model, path, output, max_running=2)
    monkeypatch.undo()
    summary = tk.run_batch(model, path, output)
    assert 5 <= summary.resumed < summary.rows == len(read_results(output)) == 20
    assert summary.errors == 0


def test_batch_takes_responses_and_messages(model, tmp_path):
    text = {"format": {"type": "json_schema", "name": "a", "schema": {"const": "yes"}}}
    message_body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "ignore_eos": True}
    rows = [
        {"custom_id": "a", "url": "/v1/responses", "body": {"input": "Hi", "text": text}},
        {"custom_id": "b", "url": "/v1/messages", "body": message_body},
    ]
    path, output = write_requests(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    assert main(["batch", str(model), str(path), str(output)]) == 0
    bodies = {row["custom_id"]: row["response"]["body"] for row in read_jsonl(output)}
    assert Response.model_validate(bodies["a"]).output_text == '"yes"'
    assert (bodies["b"]["type"], bodies["b"]["stop_reason"]) == ("message", "max_tokens")
