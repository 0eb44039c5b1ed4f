"""Each field of an OpenAI-style request is applied, or rejected by name."""

import json

import pytest

from tests.server.support import (
    ADD_TOOL,
    CHAT_URL,
    COMPLETIONS_URL,
    HI_MESSAGES,
    read_error_message,
    read_events,
    scripted,
    serve_engine,
)
from toolkit.instruments.probe.forcing import build_response_format

UNSATISFIABLE_SCHEMA = {
    "type": "array",
    "items": {"enum": [1]},
    "minItems": 2,
    "maxItems": 2,
    "uniqueItems": True,
}


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        (build_response_format({"const": [7]}), "[7]"),
        ({"structured_outputs": {"json": {"const": [7]}}}, "[7]"),
        ({"structured_outputs": {"choice": ["qz"]}}, "qz"),
        ({"structured_outputs": {"regex": "q{3}"}}, "qqq"),
        ({"structured_outputs": {"grammar": 'root ::= "qz"'}}, "qz"),
        ({"guided_json": '{"const": [7]}'}, "[7]"),
        ({"guided_choice": ["qz"]}, "qz"),
        ({"guided_regex": "q{3}"}, "qqq"),
        ({"guided_grammar": 'start: "qz"'}, "qz"),
        ({"guided_choice": ["qz"], "grammar_backend": "xgrammar"}, "qz"),
        ({"guided_json": {"const": 7}, **build_response_format({"const": 7})}, "7"),
    ],
)
def test_each_constraint_alias_is_applied(real_api, fields, text):
    assert real_api.chat(**fields)["message"]["content"] == text


@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}]
)
def test_json_mode_starts_an_object(real_api, fields):
    assert real_api.chat(**fields, max_tokens=2)["message"]["content"].startswith("{")


def test_vllm_stop_condition_fields():
    with serve_engine(scripted("one two three")) as api:
        two = api.engine.tokenizer.encode(" two")[0]
        stopped = api.chat(stop_token_ids=[two])
        assert (stopped["message"]["content"], stopped["stop_reason"]) == ("one", two)
        assert api.chat(stop="two", include_stop_str_in_output=True)["message"]["content"] == "one two"
        assert api.chat(ignore_eos=True, max_completion_tokens=9)["finish_reason"] == "length"
        assert len(api.chat(min_tokens=6, return_token_ids=True)["token_ids"]) > 6


def test_output_that_violates_schema_is_an_error(real_api):
    assert "uniqueItems" in read_error_message(
        real_api.post(CHAT_URL, messages=HI_MESSAGES, guided_json=UNSATISFIABLE_SCHEMA), 422
    )
    *events, last = read_events(
        real_api.post(CHAT_URL, messages=HI_MESSAGES, guided_json=UNSATISFIABLE_SCHEMA, stream=True)
    )
    assert "uniqueItems" in last["error"]["message"]
    assert not any(choice["finish_reason"] for event in events for choice in event["choices"])
    strict = {
        "type": "json_schema",
        "json_schema": {"name": "t", "schema": UNSATISFIABLE_SCHEMA, "strict": True},
    }
    assert "uniqueItems" in read_error_message(
        real_api.post(CHAT_URL, messages=HI_MESSAGES, response_format=strict), 400
    )


@pytest.mark.parametrize(
    ("path", "fields", "expected_message"),
    [
        (CHAT_URL, {"best_of": 3}, "best_of"),
        (CHAT_URL, {"reasoning_effort": "extreme"}, "reasoning_effort"),
        (CHAT_URL, {"functions": [{"name": "f"}]}, "functions"),
        (CHAT_URL, {"modalities": ["audio"]}, "modalities"),
        (CHAT_URL, {"echo": True}, "echo"),
        (CHAT_URL, {"skip_special_tokens": False, "spaces_between_special_tokens": True}, "spaces_between"),
        (CHAT_URL, {"temprature": 0}, "temprature"),
        (CHAT_URL, {"structured_outputs": {"regex": "a", "whitespace_pattern": " *"}}, "whitespace_pattern"),
        (CHAT_URL, {"guided_choice": ["a"], "guided_regex": "b"}, "guided_regex"),
        (CHAT_URL, {"response_format": {"type": "json_schema"}}, "response_format"),
        (CHAT_URL, {"response_format": {"type": "text", "json_schema": {"schema": {}}}}, "response_format"),
        (CHAT_URL, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT_URL, {"max_tokens": 2, "max_completion_tokens": 3}, "max_tokens"),
        (CHAT_URL, {"stop[]": "a"}, "'stop[]'"),
        (
            CHAT_URL,
            {"add_generation_prompt": True, "chat_template_kwargs": {"add_generation_prompt": False}},
            "conflicts",
        ),
        (CHAT_URL, {"temperature": -1}, "temperature"),
        (CHAT_URL, {"stop": 3}, "stop"),
        (CHAT_URL, {"logit_bias": {"999999": 1}}, "logit_bias"),
        (CHAT_URL, {"messages": []}, "messages"),
        (
            CHAT_URL,
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
                ]
            },
            "text",
        ),
        (COMPLETIONS_URL, {"suffix": "end"}, "suffix"),
        (COMPLETIONS_URL, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS_URL, {"prompt": []}, "empty"),
        (COMPLETIONS_URL, {"prompt": [10**9]}, "1000000000"),
        (COMPLETIONS_URL, {"tools": [ADD_TOOL]}, "tools"),
        ("/tokenize", {}, "either"),
        ("/tokenize", {"prompt": "a", "tools": [ADD_TOOL]}, "tools"),
        ("/tokenize", {"messages": HI_MESSAGES, "chat_template_kwargs": {"tools": [ADD_TOOL]}}, "tools"),
        ("/detokenize", {"tokens": [10**9]}, "1000000000"),
    ],
)
def test_unsupported_or_invalid_field_is_rejected_by_name(real_api, path, fields, expected_message):
    base_fields = {CHAT_URL: {"messages": HI_MESSAGES}, COMPLETIONS_URL: {"prompt": "Hi"}}.get(path, {})
    assert expected_message in read_error_message(real_api.post(path, **base_fields | fields), 400)


def test_no_effect_fields_are_accepted(real_api):
    no_effect_fields = {
        "user": "u",
        "metadata": {"a": "b"},
        "store": False,
        "best_of": 1,
        "echo": False,
        "stop": None,
        "audio": None,
    }
    assert real_api.chat(**no_effect_fields, max_tokens=2) == real_api.chat(max_tokens=2)
    assert (
        real_api.post_ok(COMPLETIONS_URL, prompt="Hi", max_tokens=1, logprobs=False)["choices"][0]["logprobs"]
        is None
    )


@pytest.mark.parametrize(
    "fields",
    [
        '"guided_json": SCHEMA',
        '"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}',
        '"tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}]',
        '"guided_json": SCHEMA_TEXT',
    ],
)
def test_schema_with_duplicate_key_is_rejected_by_name(real_api, fields):
    schema = '{"type": "object", "properties": {"city": {"type": "string"}, "city": {"type": "null"}}}'
    fields = fields.replace("SCHEMA_TEXT", json.dumps(schema)).replace("SCHEMA", schema)
    body = f'{{"messages": {json.dumps(HI_MESSAGES)}, "max_tokens": 1, {fields}}}'
    assert "city" in read_error_message(real_api.http.post(CHAT_URL, content=body), 400)
    assert real_api.http.post(CHAT_URL, content=body.replace("city", "town", 1)).status_code == 200
