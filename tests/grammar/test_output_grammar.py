"""Which whole outputs a grammar with tools allows, checked with the engine's output parser."""

import json

import jsonschema
import numpy as np
import pytest

from tests.grammar.format_cases import (
    BYTES,
    NAMED,
    QWEN,
    SCHEMAS,
    SWITCH,
    TOOLS,
    compile_for_format,
    for_each_format,
    is_output_allowed,
    make_named_choice,
    make_tool,
)
from tests.grammar.matcher_helpers import accept_tokens, for_each_backend, get_allowed_ids, random_walk
from tests.support import FIELD_CASES
from toolkit.output.logprobs import describe_token
from toolkit.output.stream import ReplyStream
from toolkit.tokens.formats.catalog import HERMES, MISTRAL_LIST, MISTRAL_NAMED_WITH_ID
from toolkit.tokens.layout import Layout


def parse_tokens(format_case, layout, tokens, constrained):
    table = format_case.tokenizer.table
    stream = ReplyStream(table, layout, constrained=constrained)
    for token in tokens:
        stream.push(describe_token(table, token, 0.0, ()))
    return stream.finish()


@for_each_backend
@for_each_format
@pytest.mark.parametrize(
    "options",
    [
        {"tool_choice": "required"},
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"tool_choice": make_named_choice("set")},
        {"tool_choice": "auto", "choices": [" yes", "<no>"]},
        {"tool_choice": "auto"},
    ],
    ids=["required", "single", "named", "format", "auto"],
)
def test_output_allowed_by_the_grammar_parses_as_valid(format_case, backend, options):
    tokenizer, rng, layout = format_case.tokenizer, np.random.default_rng(1), format_case.build_layout()
    output_grammar = compile_for_format(
        format_case, tools=TOOLS, backend=backend, thinking_budget=6, **options
    )
    preferred_ids, num_finished = format_case.encode(*format_case.marker_texts, '"', "\n", "]"), 0
    for _ in range(8):
        tokens, ended = random_walk(
            output_grammar.matcher(), tokenizer.table, tokenizer.eos_ids, rng, preferred_ids
        )
        if not ended:
            continue
        num_finished += 1
        reply = parse_tokens(format_case, layout, tokens, output_grammar.answer is not None)
        calls = [(call.name, call.arguments) for call in reply.tool_calls]
        for name, arguments in calls:
            jsonschema.validate(json.loads(arguments), SCHEMAS[name] or {"const": {}})
        if options["tool_choice"] != "auto":
            assert calls and reply.text == ""
        if "choices" in options:
            assert reply.text in ([""] if calls else options["choices"])
        if "parallel_tool_calls" in options or options["tool_choice"] == make_named_choice("set"):
            assert len(calls) == 1
        assert output_grammar.parse(reply.text, calls) == (
            reply.text if output_grammar.answer and not calls else None
        )
    assert num_finished >= 4


ON, PING = '{"name": "set", "arguments": {"to": "on"}}', '{"name": "ping", "arguments": {}}'
TWO_CALLS = {
    HERMES: [
        "<tool_call>",
        f"\n{ON}\n",
        "</tool_call>",
        "\n",
        "<tool_call>",
        PING,
        "</tool_call>",
    ],
    MISTRAL_LIST: ["[TOOL_CALLS]", f' [{ON}, {PING[:-1]}, "id": "abcDEF123"}}]'],
    MISTRAL_NAMED_WITH_ID: [
        "[TOOL_CALLS]",
        "set",
        "[ARGS]",
        '{"to": "on"}',
        "[TOOL_CALLS]",
        "ping",
        "[CALL_ID]",
        "a1",
        "[ARGS]",
        "{}",
    ],
}


@for_each_backend
@for_each_format
def test_tool_choice_determines_the_allowed_outputs(format_case, backend):
    def is_allowed(*pieces, **options):
        return is_output_allowed(
            compile_for_format(format_case, tools=TOOLS, backend=backend, **options), format_case, *pieces
        )

    calls, reasoning = (
        TWO_CALLS[format_case.call_format],
        [format_case.marker_texts[0], "hm", format_case.marker_texts[1], "\n\n"],
    )
    assert is_allowed("Hello") and is_allowed("Let me see. ", *calls) and is_allowed(*reasoning, *calls)
    assert is_allowed(*calls, tool_choice="required") and is_allowed(
        *reasoning, *calls, tool_choice="required"
    )
    assert not is_allowed("Hello", tool_choice="required") and not is_allowed(
        *reasoning, tool_choice="required"
    )
    assert not is_allowed(*calls, parallel_tool_calls=False)
    assert not is_allowed(*(piece.replace('"on"', '"up"') for piece in calls))
    assert not is_allowed(*(piece.replace("ping", "pong") for piece in calls))
    assert not is_allowed(*calls[:-1])


