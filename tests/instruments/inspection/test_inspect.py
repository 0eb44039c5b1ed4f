"""`inspect_response` on saved captures, on pasted variations of them, and on our server's responses."""

import json
import random

import pytest

import toolkit as tk
from tests.server.support import CHAT_URL, COMPLETIONS_URL, HI_MESSAGES, scripted, serve_engine
from tests.support import ROOT, SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit.commands import main
from toolkit.errors import RequestError

CAPTURES = ROOT / "tests/data/captures"
KIND_BY_CAPTURE = {
    "bad_tool": "invalid-arguments",
    "broken_char": "broken-character",
    "dropped_token": "dropped-text",
    "error_event": "error",
    "leaked_think": "leaked-marker",
}
PEER_CAPTURES = sorted(path for path in (CAPTURES / "peers").iterdir() if ".request" not in path.name)
# Real faults. The usage says 10 for two choices of 10 entries; the chunks are "The c", "api", "tal of ".
PEER_FAULTS = {"llamacpp-chat-n2.json": ["usage"], "vllm-chat-stop-stream.sse": ["split-tokens"]}
PROGRESS = "\r100   512    0   420  100    92    415     91  0:00:01  0:00:01 --:--:--   506"
PASTES = {
    "bom-crlf": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "headers": lambda text: "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nx-id: 1\r\n\r\n" + text,
    "verbose": lambda text: (
        f"* Connected\n> POST /v1\n< HTTP/2 200\n<\n{{ [5 bytes data]\n{text}\n* Closing\n"
    ),
    "command": lambda text: "```\n$ curl -N $URL \\\n  -d '\n{\"prompt\": 1}'\n" + text + "\n```\n",
    "indented": lambda text: "".join("    " + line for line in text.splitlines(keepends=True)),
    "progress": lambda text: (
        f"  % Total    % Received % Xferd\n   Dload  Upload   Total\n{PROGRESS}{text[:9]}{PROGRESS}{text[9:]}"
    ),
}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "1"}}\n</tool_call>'


def get_kinds(*arguments, **keywords):
    return [fault.kind for fault in tk.inspect_response(*arguments, **keywords).faults]


def build_response(message, tokens=(), finish_reason="stop"):
    entries = [{"token": token, "logprob": -1, "bytes": list(token.encode())} for token in tokens]
    return {
        "choices": [{"message": message, "logprobs": {"content": entries}, "finish_reason": finish_reason}]
    }


@pytest.mark.parametrize("name", KIND_BY_CAPTURE)
def test_faulty_capture_has_one_fault_however_it_is_pasted(name, tmp_path):
    path = CAPTURES / f"{name}.sse"
    assert get_kinds(path) == get_kinds(path, load_real_tokenizer("smollm2")) == [KIND_BY_CAPTURE[name]]
    for paste_name, paste in PASTES.items():
        (tmp_path / paste_name).write_bytes(paste(path.read_text()).encode())
        assert get_kinds(tmp_path / paste_name) == [KIND_BY_CAPTURE[name]], paste_name


@pytest.mark.parametrize("path", PEER_CAPTURES, ids=lambda path: path.name)
def test_peer_capture_has_only_its_confirmed_faults(path):
    for tokenizer in (None, load_real_tokenizer("smollm2")):
        for request in (None, path.with_suffix(".request.json")):
            assert get_kinds(path, tokenizer, request) == PEER_FAULTS.get(path.name, [])
    for paste in PASTES.values():
        assert get_kinds(paste(path.read_text("utf-8"))) == PEER_FAULTS.get(path.name, [])


@pytest.mark.parametrize(
    ("script", "fields"),
    [
        (f"<think>\nPlan 🦊.\n</think>\n\nSure.\n{CALL}", {"tools": TOOLS}),
        ("<think>\nPlan.\n</think>\n\nA fox 🦊 ran far away.", {"stop": ["r aw"]}),
        ("<think>\nPlan.\n</think>\n\nYes.", {"include_reasoning": False, "n": 2}),
        (
            "<think>\nPlan.\n</think>\n\nYes.",
            {"reasoning_parser": "none", "return_tokens_as_token_ids": True},
        ),
        (" a 齉 fox", {"prompt": "One two", "echo": True, "logprobs": 1}),
    ],
)
def test_our_responses_have_no_fault_at_any_length(script, fields):
    path = COMPLETIONS_URL if "prompt" in fields else CHAT_URL
    body = ({} if "prompt" in fields else {"messages": HI_MESSAGES, "logprobs": True}) | fields
    with serve_engine(scripted(script, "qwen3")) as api:
        for max_tokens, stream in [(3, True), (4, False), (20, True), (64, False), (64, True)]:
            request = body | {
                "temperature": 0,
                "max_tokens": max_tokens,
                "stream": stream,
                "return_token_ids": True,
            }
            response = api.post(path, **request)
            for arguments in [(), (api.engine.tokenizer, request)]:
                report = tk.inspect_response(response.text, *arguments)
                assert report.ok, (request, str(report))


