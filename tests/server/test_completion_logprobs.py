"""Echo, logprobs and text offsets in `/v1/completions`."""

import pytest

from tests.engine.scripted import create_scripted_engine
from tests.server.support import (
    COMPLETIONS_URL,
    scripted,
    serve_engine,
)
from tests.tokens.real import load_real_tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "prompt", "script"),
    [
        ("smollm2", "<|im_start|>né 🦊 x", " 齉 end"),
        ("sentencepiece", "red 🦊 fox", " runs 齉 far"),
        ("sentencepiece", "<s>red</s>", " runs"),
        ("sentencepiece", [1, 3528], " fox"),
    ],
)
def test_text_offsets_locate_their_tokens(tokenizer, prompt, script):
    with serve_engine(scripted(script, tokenizer)) as api:
        request = {"prompt": prompt, "echo": True, "logprobs": 1, "temperature": 0}
        choice = api.post_ok(COMPLETIONS_URL, **request)["choices"][0]
        streamed_choices = [event["choices"][0] for event in api.stream_events(COMPLETIONS_URL, **request)]
    text, logprobs = choice["text"], choice["logprobs"]
    assert text == (prompt if isinstance(prompt, str) else "red") + script
    assert logprobs["text_offset"] == sorted(logprobs["text_offset"])
    assert logprobs["text_offset"][-1] == len(text)
    for name, data, offset in zip(
        logprobs["tokens"], logprobs["bytes"], logprobs["text_offset"], strict=True
    ):
        if data and max(data) < 128:
            assert text[offset:].lstrip().startswith(name.lstrip())
        elif data:
            assert bytes(data).strip() in text[offset : offset + len(data)].encode()
    assert "".join(streamed_choice["text"] for streamed_choice in streamed_choices) == text
    assert [
        offset
        for streamed_choice in streamed_choices
        for offset in streamed_choice["logprobs"]["text_offset"]
    ] == logprobs["text_offset"]


def test_character_split_between_prompt_and_output_is_echoed_once():
    with serve_engine(scripted((232,), "gpt2")) as api:
        request = {"prompt": [21306, 12520, 99], "logprobs": 0, "temperature": 0}
        echoed = api.post_ok(COMPLETIONS_URL, **request, echo=True)["choices"][0]
        unechoed = api.post_ok(COMPLETIONS_URL, **request)["choices"][0]
    assert (echoed["text"], echoed["logprobs"]["text_offset"]) == ("Den 🦊", [0, 3, 4, 4, 5])
    assert (unechoed["text"], unechoed["logprobs"]["text_offset"]) == ("🦊", [0, 1])


@pytest.mark.parametrize("prompt_byte_count", [0, 2, 6])
def test_text_offsets_count_invalid_utf8_bytes(prompt_byte_count):
    data = b"x\xe4ab\xed\xa0 c"
    rows = load_real_tokenizer("gpt2").table.rows
    ids = [rows.index(bytes([byte])) for byte in b">" + data]
    request = {"prompt": ids[: prompt_byte_count + 1], "echo": True, "logprobs": 0, "temperature": 0}
    with (
        create_scripted_engine(load_real_tokenizer("gpt2"), ids[prompt_byte_count + 1 :]) as engine,
        serve_engine(engine) as api,
    ):
        full_choices = api.post_ok(COMPLETIONS_URL, **request)["choices"]
        streamed_choices = [event["choices"][0] for event in api.stream_events(COMPLETIONS_URL, **request)]
    for parts in (full_choices, streamed_choices):
        assert "".join(part["text"] for part in parts) == ">" + data.decode(errors="replace")
        # Here each byte is a token and a character, and EOS follows.
        assert [offset for part in parts for offset in part["logprobs"]["text_offset"]] == list(range(10))


def test_prompt_may_end_in_id_outside_tokenizer():
    tokenizer = load_real_tokenizer("gpt2")
    with (
        create_scripted_engine(tokenizer, "a", vocab_size=len(tokenizer) + 1) as engine,
        serve_engine(engine) as api,
    ):
        choice = api.post_ok(COMPLETIONS_URL, prompt=[len(tokenizer)], logprobs=0, temperature=0)["choices"][
            0
        ]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a", [0, 1])


def test_prompt_logprobs_with_zero_max_tokens(real_api, engine):
    reply = engine.generate("Rain falls", max_tokens=0, prompt_logprobs=1)
    expected = [token.logprob for token in reply.prompt_tokens]
    echoed = real_api.post_ok(COMPLETIONS_URL, prompt="Rain falls", max_tokens=0, echo=True, logprobs=1)[
        "choices"
    ][0]
    assert (echoed["text"], echoed["logprobs"]["token_logprobs"]) == ("Rain falls", expected)
    by_id = real_api.post_ok(COMPLETIONS_URL, prompt="Rain falls", max_tokens=0, prompt_logprobs=1)[
        "choices"
    ][0]["prompt_logprobs"]
    assert [
        row and row[str(token)]["logprob"] for row, token in zip(by_id, reply.prompt_ids, strict=True)
    ] == expected


def test_top_logprobs_list_two_ids_with_the_same_name():
    byte_id, word_id = 836, 29509  # <0x41> and A
    with serve_engine(scripted("A", "sentencepiece")) as api:
        request = {
            "prompt": "x",
            "max_tokens": 1,
            "logprobs": 2,
            "temperature": 0,
            "logit_bias": {byte_id: 100},
        }
        assert (
            f"token_id:{word_id}"
            in api.post_ok(COMPLETIONS_URL, **request)["choices"][0]["logprobs"]["top_logprobs"][0]
        )
        logprobs_by_id = api.post_ok(COMPLETIONS_URL, **request, return_tokens_as_token_ids=True)["choices"][
            0
        ]["logprobs"]
    assert logprobs_by_id["tokens"] == [f"token_id:{byte_id}"]
