"""Outputs are built from known fields and tokenized at random; parsing must recover those fields."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.output.support import create_table, get_reply_fields, read_reply, split_bytes, stream_tokens
from tests.tokens.real import LOSSLESS_TOKENIZERS, load_real_tokenizer
from toolkit.output.records import join_chunks
from toolkit.tokens.formats.catalog import HERMES, MISTRAL_LIST, MISTRAL_NAMED_WITH_ID
from toolkit.tokens.layout import Layout, Marker, ReasoningFormat

property_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)

THINK = ReasoningFormat(Marker("<think>"), Marker("</think>"))
TAGGED, LIST, NAMED = HERMES, MISTRAL_LIST, MISTRAL_NAMED_WITH_ID
REASONING_AND_TOOLS = Layout(THINK, TAGGED)
CALL = '<tool_call>\n{"name": "f", "arguments": {"p": {"n": 3}}}\n</tool_call>'


def create_text_strategy(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=6).map("".join)


prose = create_text_strategy("a", " ", "\n", "<", "</thi", "<tool_", "[TOOL", "🦊", "é", '"', "{", "<think>x")
strings = create_text_strategy(
    "</tool_call>", "<tool_call>", "</think>", "[TOOL_CALLS]", "[ARGS]", '"', "\\", "}", "]", "🦊"
)
values = st.recursive(
    strings | st.integers(),
    lambda v: st.lists(v, max_size=2) | st.dictionaries(strings, v, max_size=2),
    max_leaves=4,
)
arguments = st.dictionaries(strings, values, max_size=2).map(
    lambda value: json.dumps(value, ensure_ascii=False)
)
calls = st.lists(st.tuples(st.sampled_from(["f", "get-weather_2", "météo"]), arguments), max_size=3)


def render_calls(calling, calls, space):
    """Markers, and the text between them."""
    objects = [f'{{"name":{space}{json.dumps(name)}, "arguments": {args}' for name, args in calls]
    opening, *others = calling.markers
    if calling.form == TAGGED.form:
        return [item for call in objects for item in (space, opening, f"{space}{call}}}{space}", others[0])]
    if calling.form == LIST.form:
        return [space, opening, space + "[" + ', "id": "abcDEF123"}, '.join(objects) + "}]"] * bool(calls)
    id_items = [others[1], "a1"] if space else []
    return [item for name, args in calls for item in (opening, name, *id_items, others[0], args)]


@st.composite
def draw_output(draw, layout):
    """The markers and text of a reply, and the reasoning, answer and calls that it contains."""
    reasoning, tool_calls, space = (
        draw(st.none() | prose),
        draw(calls),
        draw(st.sampled_from(["", "\n", " \n\n"])),
    )
    answer = draw(st.just("") | prose.map("A{}.".format))
    items = [answer, *render_calls(layout.calling, tool_calls, space)]
    if reasoning is not None:
        items = [space, layout.thinking.open, reasoning, layout.thinking.close, space, *items]
    return items, (reasoning or "", answer, tool_calls)


def join_items(items):
    return "".join(item.text if isinstance(item, Marker) else item for item in items)


@pytest.mark.parametrize("calling", [TAGGED, LIST, NAMED], ids=lambda calling: calling.form)
@property_settings
@given(
    data=st.data(), offsets=st.sets(st.integers(1, 200), max_size=60), step_sizes=st.lists(st.integers(1, 3))
)
def test_markers_may_start_and_end_inside_tokens(calling, data, offsets, step_sizes):
    layout = Layout(THINK, calling)
    items, expected = data.draw(draw_output(layout))
    table, ids = create_table(*split_bytes(join_items(items), offsets))
    reply = join_chunks(stream_tokens(table, ids, layout, step_sizes))
    assert (get_reply_fields(reply), reply.token_ids) == (expected, ids)


def create_layout(name):
    """A tokenizer's markers, as single tokens where it has them."""

    def create_marker(text):
        return Marker(text, load_real_tokenizer(name).marker_id(text))

    thinking = ReasoningFormat(create_marker("<think>"), create_marker("</think>"))
    if name == "tekken":  # it predates [ARGS] and [CALL_ID], so unused control ids substitute for them
        return Layout(thinking, NAMED.bind_tokens({"[TOOL_CALLS]": 9, "[ARGS]": 32, "[CALL_ID]": 33}.get))
    calling = LIST if name == "sentencepiece" else TAGGED
    return Layout(thinking, calling.bind_tokens(load_real_tokenizer(name).marker_id))


