"""A reasoning effort becomes the controls that a chat template has."""

import pytest

from tests.tokens.real import load_with_template
from toolkit.protocol.endpoints import parse_request
from toolkit.protocol.reasoning import apply_reasoning_settings


@pytest.mark.parametrize(
    ("variable", "fields", "expected_kwargs", "expected_budget"),
    [
        (
            "reasoning_effort",
            {"reasoning_effort": "low"},
            {"enable_thinking": True, "reasoning_effort": "low"},
            None,
        ),
        ("thinking", {"reasoning_effort": "none"}, {"enable_thinking": False, "thinking": False}, 0),
        ("enable_thinking", {"reasoning_effort": "low"}, {"enable_thinking": True}, 1024),
        ("enable_thinking", {"reasoning_effort": "high"}, {"enable_thinking": True}, None),
        (
            "enable_thinking",
            {"reasoning_effort": "low", "thinking_token_budget": 5},
            {"enable_thinking": True},
            5,
        ),
        ("enable_thinking", {}, {}, None),
    ],
)
def test_effort_sets_template_variables_or_a_budget(variable, fields, expected_kwargs, expected_budget):
    tokenizer = load_with_template("smollm2", f"{{{{ {variable} }}}} {{{{ messages[0].content }}}}")
    request = parse_request(
        "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], **fields}
    )
    options = apply_reasoning_settings(request, tokenizer).options
    assert (options["chat_template_kwargs"], options.get("thinking_budget")) == (
        expected_kwargs,
        expected_budget,
    )
