"""Each documented limit, against a server process with a cap on its memory and CPU time."""

import json
import threading
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

import toolkit as tk
from tests.grammar.slow_specs import EndlessSpec
from tests.server.support import (
    CHAT_URL,
    COMPLETIONS_URL,
    HI_MESSAGES,
    read_error_message,
    start_server_process,
)
from tests.support import SMOLLM2
from toolkit.engine.options import MAX_LOGPROBS, MAX_SEQUENCES_PER_REQUEST
from toolkit.grammar import limits as grammar
from toolkit.instruments.probe.forcing import build_object_schema
from toolkit.models.synthetic import write_checkpoint
from toolkit.protocol.limits import MAX_BODY_BYTES, MAX_CHOICE_COUNT


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("model"), "llama", tokenizer=False, vocab_size=49152)
    with start_server_process(model, "--tokenizer", SMOLLM2, "--port", 0, "--max-model-len", 32768) as api:
        yield api


@contextmanager
def limit_resources(api, cpu_seconds, memory_mib=400):
    """Kills the server if it uses more. Unlike wall-clock time, CPU time does not depend on the load."""
    process, done, violations = psutil.Process(api.process.pid), threading.Event(), []

    def measure_usage():
        seconds, num_bytes = sum(process.cpu_times()[:2]), process.memory_info().rss
        with suppress(psutil.Error):  # a grammar worker may exit at any moment
            for worker in (child for fork_server in process.children() for child in fork_server.children()):
                seconds += sum(worker.cpu_times()[:2])
                num_bytes += worker.memory_full_info().uss
        return seconds, num_bytes / 2**20

    def monitor_usage(initial_usage):
        while not done.wait(0.02):
            used = [
                current - initial for current, initial in zip(measure_usage(), initial_usage, strict=True)
            ]
            if used[0] > cpu_seconds or used[1] > memory_mib:
                violations.append(used)
                return process.kill()
        return None

    monitor = threading.Thread(target=monitor_usage, args=[measure_usage()])
    monitor.start()
    try:
        yield
    finally:
        done.set()
        monitor.join()
        assert not violations, "CPU seconds and MiB"
    assert api.chat(guided_choice=["well"])["message"]["content"] == "well"


def build_nested_schema(depth):
    return json.loads('{"type": "array", "items": ' * depth + "{}" + "}" * depth)


def build_wide_schema(count):
    return build_object_schema(**{f"key{number}": {"type": "boolean"} for number in range(count)})


def build_tools(count):
    return [{"type": "function", "function": {"name": f"f{number}"}} for number in range(count)]


def build_chat_body(text):
    return {"messages": [{"role": "user", "content": text}]}


