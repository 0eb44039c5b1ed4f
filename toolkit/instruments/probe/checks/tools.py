"""The tool call parser drops neither arguments nor logprobs."""

from typing import Any

from toolkit.client.request_fields import build_object_schema, build_response_format
from toolkit.client.responses import parse_json
from toolkit.instruments.probe.check import check
from toolkit.instruments.probe.errors import Inconclusive, Unsupported
from toolkit.instruments.probe.response import ProbeResponse
from toolkit.instruments.probe.session import Session


def build_tool(parameters: dict[str, Any], *, strict: bool = True) -> dict[str, Any]:
    return {"type": "function", "function": {"name": "set", "strict": strict, "parameters": parameters}}


TOOL = build_tool(build_object_schema(p=build_object_schema(n={"enum": [3]})))
EXPECTED_ARGUMENTS = {"p": {"n": 3}}


def find_forcing_tool_choice(session: Session) -> Any:
    """A named `tool_choice` if the server supports it, and otherwise "required"."""
    for tool_choice in ({"type": "function", "function": {"name": "set"}}, "required"):
        baseline = session.chat(tools=[TOOL], tool_choice=tool_choice)
        if not baseline.is_rejected and baseline.served().has_tool_call:
            return tool_choice
    baseline.served()
    raise Unsupported("the server returns no tool call, although tool_choice requires one")


def force_tool_call(session: Session, tool: dict[str, Any] = TOOL, **fields: Any) -> ProbeResponse:
    return session.chat(tools=[tool], tool_choice=find_forcing_tool_choice(session), **fields).finished()


@check(
    name="tool-stream",
    cause="The streaming parser drops argument text that arrives in the same delta as the end of the call.",
    workaround="Do not stream tool calls.",
)
def check_tool_stream(session: Session) -> str:
    """Streamed arguments concatenate to the same JSON as unstreamed ones."""
    if parse_json(force_tool_call(session).tool_arguments) != EXPECTED_ARGUMENTS:
        raise Inconclusive("the unstreamed arguments violate their schema, so there is no reference")
    streamed = force_tool_call(session, stream=True)
    if parse_json(streamed.tool_arguments) != EXPECTED_ARGUMENTS:
        raise streamed.failure('{"p": {"n": 3}}', repr(streamed.tool_arguments))
    return "the streamed arguments are complete"


@check(
    name="tool-logprobs",
    cause="Chunks that the tool call parser holds back are later sent without their logprobs.",
    workaround="Do not stream when you need the logprobs of a tool call.",
)
def check_tool_logprobs(session: Session) -> str:
    """A streamed tool call has the same logprob entries as an unstreamed one."""
    unstreamed = force_tool_call(session, logprobs=True)
    expected = [entry.token for entry in unstreamed.require_logprobs()]
    streamed = force_tool_call(session, logprobs=True, stream=True)
    if parse_json(streamed.tool_arguments) != parse_json(unstreamed.tool_arguments):
        raise Inconclusive("the same request produced two different tool calls")
    tokens = [entry.token for entry in streamed.logprob_entries]
    # EOS is optional, and two runs may differ in whitespace or tokenization.
    if "".join("".join(expected[:-1]).split()) not in "".join("".join(tokens).split()):
        raise streamed.failure(f"the tokens {expected}", f"the tokens {tokens}")
    return "no logprob entry is dropped"


@check(
    name="tools-with-format",
    cause="The response format's grammar has no branch for a tool call, so its opening marker is masked.",
    workaround="Send response_format only in the turn after the tool results.",
)
def check_tools_with_format(session: Session) -> str:
    """A response format does not prevent a tool call."""
    message = "Call the tool named set, with n equal to 3."
    baseline = session.chat(message, tools=[TOOL]).served()
    if not baseline.has_tool_call:
        raise Inconclusive("the model calls no tool unless tool_choice requires it")
    response = session.chat(
        message, tools=[TOOL], **build_response_format(build_object_schema(a={"type": "boolean"}))
    ).finished()
    if response.has_tool_call:
        return "the tool is still called"
    if not (
        baseline.usage and response.usage and baseline.usage.prompt_tokens == response.usage.prompt_tokens
    ):
        raise Inconclusive("response_format changes the prompt, which may change the model's output")
    raise response.failure("the same tool call as without response_format", repr(response.text))
