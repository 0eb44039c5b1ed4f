"""Size checks before tokenizing, and the default limits from generation_config.json."""

from dataclasses import replace

import pytest

import toolkit as tk
from tests.engine.scripted import create_tiny_checkpoint
from tests.tokens.real import load_real_tokenizer
from toolkit.errors import LoadError, RequestError
from toolkit.models.generation_config import parse_sampling_defaults

CONTEXT_LIMIT_MESSAGE = "cannot fit the context of 8,192"


def build_tools(description):
    return [{"type": "function", "function": {"name": "search", "description": description}}]


def build_engine(**generation_config):
    tokenizer = load_real_tokenizer("smollm2")
    checkpoint = replace(
        create_tiny_checkpoint(len(tokenizer)), sampling_defaults=parse_sampling_defaults(generation_config)
    )
    return tk.Engine(checkpoint, tokenizer=tokenizer, backend="torch", kv_cache_tokens=64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": build_tools("word " * 1_400_000)}, "list of tools .* over the limit of 2,000,000"),
        ({"tools": build_tools("word " * 300_000), "tool_choice": "none"}, CONTEXT_LIMIT_MESSAGE),
        ({"chat_template_kwargs": {"documents": ["word " * 1_400_000]}}, CONTEXT_LIMIT_MESSAGE),
    ],
)
def test_oversized_template_input_is_rejected_before_rendering(engine, monkeypatch, options, message):
    monkeypatch.setattr(
        engine.tokenizer, "encode_chat", lambda *_, **__: pytest.fail("The chat was rendered.")
    )
    with pytest.raises(RequestError, match=message):
        engine.prepare_chat("Hello", **options)


def test_deeply_nested_template_input_is_a_request_error(engine):
    nested = []
    for _ in range(200_000):
        nested = [nested]
    with pytest.raises(RequestError, match="nested more than 200 levels"):
        engine.prepare_chat("Hello", tools=build_tools(nested))


def test_max_new_tokens_is_a_default_that_never_invalidates_a_request():
    with build_engine(max_new_tokens=8, min_new_tokens=4, max_length=20) as engine:
        reply = engine.generate("Hello", ignore_eos=True)
        assert (len(reply.token_ids), reply.finish_reason) == (8, "length")
        for prompt_length, options, expected in [
            (1, {}, (4, 8)),
            (1, {"max_tokens": 30}, (4, 30)),
            (1, {"max_tokens": 0}, (0, 0)),
            (1, {"min_tokens": 12}, (12, 12)),
            (1, {"regex": "a+"}, (0, 8)),
            (61, {}, (3, 3)),
        ]:
            request = engine.prepare([5] * prompt_length, **options)
            assert (request.options.min_tokens, request.max_tokens) == expected
        with pytest.raises(RequestError, match="prompt is too long"):
            engine.prepare([5] * 64)


def test_stop_strings_are_a_default_for_unconstrained_replies(engine, monkeypatch):
    prompt = "1, 2, 3,"
    expected = engine.generate(prompt, temperature=0, max_tokens=12).text
    defaults = parse_sampling_defaults({"stop_strings": "5", "max_new_tokens": 12, "do_sample": False})
    monkeypatch.setattr(engine._input_processor, "defaults", defaults)
    reply = engine.generate(prompt)
    assert (reply.text, reply.stop_reason) == (expected.partition("5")[0], "5")
    assert engine.generate(prompt, stop=[]).text == expected
    assert engine.generate(prompt, stop="6").text == expected.partition("6")[0]
    assert engine.generate(prompt, regex="456").text == "456"


@pytest.mark.parametrize("config", [{"max_new_tokens": -1}, {"stop_strings": [""]}, {"min_new_tokens": "x"}])
def test_invalid_generation_config_value_raises_load_error_that_names_the_key(config):
    with pytest.raises(LoadError, match=next(iter(config))):
        parse_sampling_defaults(config)
