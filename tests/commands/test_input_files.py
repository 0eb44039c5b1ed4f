"""Commands read their input files exactly, within limits, and never overwrite them."""

import json
import shutil
from pathlib import Path

import pytest

import toolkit as tk
from tests.support import SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit import hub
from toolkit.commands import main
from toolkit.errors import RequestError
from toolkit.tokens import Tokenizer

TRACE_GRAMMAR_COMMAND = ["trace", "grammar", SMOLLM2]
TRACE_STREAM_COMMAND = ["trace", "stream", SMOLLM2]
DIFF_COMMAND = ["diff", SMOLLM2, SMOLLM2]


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("link", [None, "symlink_to", "hardlink_to"])
@pytest.mark.parametrize(
    "command",
    [
        *(
            [*TRACE_GRAMMAR_COMMAND, flag]
            for flag in ("--json-schema", "--grammar", "--text-file", "--table")
        ),
        *([*TRACE_STREAM_COMMAND, flag] for flag in ("--chunks", "--text-file")),
        *([*DIFF_COMMAND, flag] for flag in ("--file", "--chat", "--text=a --file")),
        ["diff", SMOLLM2],
        ["audit"],
        ["bench", "--schemas"],
    ],
    ids=lambda command: command[0] + command[-1],
)
def test_save_does_not_overwrite_an_input(command, link, capsys):
    (path := Path("input.json").absolute()).write_text("{}")
    if link:
        getattr(Path("link.json"), link)(path)
    arguments = [*command[:-1], *command[-1].split(), str(path)]
    assert main([*arguments, "--save", "link.json" if link else "input.json"]) == 2
    assert "would overwrite the input" in capsys.readouterr().err
    assert path.read_text() == "{}"


@pytest.mark.parametrize("source", ["model", "model/tokenizer.json", "owner/name"])
def test_save_does_not_overwrite_a_model_file(source, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", "cache")
    (directory := Path("cache/models--owner--name/snapshots/commit")).mkdir(parents=True)
    Path("model").symlink_to(directory)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (directory / name).write_text("{}")
    assert main(["trace", "stream", source, "--text", "a", "--save", "model/tokenizer_config.json"]) == 2
    assert "would overwrite the input" in capsys.readouterr().err
    assert (directory / "tokenizer_config.json").read_text() == "{}"


def test_save_replaces_an_earlier_report_in_the_model_directory():
    shutil.copyfile(hub.fetch(SMOLLM2, "tokenizer.json"), "tokenizer.json")
    Path("report.json").write_text("{}")
    assert main(["trace", "stream", ".", "--text", "~nobody-" + "a " * 3000, "--save", "report.json"]) == 0
    assert tk.load_report("report.json").kind == "stream-trace"


def get_traced_bytes(stdout):
    return bytes.fromhex("".join(step["bytes"] for step in json.loads(stdout)["steps"]))


@pytest.mark.parametrize(
    ("regex", "content", "expected"),
    [
        (r"a\r\nb", b"a\r\nb", b"a\r\nb"),
        (r"([a-z]\r\n)+", b"\xef\xbb\xbfa\r\nb\r\n", b"a\r\nb\r\n"),
        (r"a\rb\n\n", b"a\rb\n\n", b"a\rb\n\n"),
        (r"a\r\n", b"a\r\n\r\n", b"a\r\n"),
        ("yes|no", b"yes\r\n", b"yes"),
    ],
)
def test_text_file_keeps_its_line_endings(regex, content, expected, capsys):
    Path("text").write_bytes(content)
    assert main([*TRACE_GRAMMAR_COMMAND, "--regex", regex, "--text-file", "text", "--json"]) == 0
    stdout, stderr = capsys.readouterr()
    assert get_traced_bytes(stdout) == expected
    assert ("final line ending" in stderr) == (not content.endswith(expected))


def test_crlf_is_rejected_where_the_constraint_expects_lf(capsys):
    Path("text").write_bytes(b"a\r\nb")
    assert main([*TRACE_GRAMMAR_COMMAND, "--regex", r"a\nb", "--text-file", "text"]) == 1
    assert "rejected at byte 1" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["a\r\nb", "a\r\nb\r\n"])
def test_stream_text_file_matches_chunks_with_crlf(text, capsys):
    Path("text").write_bytes(b"a\r\nb\r\n")
    Path("chunks").write_text(json.dumps([text]))
    assert main([*TRACE_STREAM_COMMAND, "--text-file", "text", "--chunks", "chunks", "--json"]) == 0
    assert get_traced_bytes(capsys.readouterr().out) == text.encode()


def test_diff_compares_a_line_of_unicode_whitespace(capsys):
    Path("texts").write_bytes("a\n\n\xa0\n \t\n\u3000\n".encode())
    assert main([*DIFF_COMMAND, "--file", "texts", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["text"]["count"] == 3


@pytest.mark.parametrize(
    ("command", "content"),
    [
        ([*DIFF_COMMAND, "--chat"], '[{"role": "user", "content": "a", "content": "b"}]'),
        (["bench", "--schemas"], '{"schema": {"properties": {"content": {}, "content": {}}}}'),
    ],
)
def test_repeated_key_is_rejected(command, content, capsys):
    Path("input").write_text(content)
    assert main([*command, "input"]) == 2
    assert "the key 'content' is repeated" in capsys.readouterr().err


OVERSIZED_TEXT = "word " * 2**20


@pytest.fixture
def forbid_oversized_tokenization(monkeypatch):
    check_encodable = Tokenizer._check_encodable

    def check_size(tokenizer, text):
        assert len(text) < 10_000
        check_encodable(tokenizer, text)

    monkeypatch.setattr(Tokenizer, "_check_encodable", check_size)


@pytest.mark.usefixtures("forbid_oversized_tokenization")
@pytest.mark.parametrize(
    ("command", "template", "subject"),
    [
        ([*TRACE_GRAMMAR_COMMAND, "--regex", ".*", "--text-file"], "%s", "input"),
        ([*TRACE_STREAM_COMMAND, "--text-file"], "%s", "input"),
        ([*TRACE_STREAM_COMMAND, "--chunks"], '["%s"]', "The text of the chunks"),
        ([*DIFF_COMMAND, "--file"], "a\n%s", "Line 2 of input"),
        ([*DIFF_COMMAND, "--chat"], '[{"role": "user", "content": "%s"}]', "The chat"),
    ],
)
def test_oversized_file_is_rejected_before_tokenizing(command, template, subject, capsys):
    Path("input").write_text(template % OVERSIZED_TEXT)
    assert main([*command, "input"]) == 2
    assert capsys.readouterr().err == f"tokenglass: {subject} is larger than the limit of 4 MiB.\n"


@pytest.mark.usefixtures("forbid_oversized_tokenization")
@pytest.mark.parametrize(
    "call",
    [
        lambda tokenizer: tk.trace_grammar(tokenizer, regex=".*", text=OVERSIZED_TEXT),
        lambda tokenizer: tk.trace_stream(tokenizer, text="🦜" * (2**20 + 1)),
        lambda tokenizer: tk.trace_stream(tokenizer, chunks=["word " * 1024] * 1024),
        lambda tokenizer: tk.diff_tokenizers(tokenizer, tokenizer, texts=OVERSIZED_TEXT),
        lambda tokenizer: tk.diff_tokenizers(tokenizer, tokenizer, tools=[{"description": OVERSIZED_TEXT}]),
    ],
)
def test_oversized_argument_is_rejected_before_tokenizing(call):
    with pytest.raises(RequestError, match="larger than the limit of 4 MiB"):
        call(load_real_tokenizer("smollm2"))
