"""Each check passes on a correct server, fails on its injected faults, and accepts valid variations."""

import os
import subprocess
from contextlib import ExitStack

import pytest

import toolkit as tk
from tests.engine.scripted import create_tiny_checkpoint
from tests.instruments.probe.injected_faults import FAULTS, VALID_VARIATIONS, ignore_unique_items
from tests.instruments.probe.proxy import proxy
from tests.server.support import scripted
from tests.tokens.real import load_real_tokenizer
from toolkit.faults.versions import GRAMMAR, LOGPROBS, STREAMING
from toolkit.instruments.probe.checks import CHECKS

REASONING_OUTPUT = "<think>Plan the reply now.\n</think>\n\nThat is all there is to say."
TOOL_CALL_OUTPUT = '<tool_call>{"name": "set", "arguments": {"p": {"n": 3}}}</tool_call>'
# The server for each check that needs specific model output; the others use random weights.
SERVER_BY_CHECK = {
    "whole-tokens": "calling",
    "chunk-logprobs": "calling",
    "think-tags": "tags",
    "stop-in-reasoning": "thinking",
    "json-after-reasoning": "thinking",
    "tools-with-format": "calling",
    "required-key": "calling",
    "bounded-string": "calling",
}


@pytest.fixture(scope="module")
def servers():
    tokenizer = load_real_tokenizer("smollm2")
    with ExitStack() as stack:
        random_engine = stack.enter_context(
            tk.Engine(create_tiny_checkpoint(len(tokenizer)), tokenizer=tokenizer, kv_cache_tokens=4096)
        )
        yield {
            "random": stack.enter_context(tk.serve(random_engine)),
            "tags": stack.enter_context(
                tk.serve(scripted(REASONING_OUTPUT, "qwen3"), reasoning_parser="none")
            ),
            "thinking": stack.enter_context(tk.serve(scripted(REASONING_OUTPUT, "qwen3"))),
            "calling": stack.enter_context(tk.serve(scripted(TOOL_CALL_OUTPUT))),
        }


def run_check(url, check):
    return tk.probe(url, checks=[check]).servers[0][check]


@pytest.mark.parametrize("check", CHECKS)
def test_check_passes_on_our_server_and_fails_on_injected_faults(servers, check):
    url = servers[SERVER_BY_CHECK.get(check, "random")].url
    baseline = run_check(url, check)
    assert baseline.verdict == "pass", baseline.detail
    assert FAULTS[check]
    for fault in FAULTS[check]:
        with proxy(url, fault) as faulty:
            result = run_check(faulty, check)
        assert result.verdict == "fail", (fault.__name__, result.detail)
        assert all([result.expected, result.received, result.cause, result.workaround])
        assert result.curl.startswith(f"curl -sSN {faulty}/v1/")


@pytest.mark.parametrize("variation", VALID_VARIATIONS, ids=lambda variation: variation.__name__)
def test_valid_variation_or_weak_model_fails_no_check(servers, variation):
    with proxy(servers["random"].url, variation) as url:
        report = tk.probe(url)
    assert report.ok, str(report)


@pytest.mark.parametrize(
    ("server", "seams", "checks"),
    [
        ("random", GRAMMAR["0.8.2"], ["forced-text"]),
        ("calling", GRAMMAR["0.8.3"], ["endless-whitespace", "control-in-string"]),
        ("calling", LOGPROBS["0.8.5"], ["control-logprobs"]),
        ("calling", LOGPROBS["0.9.0"], ["control-logprobs"]),
        ("calling", LOGPROBS["0.10.0"], ["logprob-bytes"]),
        ("thinking", STREAMING["0.8.5"], ["whole-tokens", "think-tags"]),
    ],
)
def test_reported_bugs_are_detected_when_injected_into_the_engine(servers, server, seams, checks):
    with tk.serve(servers[server].engine.with_seams(seams)) as faulty:
        report = tk.probe(faulty.url, checks=checks)
    assert report.servers[0].failures == checks, str(report)


def test_curl_command_reproduces_the_failure_without_the_api_key():
    key = "sk-'a secret'"
    with (
        tk.serve(scripted(TOOL_CALL_OUTPUT), api_key=key) as server,
        proxy(server.url, ignore_unique_items) as url,
    ):
        report = tk.probe(url, api_key=key, checks=["keyword-ignored"])
        command = report.servers[0]["keyword-ignored"].curl
        process = subprocess.run(
            command, shell=True, env=os.environ | {"API_KEY": key}, capture_output=True, text=True
        )
    assert '"content": "[1, 1]"' in process.stdout
    assert command in str(report)
    assert "secret" not in str(report) + report.to_json() + report.to_html()
