"""The released output of `tokenglass generate --json`."""

from contextlib import nullcontext
from types import SimpleNamespace

from toolkit.commands import generate, main
from toolkit.output.records import Reply, Token, ToolCall


def test_generate_json_matches_release(monkeypatch, capsys):
    reply = Reply(
        text="é",
        reasoning="why",
        tool_calls=[ToolCall(1, "call_1", "lookup", "{}")],
        tokens=[Token(2, "é".encode(), "Ã©", -0.5, (Token(3, b"a", "a", -1.5),), True)],
        index=4,
        prompt_tokens=[Token(5, b"", "<s>")],
        finish_reason="stop",
        stop_reason=6,
        error="message",
        parsed={"a": [7]},
        prompt_ids=[5],
    )
    engine = SimpleNamespace(prepare=lambda *_, **__: None, run=lambda _: [reply])
    monkeypatch.setattr(generate, "create_engine", lambda _: nullcontext(engine))
    assert main(["generate", "unused-model", "Hi", "--raw", "--json"]) == 0
    assert capsys.readouterr().out == (
        '{"text": "\\u00e9", "reasoning": "why", '
        '"tool_calls": [{"index": 1, "id": "call_1", "name": "lookup", "arguments": "{}"}], '
        '"tokens": [{"id": 2, "bytes": [195, 169], "name": "\\u00c3\\u00a9", "logprob": -0.5, '
        '"top": [{"id": 3, "bytes": [97], "name": "a", "logprob": -1.5, "top": [], "forced": false}], '
        '"forced": true}], "index": 4, '
        '"prompt_tokens": [{"id": 5, "bytes": [], "name": "<s>", "logprob": null, "top": [], '
        '"forced": false}], "finish_reason": "stop", "stop_reason": 6, "error": "message", '
        '"parsed": {"a": [7]}, "prompt_ids": [5]}\n'
    )
