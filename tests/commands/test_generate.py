import gc
import io
import json

import pytest

from tests.engine.scripted import create_scripted_engine
from tests.support import SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit.commands import generate, main
from toolkit.commands.arguments import load_choices

SCHEMA = {
    "type": "object",
    "properties": {"é": {"const": 7}},
    "required": ["é"],
    "additionalProperties": False,
}


@pytest.fixture
def run_generate(monkeypatch, capsys):
    """Run the command on a scripted model, and return its exit status, stdout and stderr."""

    def run_generate(*arguments, script=""):
        monkeypatch.setattr(
            generate,
            "create_engine",
            lambda args: create_scripted_engine(load_real_tokenizer("smollm2"), script),
        )
        return main(["generate", SMOLLM2, *map(str, arguments), "--temperature", "0"]), *capsys.readouterr()

    return run_generate


def test_real_model_prints_json_with_logprobs_and_warns_of_truncation(capsys):
    arguments = ["The capital of France is", "--raw", "--max-tokens", "1", "--temperature", "0"]
    assert main(["generate", SMOLLM2, *arguments, "--json", "--logprobs", "2"]) == 0
    stdout, stderr = capsys.readouterr()
    reply = json.loads(stdout)
    assert (reply["text"], bytes(reply["tokens"][0]["bytes"]), len(reply["tokens"][0]["top"])) == (
        " Paris",
        b" Paris",
        2,
    )
    assert "token limit" in stderr


@pytest.mark.parametrize("file_template", ["{}", "\ufeff{}", "\r\n{}\r\n\r\n"])
def test_schema_file_may_have_a_bom_or_crlf_line_endings(run_generate, tmp_path, file_template):
    (tmp_path / "s.json").write_bytes(
        file_template.format(json.dumps(SCHEMA, indent=1, ensure_ascii=False)).encode()
    )
    assert run_generate("Hi", "--json-schema", tmp_path / "s.json") == (0, '{"é": 7}\n', "")


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("no\n-1 or less\n", ["no", "-1 or less"]),
        ("\ufeffyes\r\n\r\n \t\r\nno", ["yes", "no"]),
        (" a \nb\u2028c\n", [" a ", "b\u2028c"]),
    ],
)
def test_choices_file_has_one_choice_per_line(run_generate, tmp_path, content, expected):
    (path := tmp_path / "choices.txt").write_bytes(content.encode())
    assert load_choices(str(path)) == expected
    assert run_generate("Hi", "--choices-file", path, script=expected[1]) == (0, f"{expected[1]}\n", "")


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\n \n", "has no choices"), ("a".encode("utf-16"), "not UTF-8"), (None, "No such file")],
)
def test_invalid_choices_file_prints_one_line_error(run_generate, tmp_path, content, message):
    if content:
        (tmp_path / "choices.txt").write_bytes(content)
    exit_status, stdout, stderr = run_generate("Hi", "--choices-file", tmp_path / "choices.txt")
    assert (exit_status, stdout, stderr.count("\n"), message in stderr) == (2, "", 1, True)


@pytest.mark.parametrize(("choice_count", "expected_backends"), [(5, []), (5000, ["llguidance"])])
def test_only_a_long_list_of_choices_starts_the_fork_server_early(
    run_generate, monkeypatch, choice_count, expected_backends
):
    backends = []
    monkeypatch.setattr("toolkit.grammar.fork_server.get_fork_server", backends.append)
    choices = [f"label {index}" for index in range(choice_count)]
    assert run_generate("Hi", "--choices", *choices, script="label 3") == (0, "label 3\n", "")
    assert backends == expected_backends


def test_objects_are_frozen_and_the_collection_thresholds_are_restored(run_generate):
    thresholds, freeze_count = gc.get_threshold(), gc.get_freeze_count()
    run_generate("Hi")
    assert gc.get_threshold() == thresholds
    assert gc.get_freeze_count() > freeze_count


def test_prompt_is_read_from_stdin(run_generate, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\ufeffHello".encode())))
    assert json.loads(run_generate("-", "--raw", "--json")[1])["prompt_ids"] == load_real_tokenizer(
        "smollm2"
    ).encode("Hello")


def test_float_overflow_is_serialized_as_null(run_generate):
    reply = json.loads(
        run_generate("Hi", "--json", "--json-schema", '{"type": "array"}', script="[1e999, 2.5]")[1]
    )
    assert (reply["text"], reply["parsed"]) == ("[1e999, 2.5]", [None, 2.5])


def test_control_characters_are_escaped_only_on_a_terminal(run_generate, monkeypatch):
    assert run_generate("Hi", script="a\x1b[2Jb")[1] == "a\x1b[2Jb\n"
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert run_generate("Hi", script="a\x1b[2Jb")[1] == "a\\x1b[2Jb\n"


def test_validation_failure_exits_with_status_1(run_generate):
    schema = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    exit_status, _, stderr = run_generate("Hi", "--json-schema", json.dumps(schema))
    assert (exit_status, "uniqueItems" in stderr) == (1, True)


@pytest.mark.parametrize(
    ("content", "message"),
    [("{".encode("utf-16"), "not UTF-8"), (b'{"type": }', "JSON"), (None, "No such file")],
)
def test_invalid_schema_file_prints_one_line_error(run_generate, tmp_path, content, message):
    if content:
        (tmp_path / "s.json").write_bytes(content)
    exit_status, stdout, stderr = run_generate("Hi", "--json-schema", tmp_path / "s.json")
    assert (exit_status, stdout, stderr.count("\n"), message in stderr) == (2, "", 1, True)


def test_unknown_model_prints_one_line_error(tmp_path, capsys):
    assert main(["generate", str(tmp_path / "missing"), "Hi"]) == 2
    assert capsys.readouterr().err == f"tokenglass: There is no file or directory '{tmp_path / 'missing'}'.\n"


def test_invalid_option_is_rejected_before_loading_the_model(tmp_path, capsys):
    assert main(["generate", str(tmp_path / "missing"), "Hi", "--top-p", "5"]) == 2
    assert "top_p" in capsys.readouterr().err


def test_reasoning_goes_to_stderr_and_text_to_stdout(run_generate):
    script = "<think>Let me see.</think>Yes."
    assert run_generate("Hi", "--reasoning-parser", "think", script=script) == (0, "Yes.\n", "Let me see.\n")
