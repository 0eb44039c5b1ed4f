"""A conversation can continue after any response."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from toolkit.instruments.probe.check import check
from toolkit.instruments.probe.checks.tool_arguments import build_constant_tool
from toolkit.instruments.probe.checks.tools import find_forcing_tool_choice
from toolkit.instruments.probe.errors import Inconclusive, Unsupported
from toolkit.instruments.probe.response import ProbeResponse
from toolkit.instruments.probe.session import Session

# Its argument is long, so that two thirds of a call's tokens end inside it.
LONG_TOOL = build_constant_tool({"text": " ".join("abcdefghijklmnopqrstuvwxyz")})


def _generate_responses(session: Session) -> Iterator[tuple[str, ProbeResponse, dict[str, Any]]]:
    """Each kind of response that the server can be made to write, and the fields that its chat needs."""
    yield "a text", session.baseline_response, {}
    if first_character := session.baseline_response.text[:1]:
        yield "an empty text", session.chat(max_tokens=8, stop=[first_character]), {}
    with suppress(Unsupported, Inconclusive):
        tools: dict[str, Any] = {"tools": [LONG_TOOL]}
        fields: dict[str, Any] = tools | {"tool_choice": find_forcing_tool_choice(session)}
        call = session.chat(max_tokens=128, **fields)
        yield "a tool call", call, tools
        if call.usage:
            max_tokens = max(call.usage.completion_tokens * 2 // 3, 1)
            yield "a truncated tool call", session.chat(max_tokens=max_tokens, **fields), tools


def _continue_chat(session: Session, message: dict[str, Any], **fields: Any) -> ProbeResponse:
    next_messages = [
        {"role": "tool", "tool_call_id": call.get("id"), "content": "ok"}
        for call in message.get("tool_calls") or ()
    ] or [{"role": "user", "content": "Go on."}]
    if fields:  # a server may reject the default, "auto", whatever the history
        fields["tool_choice"] = find_forcing_tool_choice(session)
    messages = [{"role": "user", "content": "Reply."}, message, *next_messages]
    return session.chat(messages=messages, max_tokens=1, **fields)


@check(
    name="history",
    cause="The request validator or the chat template is stricter than the server's own output.",
    workaround="Drop empty messages and calls with invalid JSON from the history, and replace null content.",
)
def check_history(session: Session) -> str:
    """The server accepts its own messages as history, also empty ones and truncated calls."""
    accepted_kinds = []
    for kind, response, fields in _generate_responses(session):
        if response.status != 200 or not response.message:
            continue
        continuation = _continue_chat(session, response.message, **fields)
        if continuation.is_rejected:
            received = f"HTTP {continuation.status}: {continuation.error}"
            raise continuation.failure(f"HTTP 200 after {kind} that the server wrote", received)
        continuation.served()
        accepted_kinds.append(kind)
    if not accepted_kinds:
        raise Inconclusive("the server returned no message to send back")
    return f"it accepts {', '.join(accepted_kinds)}"