@pytest.mark.parametrize("name", LOSSLESS_TOKENIZERS)
@property_settings
@given(data=st.data(), step_sizes=st.lists(st.integers(1, 3)), stop=st.sampled_from(["@@", "a ", "🦊", "<t"]))
def test_real_tokens_round_trip_and_stop_strings_truncate_only_the_answer(name, data, step_sizes, stop):
    tokenizer, layout = load_real_tokenizer(name), create_layout(name)
    items, (reasoning, answer, tool_calls) = data.draw(draw_output(layout))
    ids = []
    for item in items:
        is_token = isinstance(item, Marker) and item.id is not None
        ids += [item.id] if is_token else tokenizer.encode_continuation(join_items([item]))
    reply = join_chunks(stream_tokens(tokenizer.table, ids, layout, step_sizes, stop=[stop]))
    assert get_reply_fields(reply) == (
        reasoning,
        answer.partition(stop)[0],
        [] if stop in answer else tool_calls,
    )
    assert reply.token_ids == (ids[: len(reply.tokens)] if stop in answer else ids)


@pytest.mark.parametrize("calling", [TAGGED, LIST, NAMED], ids=lambda calling: calling.form)
@settings(property_settings, max_examples=150)
@given(
    text=st.lists(
        st.sampled_from(
            [
                *'{}[]",\\ \n#',
                "<think>",
                "</think>",
                "<tool_call>",
                "</tool_call>",
                "[TOOL_CALLS]",
                "[ARGS]",
                '{"name": "#", "arguments": ',
            ]
        ),
        max_size=12,
    ).map("".join),
    offsets=st.sets(st.integers(1, 80)),
)
def test_malformed_markup_is_independent_of_tokenization_and_loses_no_text(calling, text, offsets):
    layout = Layout(THINK, calling)
    unsplit = get_reply_fields(read_reply(*create_table(text), layout))
    assert get_reply_fields(read_reply(*create_table(*split_bytes(text, offsets)), layout)) == unsplit
    assert repr(unsplit).count("#") == text.count("#")


def test_every_two_way_split_of_a_call_keeps_its_last_brace():
    for offset in range(len(CALL)):
        assert get_reply_fields(
            read_reply(*create_table(*split_bytes(CALL, [offset])), REASONING_AND_TOOLS)
        ) == ("", "", [("f", '{"p": {"n": 3}}')])


def test_arguments_are_streamed_and_the_id_and_name_come_once():
    table, ids = create_table(
        "<tool_call>", '{"name": "f', '", "arguments": {"', "a", '": 1}}', "</tool_call>", CALL
    )
    first, *rest, second = [
        call for chunk in stream_tokens(table, ids, REASONING_AND_TOOLS) for call in chunk.tool_calls
    ]
    assert (first.index, first.name, first.arguments) == (0, "f", '{"')
    assert [(c.index, c.id, c.name, c.arguments) for c in rest] == [(0, "", "", "a"), (0, "", "", '": 1}')]
    assert second.index == 1 and first.id != second.id
    assert re.fullmatch("[a-zA-Z0-9]{9}", first.id)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (" <thi", ("", " <thi", [])),
        ("<think>hm</thi", ("hm</thi", "", [])),
        ("Sure. \n", ("", "Sure. \n", [])),
        ("Sure.\n<tool_c", ("", "Sure.\n<tool_c", [])),
        ('<tool_call>{"name": "f", "argu', ("", '<tool_call>{"name": "f", "argu', [])),
        ('<tool_call>{"name": "f", "arguments": {"a": "x\\', ("", "", [("f", '{"a": "x\\')])),
        ('<tool_call>{"name": "f", "arguments": {}}</tool_', ("", "</tool_", [("f", "{}")])),
        ("Write <tool_call> to call.", ("", "Write <tool_call> to call.", [])),
        ("Yes <think>no</think>", ("", "Yes <think>no</think>", [])),
        (f"<think>{CALL}</think>", (CALL, "", [])),
    ],
)
def test_truncated_or_misplaced_markup_is_text(text, expected):
    assert get_reply_fields(read_reply(*create_table(*text), REASONING_AND_TOOLS)) == expected