OVER_LIMIT_CASES = {
    "body": (lambda: build_chat_body("a" * MAX_BODY_BYTES), 413, "8 MiB"),
    "prompt": (lambda: build_chat_body("word " * 40_000), 400, "too long"),
    "prompt that fills the body": (
        lambda: build_chat_body("a " * (MAX_BODY_BYTES // 2 - 100)),
        400,
        "too long",
    ),
    "messages": (lambda: {"messages": HI_MESSAGES * 200_000}, 400, "too long"),
    "max_tokens": (lambda: {"max_tokens": 10**30}, 400, "context"),
    "n": (lambda: {"n": MAX_SEQUENCES_PER_REQUEST + 1}, 400, str(MAX_SEQUENCES_PER_REQUEST)),
    "top_logprobs": (lambda: {"logprobs": True, "top_logprobs": MAX_LOGPROBS + 1}, 400, str(MAX_LOGPROBS)),
    "stop strings": (lambda: {"stop": ["a"] * 100_000}, 400, "64"),
    "stop length": (lambda: {"stop": "a" * 1025}, 400, "1024"),
    "invalid stop ids": (lambda: {"stop_token_ids": ["a"] * 1_500_000}, 400, "stop_token_ids"),
    "invalid biases": (lambda: {"logit_bias": dict.fromkeys(range(500_000), "a")}, 400, "logit_bias"),
    "invalid messages": (lambda: {"messages": [1] * 2_500_000}, 400, "messages"),
    "unknown fields": (lambda: {f"f{number}": 1 for number in range(500_000)}, 400, "not supported"),
    "nesting": (lambda: {"guided_json": build_nested_schema(300)}, 400, "recursion"),
    "schema depth": (
        lambda: {"guided_json": build_nested_schema(grammar.MAX_DEPTH + 1)},
        400,
        str(grammar.MAX_DEPTH),
    ),
    "schema size": (lambda: {"guided_json": {"const": "a" * grammar.MAX_CHARACTERS}}, 400, "limit"),
    "subschemas": (
        lambda: {"guided_json": build_wide_schema(grammar.MAX_SUBSCHEMAS + 1)},
        400,
        f"{grammar.MAX_SUBSCHEMAS:,}",
    ),
    "repeats": (lambda: {"guided_regex": "((a{1000}){1000}){1000}"}, 400, "repeat"),
    "regex": (lambda: {"guided_regex": "a?" * grammar.MAX_PATTERN_CHARACTERS}, 400, "limit"),
    "grammar": (
        lambda: {"guided_grammar": "start:" + ' "a"?' * grammar.MAX_GRAMMAR_CHARACTERS},
        400,
        "limit",
    ),
    "tools": (lambda: {"tools": build_tools(grammar.MAX_TOOLS + 1)}, 400, str(grammar.MAX_TOOLS)),
}
LARGE_VALID_CASES = {
    "prompt": lambda: build_chat_body("word " * 10_000),
    "messages": lambda: {"messages": HI_MESSAGES * 1000},
    "n": lambda: {"n": MAX_SEQUENCES_PER_REQUEST, "logprobs": True, "top_logprobs": MAX_LOGPROBS},
    "stop strings": lambda: {"stop": [f"{number:>1024}" for number in range(64)]},
    "logit_bias": lambda: {"logit_bias": dict.fromkeys(range(30_000), -1)},
    "schema depth": lambda: {"guided_json": build_nested_schema(50)},
    "subschemas": lambda: {"guided_json": build_wide_schema(500)},
    "choices": lambda: {"guided_choice": [f"label {number}" for number in range(5000)]},
    "tools": lambda: {"tools": build_tools(200)},
}


@pytest.mark.parametrize("limit", OVER_LIMIT_CASES)
def test_over_limit_request_is_rejected_with_bounded_resources(api, limit):
    build_fields, status, expected_message = OVER_LIMIT_CASES[limit]
    body = {"messages": HI_MESSAGES, "max_tokens": 2} | build_fields()
    with limit_resources(api, cpu_seconds=10):
        assert expected_message in read_error_message(api.post(CHAT_URL, **body), status)


@pytest.mark.parametrize("case", LARGE_VALID_CASES)
def test_request_of_ten_times_typical_size_is_served(api, case):
    body = {"max_tokens": 2} | LARGE_VALID_CASES[case]()
    with limit_resources(api, cpu_seconds=30):
        assert api.chat(**body)["finish_reason"] == "length"


def test_oversized_chunked_body_gets_413(api):
    with limit_resources(api, cpu_seconds=10, memory_mib=100):
        read_error_message(api.http.post(CHAT_URL, content=(b" " * 2**20 for _ in range(200))), 413)


def test_choice_count_limit(api):
    with limit_resources(api, cpu_seconds=30):
        assert str(MAX_CHOICE_COUNT) in read_error_message(
            api.post(COMPLETIONS_URL, prompt=["a"] * 1_000_000), 400
        )
        read_error_message(api.post(COMPLETIONS_URL, prompt=["a"] * 9, n=MAX_SEQUENCES_PER_REQUEST), 400)
        assert (
            len(api.post_ok(COMPLETIONS_URL, prompt=["a"] * MAX_CHOICE_COUNT, max_tokens=1)["choices"])
            == MAX_CHOICE_COUNT
        )


def test_long_text_round_trips_through_tokenize_and_detokenize(api):
    text = "The fox 🦊 runs. " * 50_000
    with limit_resources(api, cpu_seconds=20):
        assert (
            api.post_ok("/detokenize", tokens=api.post_ok("/tokenize", prompt=text)["tokens"])["prompt"]
            == text
        )


def test_nonterminating_validation_times_out(api):
    schema = {"const": "a" * 60 + "!", "not": {"pattern": "^(a|aa)+$"}}
    with limit_resources(api, cpu_seconds=grammar.VALIDATION_SECONDS + 10):
        assert "seconds" in read_error_message(
            api.post(CHAT_URL, messages=HI_MESSAGES, guided_json=schema), 422
        )


def test_ambiguous_grammar_times_out(api):
    ambiguous = {"guided_grammar": 'start: s\ns: s s s | s s | "a"', "min_tokens": 20_000}
    with limit_resources(api, cpu_seconds=60):
        read_error_message(api.post(CHAT_URL, messages=HI_MESSAGES, **ambiguous), 422)


def test_compilation_timeout_gets_400(engine, monkeypatch):
    with tk.serve(engine) as server, monkeypatch.context() as patch:
        patch.setattr(grammar, "COMPILE_SECONDS", 0.2)
        patch.setattr("toolkit.grammar.constraint.RegexSpec", EndlessSpec)
        response = httpx.post(
            server.url + CHAT_URL, json={"messages": HI_MESSAGES, "guided_regex": "stuck"}, timeout=60
        )
    assert "took over 0.2 seconds" in read_error_message(response, 400)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[]",
        b'{"prompt": "\xff"}',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
        b"[" * 10**6,
        b"1" * 10**6,
    ],
    ids=range(7),
)
def test_body_that_is_not_a_json_object_gets_400(api, data):
    with limit_resources(api, cpu_seconds=10):
        assert "JSON" in read_error_message(api.http.post(COMPLETIONS_URL, content=data), 400)


def test_body_with_bom_and_crlf_is_accepted(api):
    data = json.dumps({"prompt": "é", "echo": True, "max_tokens": 0}, indent=1, ensure_ascii=False).replace(
        "\n", "\r\n"
    )
    assert (
        api.http.post(COMPLETIONS_URL, content=data.encode("utf-8-sig")).json()["choices"][0]["text"] == "é"
    )
