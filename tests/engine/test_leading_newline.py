"""A constrained answer can start with a newline after reasoning, whose own separator is newlines too."""

import pytest

from tests.engine.scripted import chat_streamed_and_unstreamed, create_scripted_engine
from tests.tokens.real import load_real_tokenizer


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
@pytest.mark.parametrize(
    ("constraint", "separator", "expected"),
    [
        ({"choices": ["\nyes", "no"]}, "\n\n", "\nyes"),
        ({"choices": ["\nyes", "no"]}, "\n\n", "no"),
        ({"choices": ["\nyes", "no"]}, "", "no"),
        ({"choices": ["\nyes"]}, "\n\n", "\nyes"),
        ({"regex": "\n+yes"}, "\n\n", "\n\nyes"),
        ({"regex": "[^!]+"}, "\n\n", "yes"),
        ({"regex": "[^!]+"}, "\n", "yes"),
    ],
)
def test_answer_keeps_its_own_newlines(constraint, separator, expected, backend):
    with create_scripted_engine(
        load_real_tokenizer("qwen3"), f"<think>Hm\n</think>{separator}{expected}"
    ) as engine:
        reply, _ = chat_streamed_and_unstreamed(
            engine, "Hello", **constraint, temperature=0, max_tokens=16, grammar_backend=backend
        )
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Hm\n", expected, "stop")