def test_prompt_can_open_reasoning():
    layout = Layout(ReasoningFormat(THINK.open, THINK.close, opened=True))
    assert get_reply_fields(read_reply(*create_table("hm", ".</", "think>\n\nYes"), layout)) == (
        "hm.",
        "Yes",
        [],
    )


@pytest.mark.parametrize(("constrained", "text"), [(False, "yes"), (True, " yes")])
def test_constrained_answer_keeps_leading_space(constrained, text):
    assert (
        read_reply(
            *create_table("<think></think>\n", "\n yes"), REASONING_AND_TOOLS, constrained=constrained
        ).text
        == text
    )


def test_single_token_marker_does_not_match_its_literal_text():
    table, _ = create_table("<think>", "</think>", "</", "think>", "!")
    layout = Layout(ReasoningFormat(Marker("<think>", 0), Marker("</think>", 1)))
    assert get_reply_fields(read_reply(table, [0, 2, 3, 1, 4, 1], layout)) == ("</think>", "!</think>", [])


@pytest.mark.parametrize("by_id", [False, True])
def test_marker_inside_json_string_is_text(by_id):
    table, _ = create_table(
        "<tool_call>", "</tool_call>", '{"name": "f", "arguments": ', '{"a": "', '"}', "}"
    )
    layout = Layout(calling=TAGGED.bind_tokens(({"<tool_call>": 0, "</tool_call>": 1} if by_id else {}).get))
    call = read_reply(table, [0, 2, 3, 1, 0, 4, 5, 1], layout, constrained=True)
    assert get_reply_fields(call) == ("", "", [("f", '{"a": "</tool_call><tool_call>"}')])
    answer = read_reply(table, [3, 0, 2, 3, 4], layout, constrained=True)
    assert get_reply_fields(answer) == ("", '{"a": "<tool_call>{"name": "f", "arguments": {"a": ""}', [])


def test_whitespace_stop_string_matches_at_end_but_not_before_call():
    assert get_reply_fields(read_reply(*create_table("A", "\n", CALL), REASONING_AND_TOOLS, stop=["\n"]))[
        1:
    ] == ("A", [("f", '{"p": {"n": 3}}')])
    reply = read_reply(*create_table("A", "\n"), REASONING_AND_TOOLS, stop=["\n"])
    assert (reply.text, reply.stop_reason) == ("A", "\n")


def test_call_flushes_partial_stop_string():
    chunk, *_ = stream_tokens(*create_table("A", CALL, "B"), REASONING_AND_TOOLS, stop=["AB"])
    assert (chunk.text, len(chunk.tool_calls)) == ("A", 1)


def test_qwen_tags_are_not_split_without_reasoning_parser():
    tokenizer = load_real_tokenizer("qwen3")
    ids = tokenizer.encode_prompt("<think>\nOkay.\n</think>\n\nHello!")
    chunks = stream_tokens(tokenizer.table, ids, stop=["<|im_end|>", "User:"])
    assert [chunk.text for chunk in chunks] == [
        "<think>",
        "\n",
        "Okay",
        ".\n",
        "</think>",
        "\n\n",
        "Hello",
        "!",
        "",
    ]