@pytest.mark.parametrize("seed", range(20))
def test_any_dropped_or_doubled_token_is_found(seed):
    rng = random.Random(seed)
    tokens = [" " + "".join(rng.choices("abé雪", k=rng.randint(1, 4))) for _ in range(rng.randint(2, 9))]
    index = rng.randrange(len(tokens))
    for count in (0, 1, 2):
        text = "".join(tokens[:index] + tokens[index : index + 1] * count + tokens[index + 1 :])
        assert tk.inspect_response(build_response({"content": text}, [*tokens, ""])).ok == (count == 1)


@pytest.mark.parametrize(
    ("message", "tokens", "expected"),
    [
        ({"content": "a b b c"}, ["a", " b", " c"], ["doubled-text"]),
        ({"content": "HelloĠworld"}, [], ["token-notation"]),
        ({"content": "It-tempji tal-Ġgantija, ▁▂▃ and <s>old</s>"}, [], []),
        ({"content": CALL}, [], ["unparsed-call"]),
        ({"content": CALL.replace('"1"', "'1'")}, [], ["malformed-call"]),
        ({"reasoning": CALL}, [], ["call-in-reasoning", "answer-in-reasoning"]),
        ({"content": ""}, [CALL, ""], ["lost-call"]),
        ({"reasoning": "a", "content": "c"}, ["<think>", "a", " b", "</think>", "c", ""], ["dropped-text"]),
        (
            {"tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]},
            [CALL],
            ["changed-arguments"],
        ),
    ],
)
def test_fault_kind(message, tokens, expected):
    assert get_kinds(build_response(message, tokens)) == expected


def test_capture_that_is_cut_anywhere_before_its_finish_reason_is_truncated():
    capture = (CAPTURES / "leaked_think.sse").read_text()
    for length in range(8, capture.index('"stop"'), 13):
        if not "data: ".startswith(capture[:length].rpartition("\n")[2] or "-"):
            assert get_kinds(capture[:length])[0] == "truncated"
    assert get_kinds(capture[:250] + "curl: (18) transfer closed\n") == ["truncated"]
    assert get_kinds("HTTP/1.1 502 Bad Gateway\n\n<html></html>") == ["error"]


@pytest.mark.parametrize(
    ("file", "keywords", "message"),
    [
        ("hello\n", {}, "neither"),
        ('{"choices": [', {}, "not valid JSON"),
        ('{"choices": [{"text": 1}]}', {}, "choices.0.text"),
        ('{"choices": []}\n{"choices": []}', {}, "more than one body"),
        (5, {}, "must be a path"),
        ({"choices": []}, {"request": {"choices": []}}, "`messages` or `prompt`"),
        ({"choices": []}, {"request": {"prompt": "", "stop": 1}}, "invalid stop"),
        ({"choices": [{"token_ids": [10**6]}]}, {"tokenizer": SMOLLM2}, "out of range"),
    ],
)
def test_invalid_input_raises_request_error(file, keywords, message):
    with pytest.raises(RequestError, match=message):
        tk.inspect_response(file, **keywords)


def test_response_text_is_escaped():
    report = tk.inspect_response(build_response({"content": "<script>\x1b[2J\ud800"}, ["<img src=x>y"]))
    assert "<script>" not in report.to_html() and "<img src" not in report.to_html()
    assert "\x1b" not in str(report) and str(report).encode()


def test_command_saves_a_report_that_reopens(tmp_path, capsys):
    assert main(["inspect", str(CAPTURES / "broken_char.sse"), "--save", str(tmp_path / "report.json")]) == 1
    assert capsys.readouterr().out == f"{tk.load_report(tmp_path / 'report.json')}\n"


@pytest.mark.parametrize(("name", "missing"), [("dropped_token", "not"), ("broken_char", "🦊")])
def test_trace_stream_uses_the_captured_ids(name, missing, capsys):
    assert main(["trace", "stream", SMOLLM2, "--chunks", str(CAPTURES / f"{name}.sse"), "--json"]) == 1
    trace = json.loads(capsys.readouterr().out)
    assert not trace["guessed"] and trace["mismatch"]["expected"].startswith(missing)