@for_each_backend
@pytest.mark.parametrize("format_case", [BYTES, QWEN], ids=lambda d: d.name)
def test_marker_inside_a_json_string_is_text(format_case, backend):
    output_grammar = compile_for_format(format_case, tools=TOOLS, backend=backend)
    opening = ["<tool_call>", '{"name": "set_note", "arguments": {"text": "', "</tool_call>"]
    assert not is_output_allowed(output_grammar, format_case, *opening)
    assert is_output_allowed(
        output_grammar, format_case, *opening, "<tool_call>", "</think>", '"}}', "</tool_call>"
    )


@for_each_backend
def test_response_format_still_allows_tool_calls(backend):
    case = FIELD_CASES["format-blocks-tools"]["input"]
    schema = case["response_format"]["json_schema"]["schema"]
    output_grammar = compile_for_format(
        BYTES,
        BYTES.build_layout(has_reasoning=False),
        tools=case["tools"],
        json_schema=schema,
        backend=backend,
    )
    first = get_allowed_ids(output_grammar.matcher(), len(BYTES.tokenizer))
    assert BYTES.encode("<tool_call>")[0] in first and BYTES.encode('{"a"')[0] in first
    assert is_output_allowed(output_grammar, BYTES, case["scripted_output"]) and is_output_allowed(
        output_grammar, BYTES, '{"a": true}'
    )
    assert not is_output_allowed(output_grammar, BYTES, '{"a": true}', case["scripted_output"])


@for_each_backend
@for_each_format
def test_named_call_is_forced_up_to_its_first_branch(format_case, backend):
    output_grammar = compile_for_format(
        format_case,
        format_case.build_layout(has_reasoning=False),
        tools=TOOLS,
        tool_choice=make_named_choice("set"),
        backend=backend,
    )
    matcher, forced = output_grammar.matcher(), []
    for _ in range(80):
        if matcher.is_finished():
            break
        forced_tokens = matcher.forced_tokens()
        forced += forced_tokens
        accept_tokens(
            matcher, forced_tokens or [int(get_allowed_ids(matcher, len(format_case.tokenizer))[-1])]
        )
    assert matcher.is_finished() and b"to" in b"".join(map(format_case.tokenizer.token_bytes, forced))
    assert output_grammar.matcher().forced_tokens()[0] == format_case.encode(format_case.marker_texts[2])[0]


@for_each_backend
def test_control_markers_are_allowed_only_in_their_states(backend):
    output_grammar = compile_for_format(NAMED, tools=TOOLS, backend=backend)

    def get_control_ids_after(*pieces):
        ids = get_allowed_ids(
            accept_tokens(output_grammar.matcher(), NAMED.encode(*pieces)), len(NAMED.tokenizer)
        )
        return {token for token in ids.tolist() if not NAMED.tokenizer.token_bytes(token)}

    think, end, calls, arguments, call_id = NAMED.encode(*NAMED.marker_texts)
    (eos,) = NAMED.tokenizer.eos_ids
    assert get_control_ids_after() == {think, calls, eos}
    assert get_control_ids_after("[THINK]", "hm") == {end, eos, calls, arguments, call_id}
    assert get_control_ids_after("Hello") == {calls, eos}
    assert get_control_ids_after("[TOOL_CALLS]", "set") == {arguments, call_id}
    assert get_control_ids_after("[TOOL_CALLS]", "set_note", "[ARGS]", '{"text": "a') == set()


@for_each_backend
def test_answer_may_share_a_prefix_with_a_marker(backend):
    output_grammar = compile_for_format(BYTES, tools=TOOLS, choices=["<thing>", "<tool>"], backend=backend)
    assert is_output_allowed(output_grammar, BYTES, "<thing>") and is_output_allowed(
        output_grammar, BYTES, "<think></think>", "<tool>"
    )
    assert not is_output_allowed(output_grammar, BYTES, "<thin") and not is_output_allowed(
        output_grammar, BYTES, "<tool_call>"
    )


def test_unconstrained_request_has_no_output_grammar():
    assert compile_for_format(BYTES) is None and compile_for_format(BYTES, tools=[]) is None
    assert compile_for_format(BYTES, Layout(), thinking_budget=5, tools=TOOLS, tool_choice="none") is None
    assert compile_for_format(BYTES, tools=TOOLS) is compile_for_format(BYTES, tools=TOOLS)


def test_maximum_number_of_tools_compiles():
    output_grammar = compile_for_format(
        BYTES, tools=[make_tool(f"f{i}", SWITCH) for i in range(512)], tool_choice="required"
    )
    assert is_output_allowed(output_grammar, BYTES, "<tool_call>", ON.replace("set", "f511"), "</tool_call>")
