"""The field reports that are HTTP requests, sent unmodified to the real model."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

from tests.engine.scripted import create_scripted_engine
from tests.server.support import (
    CHAT_URL,
    COMPLETIONS_URL,
    get_logprob_entries,
    join_deltas,
    join_logprob_bytes,
    read_error_message,
    serve_engine,
)
from tests.support import FIELD_CASES
from tests.tokens.real import load_real_tokenizer


def build_case_body(case, **overrides):
    """Omits `stream`, since the tests run with and without it."""
    return {
        name: value for name, value in FIELD_CASES[case]["input"]["body"].items() if name != "stream"
    } | overrides


def get_content(choice):
    return choice["message"]["content"]


def join_tool_arguments(deltas):
    return "".join(
        call["function"]["arguments"] for choice in deltas for call in choice["delta"].get("tool_calls", [])
    )


def test_every_http_case_has_a_test():
    cases = [name for name, case in FIELD_CASES.items() if "endpoint" in case["input"]]
    assert cases
    assert [name for name in cases if "test_" + name.replace("-", "_") not in globals()] == []


def test_split_utf8_stream(real_api):
    request = build_case_body("split-utf8-stream")
    assert join_deltas(real_api.stream_chat(**request)) == get_content(real_api.chat(**request)) == "a🦊b齉c"
    assert join_deltas(real_api.stream_chat(**request, fast_forward=False)) == "a🦊b齉c"


def test_stop_across_tokens(real_api):
    deltas = real_api.stream_chat(**build_case_body("stop-across-tokens"))
    assert (join_deltas(deltas), deltas[-1]["finish_reason"]) == ("one ", "stop")
    assert (
        join_deltas(real_api.stream_chat(**build_case_body("stop-across-tokens", stop=["four five"])))
        == "one two three four"
    )


def test_stop_holdback_logprobs(real_api):
    for fast_forward in (True, False):
        request = build_case_body("stop-holdback-logprobs", fast_forward=fast_forward)
        deltas = real_api.stream_chat(**request)
        assert [join_logprob_bytes([choice]) for choice in deltas] == [
            join_deltas([choice]).encode() for choice in deltas
        ]
        assert get_logprob_entries(deltas) == get_logprob_entries(
            real_api.stream_chat(**request | {"stop": None})
        )


def test_logprob_bytes_fffd(real_api):
    request = build_case_body("logprob-bytes-fffd")
    assert (
        join_logprob_bytes([real_api.chat(**request)])
        == join_logprob_bytes(real_api.stream_chat(**request))
        == bytes([240, 159, 166, 138])
    )


def test_logprob_nonfinite_json(real_api):
    for mode in ("raw", "processed"):
        entries = get_logprob_entries(
            [real_api.chat(**build_case_body("logprob-nonfinite-json", logprobs_mode=mode))]
        )
        assert [entry["token"] for entry in entries] == ["k", "<|im_end|>"]
        assert all(
            -math.inf < candidate["logprob"] <= 0
            for entry in entries
            for candidate in [entry, *entry["top_logprobs"]]
        )


def test_echo_no_prompt_logprobs(real_api):
    response = real_api.post_ok(COMPLETIONS_URL, **build_case_body("echo-no-prompt-logprobs"))
    first, *rest = response["choices"][0]["logprobs"]["token_logprobs"]
    assert (first, len(rest)) == (None, response["usage"]["prompt_tokens"])
    assert all(map(math.isfinite, rest))


def test_parser_drops_logprobs(real_api):
    request = build_case_body("parser-drops-logprobs")
    assert (
        get_logprob_entries(real_api.stream_chat(**request))
        == get_logprob_entries([real_api.chat(**request)])
        != []
    )


def test_endless_whitespace(real_api):
    (space,) = real_api.post_ok("/tokenize", prompt=" ")["tokens"]
    choice = real_api.chat(**build_case_body("endless-whitespace", logit_bias={space: 100}))
    assert choice["finish_reason"] == "stop"
    assert re.fullmatch(r'\{"ok": (true|false)\}', get_content(choice))


def test_required_undeclared(real_api):
    choice = real_api.chat(**build_case_body("required-undeclared"))
    assert choice["finish_reason"] == "length" or "k" in json.loads(get_content(choice))
    assert get_content(choice).startswith('{"k":')


def test_keyword_ignored(real_api):
    assert "uniqueItems" in read_error_message(
        real_api.post(CHAT_URL, **build_case_body("keyword-ignored")), 422
    )


def test_non_ascii_enum(real_api):
    assert json.loads(get_content(real_api.chat(**build_case_body("non-ascii-enum"))))["w"] in (
        "žluť",
        "雪",
        "🦊",
    )


def test_json_lands_in_reasoning(engine):
    request = build_case_body("json-lands-in-reasoning")
    with serve_engine(engine, reasoning_parser="think") as api:
        choice, deltas = api.chat(**request), api.stream_chat(**request)
    assert json.loads(get_content(choice)) == json.loads(join_deltas(deltas)) == {"n": 7}
    assert "reasoning" not in choice["message"]
    assert join_deltas(deltas, "reasoning") == ""


def test_bad_schema_isolated(real_api):
    valid_request = build_case_body("guided-field-ignored")
    with ThreadPoolExecutor() as pool:
        concurrent_response = pool.submit(real_api.chat, **valid_request)
        assert "strnig" in read_error_message(
            real_api.post(CHAT_URL, **build_case_body("bad-schema-isolated")), 400
        )
    assert (
        get_content(concurrent_response.result()) == get_content(real_api.chat(**valid_request)) == "qz-7-vk"
    )


def test_guided_field_ignored(real_api):
    assert get_content(real_api.chat(**build_case_body("guided-field-ignored"))) == "qz-7-vk"


def test_jump_forward_changes_answer(real_api):
    for fast_forward in (True, False):
        choice = real_api.chat(
            **build_case_body("jump-forward-changes-answer", fast_forward=fast_forward, return_token_ids=True)
        )
        assert re.fullmatch(r'\{"animal": "cat", "legs": \d\d?\}', get_content(choice))
        assert real_api.post_ok("/detokenize", tokens=choice["token_ids"])["prompt"] == get_content(choice)


def test_tool_stream_last_brace(real_api):
    assert json.loads(
        join_tool_arguments(real_api.stream_chat(**build_case_body("tool-stream-last-brace")))
    ) == {"p": {"n": 3}}


def test_batch_dependence(real_api):
    requests = [
        build_case_body("batch-dependence", return_token_ids=True, **override)
        for override in ({}, {"temperature": 0})
    ]
    other_requests = [
        build_case_body("batch-dependence", messages=[{"role": "user", "content": "Count " * n}])
        for n in range(1, 8)
    ]
    unbatched_token_ids = [real_api.chat(**request)["token_ids"] for request in requests]
    with ThreadPoolExecutor(9) as pool:
        batched_choices = list(pool.map(lambda request: real_api.chat(**request), requests + other_requests))
    assert [choice["token_ids"] for choice in batched_choices[:2]] == unbatched_token_ids


def test_literal_think_tag_at_start_of_content_is_preserved_in_history():
    tokenizer, text = load_real_tokenizer("qwen3"), "<think>X</think> is the tag"
    with create_scripted_engine(tokenizer, tokenizer.encode(text)) as engine, serve_engine(engine) as api:
        message = api.chat()["message"]
        assert (message["content"], message["reasoning_content"]) == (text, "")
        assert sum("reasoning_content" in choice["delta"] for choice in api.stream_chat()) == 1
        history = [{"role": "user", "content": "Hi"}, message, {"role": "user", "content": "Again"}]
        assert text in tokenizer.decode(api.post_ok("/tokenize", messages=history)["tokens"])
