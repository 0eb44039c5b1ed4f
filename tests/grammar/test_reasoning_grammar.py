"""The grammar of reasoning: its markers, its token budget, and where the answer's constraint starts."""

import pytest

from tests.grammar.format_cases import (
    BYTES,
    compile_for_format,
    for_each_format,
    is_output_allowed,
)
from tests.grammar.matcher_helpers import accept_tokens, for_each_backend, get_allowed_ids
from tests.support import FIELD_CASES

SEVEN = FIELD_CASES["spec-crosses-reasoning-end"]["input"]["schema"]


@for_each_backend
@for_each_format
def test_constraint_applies_only_to_the_answer(format_case, backend):
    think, end = format_case.marker_texts[:2]
    output_grammar = compile_for_format(format_case, json_schema=SEVEN, backend=backend)
    assert is_output_allowed(output_grammar, format_case, '{"n": 7}')
    assert is_output_allowed(
        output_grammar, format_case, think, 'Not {"n": 8} </thin', end, "\n\n", '{"n": 7}'
    )
    for invalid_pieces in (
        [think, '{"n": 7}'],
        [think, end],
        [think, end, "\n" * 9, '{"n": 7}'],
        ['{"n": 7}', think, end],
    ):
        assert not is_output_allowed(output_grammar, format_case, *invalid_pieces)
    opened = compile_for_format(
        format_case, format_case.build_layout(opened=True), json_schema=SEVEN, backend=backend
    )
    assert is_output_allowed(opened, format_case, "hm", end, '{"n": 7}') and not is_output_allowed(
        opened, format_case, '{"n": 7}'
    )


@for_each_backend
def test_marker_may_end_inside_a_token(backend):
    tokenizer = BYTES.tokenizer
    matcher = accept_tokens(
        compile_for_format(BYTES, choices=["=a", "b"], backend=backend).matcher(),
        BYTES.encode("<think>x</think"),
    )
    allowed_bytes = {tokenizer.token_bytes(token) for token in get_allowed_ids(matcher, len(tokenizer))}
    assert {row for row in allowed_bytes if row.startswith(b">")} == {b">", b">="}
    (boundary_token,) = BYTES.encode(">=")
    assert tokenizer.decode(accept_tokens(matcher, [boundary_token]).forced_tokens()) == "a"


@for_each_backend
def test_tokens_after_the_reasoning_reach_the_grammar(backend):
    steps = FIELD_CASES["spec-crosses-reasoning-end"]["input"]["scripted_steps"]
    matcher = accept_tokens(
        compile_for_format(BYTES, json_schema=SEVEN, backend=backend).matcher(),
        BYTES.encode(*steps[0], *steps[1]),
    )
    assert not matcher.is_token_allowed(*BYTES.encode("{"))
    assert accept_tokens(matcher, BYTES.encode(*steps[2])).is_finished()


@for_each_format
@pytest.mark.parametrize("budget", [0, 3])
def test_exhausted_thinking_budget_forces_the_closing_marker(format_case, budget):
    output_grammar = compile_for_format(
        format_case, format_case.build_layout(opened=True), thinking_budget=budget
    )
    matcher = accept_tokens(output_grammar.matcher(), format_case.encode("a") * budget)
    closing = format_case.encode(format_case.marker_texts[1])
    assert (
        matcher.forced_tokens() == closing
        and get_allowed_ids(matcher, len(format_case.tokenizer)).tolist() == closing[:1]
    )
    assert accept_tokens(matcher, [*closing, *format_case.encode("Any answer")]).is_token_allowed(
        format_case.tokenizer.eos_ids[0]
    )


def test_thinking_budget_exhausted_inside_the_marker_forces_only_its_suffix():
    prefix_ids = BYTES.encode("hm</th")
    matcher = accept_tokens(
        compile_for_format(BYTES, BYTES.build_layout(opened=True), thinking_budget=len(prefix_ids)).matcher(),
        prefix_ids,
    )
    assert BYTES.tokenizer.decode(matcher.forced_tokens()) == "ink>"
