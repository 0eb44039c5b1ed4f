"""Tool call arguments keep their types and whitespace, and the grammar does not dictate their order."""

import json
from collections.abc import Callable
from typing import Any

from toolkit.client.request_fields import build_object_schema
from toolkit.client.responses import parse_json
from toolkit.instruments.probe.check import check
from toolkit.instruments.probe.checks.tools import build_tool, force_tool_call
from toolkit.instruments.probe.errors import Inconclusive
from toolkit.instruments.probe.response import ProbeResponse
from toolkit.instruments.probe.session import Session

Arguments = dict[str, Any]

# Formats that write values without quotes leave it to the parser to tell these apart.
TYPED_ARGUMENTS: Arguments = {"zip": "10115", "word": "true", "n": 7, "ok": False}
INDENTED_ARGUMENTS: Arguments = {"code": "    if a:\n        b\n"}
SCHEMA_TYPES = {str: "string", int: "integer", bool: "boolean"}


def build_constant_tool(arguments: Arguments) -> dict[str, Any]:
    """A tool whose schema allows only `arguments`."""
    schemas = {
        name: {"type": SCHEMA_TYPES[type(value)], "enum": [value]} for name, value in arguments.items()
    }
    return build_tool(build_object_schema(**schemas))


def _read_arguments(response: ProbeResponse) -> Arguments:
    arguments = parse_json(response.tool_arguments)
    if not isinstance(arguments, dict):
        raise Inconclusive("the response does not have one call with a JSON object as its arguments")
    return arguments


def _verify_round_trip(session: Session, expected: Arguments, normalize: Callable[[Any], str]) -> None:
    """Fails only for a difference that `normalize` removes, since the model may have written any other."""
    for stream in (False, True):
        fields = {"stream": True} if stream else {}
        response = force_tool_call(session, build_constant_tool(expected), max_tokens=128, **fields)
        received = _read_arguments(response)
        if received.keys() != expected.keys() or any(
            normalize(received[name]) != normalize(value) for name, value in expected.items()
        ):
            raise Inconclusive("the server does not constrain the arguments to their schema")
        # As JSON, since False equals 0 in Python.
        if json.dumps(received, sort_keys=True) != json.dumps(expected, sort_keys=True):
            raise response.failure(json.dumps(expected), json.dumps(received))


@check(
    name="tool-types",
    cause="The parser infers an argument's type from its text, and not from the tool's schema.",
    workaround="Convert each argument to its schema's type in the client.",
)
def check_tool_types(session: Session) -> str:
    """Arguments keep the types of their schema, such as a string of digits."""
    _verify_round_trip(session, TYPED_ARGUMENTS, lambda value: str(value).lower())
    return "strings, integers and booleans keep their types"


@check(
    name="tool-whitespace",
    cause="The parser strips the whitespace around an argument, or drops deltas that are only whitespace.",
    workaround="Pass text whose whitespace matters as a list of lines.",
)
def check_tool_whitespace(session: Session) -> str:
    """A string argument keeps its indentation and its trailing newline."""
    _verify_round_trip(session, INDENTED_ARGUMENTS, lambda value: "".join(str(value).split()))
    return "the whitespace is kept"


@check(
    name="tool-order",
    cause="The grammar follows the schema's order, so it masks an optional parameter after a later one.",
    workaround="Make every parameter required, and nullable where it is optional.",
)
def check_tool_order(session: Session) -> str:
    """A tool's parameters may come in any order."""
    schema = build_constant_tool({"x": 1, "q": 2})["function"]["parameters"]
    fields = {"message": "Call set with q=2 and x=1.", **session.build_logit_bias("q")}
    response = force_tool_call(session, build_tool(schema), **fields)
    if (names := list(_read_arguments(response))) == ["q", "x"]:
        return "the second parameter can come first"
    # If "x" is optional, any grammar allows "q" first. That shows whether the model would start with it.
    optional = force_tool_call(session, build_tool(schema | {"required": ["q"]}, strict=False), **fields)
    if names != ["x", "q"] or list(_read_arguments(optional)) != ["q"]:
        raise Inconclusive("logit_bias does not select the first parameter")
    raise response.failure(
        "q before x, as logit_bias favors",
        f"{response.tool_arguments}, and {optional.tool_arguments} if x is optional",
    )
