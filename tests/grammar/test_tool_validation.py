"""Tool definitions are checked when they are compiled, and calls when the output ends."""

import pytest

from tests.grammar.format_cases import BYTES, TOOLS, compile_for_format, make_named_choice, make_tool
from toolkit.errors import GrammarError

UNIQUE = {"properties": {"a": {"uniqueItems": True}}}


@pytest.mark.parametrize(
    ("calls", "cause"),
    [
        ([("f", "{}"), ("f", '{"a": [1, 1]}')], r"The call to 'f' breaks uniqueItems at \$\.a"),
        ([("f", "{")], "not JSON"),
        ([("g", "{}")], "calls 'g'"),
        ([], "calls no tool"),
    ],
)
def test_every_call_is_validated(calls, cause):
    with pytest.raises(GrammarError, match=cause):
        compile_for_format(BYTES, tools=[make_tool("f", UNIQUE)], tool_choice="required").parse("", calls)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": [make_tool("f", UNIQUE, strict=True)]}, "Tool 'f': .* uniqueItems at #/properties/a"),
        ({"tools": [make_tool("f", UNIQUE)], "strict": True}, "uniqueItems"),
        ({"tools": [make_tool("f", {"properties": {"a": {"type": "strnig"}}})]}, "Tool 'f': .*strnig"),
        ({"tools": [make_tool("f", {"type": "string"})]}, "must be the schema of an object"),
        ({"tools": [make_tool("f"), make_tool("f")]}, "Two tools are named 'f'"),
        ({"tools": [make_tool('a "b"')]}, "tool name"),
        ({"tools": [{"type": "web_search"}]}, "Tool 0 must be"),
        ({"tools": [make_tool(f"f{i}") for i in range(513)]}, "more than 512 tools"),
        (
            {"tools": TOOLS, "tool_choice": make_named_choice("other")},
            "'other', which is not among the tools",
        ),
        ({"tools": TOOLS, "tool_choice": {"type": "function"}}, "tool_choice must be"),
        ({"tool_choice": "required"}, "there are no tools"),
    ],
)
def test_invalid_tools_raise_an_error_that_names_the_cause(options, cause):
    with pytest.raises(GrammarError, match=cause):
        compile_for_format(BYTES, **options)
