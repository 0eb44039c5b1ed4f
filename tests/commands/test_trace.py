import json
import os
import subprocess
import sys

import pytest

from tests.engine.scripted import create_scripted_engine
from tests.support import ROOT, SMOLLM2
from tests.tokens.real import get_real_source, load_real_tokenizer
from toolkit.commands import main, trace

SCHEMA = '{"type": "array", "items": {"type": "integer"}}'


@pytest.fixture
def run_trace(capsys):
    def run_trace(kind, *arguments, model=SMOLLM2):
        return main(["trace", kind, model, *map(str, arguments)]), *capsys.readouterr()

    return run_trace


def test_exit_status_reflects_whether_text_is_accepted(run_trace, tmp_path):
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf[\r\n  1\r\n]\r\n\r\n")
    arguments = ["--json-schema", SCHEMA, "--text-file", tmp_path / "text"]
    exit_status, stdout, _ = run_trace("grammar", *arguments, "--save", tmp_path / "trace.html")
    assert exit_status == 1 and stdout.startswith("The text is rejected at byte 1")
    assert "is rejected at byte 1" in (tmp_path / "trace.html").read_text("utf-8")
    exit_status, stdout, _ = run_trace("grammar", *arguments, "--whitespace", "any", "--json")
    assert exit_status == 0 and json.loads(stdout)["ending"]["outcome"] == "accepted"


def test_table_flag_accepts_another_tokenizer(run_trace):
    ids = load_real_tokenizer("smollm2").encode("hello world")
    exit_status, stdout, _ = run_trace(
        "grammar", "--regex", ".*", "--ids", ids, "--table", get_real_source("gpt2"), "--step", 1
    )
    assert exit_status == 1 and "misreads 2 of 2 tokens" in stdout and "Step 1," in stdout


def test_prompt_flag_traces_generated_reply(run_trace, monkeypatch):
    tokenizer = load_real_tokenizer("smollm2")
    engine = create_scripted_engine(tokenizer, "")
    script = [*tokenizer.encode("Go"), *tokenizer.encode("[1, 2]"), *tokenizer.eos_ids[:1] * 16]

    def follow_script(scheduler_output, logits):
        """By position, since the trace scores the reply again as part of a prompt."""
        for row, (_, position) in enumerate(scheduler_output.iter_logits_rows()):
            logits[row, script[position]] = 1000

    engine.register_forward_hook(follow_script)
    monkeypatch.setattr(trace, "create_engine", lambda args: engine)
    exit_status, stdout, _ = run_trace(
        "grammar", "--json-schema", SCHEMA, "--prompt", "Go", "--raw", "--seed", 1, "--json"
    )
    steps = json.loads(stdout)["steps"]
    assert exit_status == 0 and bytes.fromhex("".join(step["bytes"] for step in steps)) == b"[1, 2]"
    assert all(0 <= step["removed"] <= 1 for step in steps)


def test_hold_back_is_inferred_from_captured_events(run_trace, tmp_path):
    recording = json.loads((ROOT / "data/toolkit_data/recorded/stream_vllm_0.8.5.json").read_text("utf-8"))
    chunks = recording["cases"][0]["runs"][1]["chunks_per_token"]
    events = [json.dumps({"choices": [{"delta": {"content": chunk}}]}) for chunk in chunks]
    (tmp_path / "events").write_text("".join(f"data: {event}\r\n\r\n" for event in events), "utf-8-sig")
    exit_status, stdout, _ = run_trace(
        "stream", "--chunks", tmp_path / "events", "--json", model=get_real_source("qwen3")
    )
    assert exit_status == 1 and json.loads(stdout)["hold_back"] == 9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stream"], "Pass ids, text or chunks"),
        (["stream", "--chunks", "missing.json"], "missing.json"),
        (["grammar", "--text", "a"], "exactly one"),
        (["grammar", "--regex", "a", "--text", "a", "--dtype", "float32"], "--dtype needs --prompt"),
        (["grammar", "--regex", "a", "--text", "a", "--seed", "1"], "no option named 'seed'"),
    ],
)
def test_invalid_input_prints_one_line_error(run_trace, arguments, message):
    exit_status, stdout, stderr = run_trace(*arguments)
    assert (exit_status, stdout) == (2, "") and message in stderr and stderr.count("\n") == 1


def test_replay_imports_no_heavy_library_and_prints_to_ascii_stdout():
    program = f"""
import sys
from toolkit.commands import main
assert main(["trace", "grammar", {SMOLLM2!r}, "--regex", "a+", "--text", "aa"]) == 0
assert main(["trace", "stream", {SMOLLM2!r}, "--text", "one two", "--stop", "two"]) == 0
assert not {{"torch", "matplotlib", "pandas"}} & sys.modules.keys()
"""
    subprocess.run(
        [sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
