"""The history of each API gives the same prompt, whatever the chat template."""

import pytest

from tests.tokens.marker_vocabulary import create_template_tokenizer
from toolkit.protocol.endpoints import MESSAGES_URL, RESPONSES_URL, parse_request

QUESTION = {"role": "user", "content": "Hi"}


def encode_prompt(template, url, **fields):
    request = parse_request(url, fields)
    return create_template_tokenizer(template).encode_chat(request.messages, request.options["tools"])


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("gemma4", "<|channel>thought\nLiteral<channel|>42"),
        ("gptoss", "<|channel|>analysis<|message|>Literal<|end|><|start|>assistant42"),
    ],
    ids=["gemma4", "gptoss"],
)
def test_channel_block_in_a_text_item_stays_text(template, text):
    history = [QUESTION, {"role": "assistant", "content": text}, QUESTION]
    ids = encode_prompt(template, RESPONSES_URL, input=history)
    assert ids == encode_prompt(template, MESSAGES_URL, messages=history)
    assert text in create_template_tokenizer(template).decode(ids)
