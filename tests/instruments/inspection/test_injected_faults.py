"""The probe's requests go through its fault-injecting proxy, and each response is inspected by itself."""

import pytest

import toolkit as tk
from tests.instruments.probe.injected_faults import FAULTS
from tests.instruments.probe.proxy import proxy
from tests.instruments.probe.test_checks import SERVER_BY_CHECK, servers  # noqa: F401 (a fixture)

# No single response shows these.
UNOBSERVABLE_FAULTS = {
    "disconnect_on_invalid_schema": "there is no response",
    "duplicate_bos": "it modifies /tokenize",
    "share_rng_between_requests": "each response is a valid sample",
    "enforce_schema_order": "the arguments are valid in either order",
    "mask_tool_call_with_response_format": "a valid answer without a call is the model's choice",
}
DEFAULT_CHECKS = {
    "forced-text",
    "split-characters",
    "logprob-bytes",
    "tool-stream",
    "usage-counts",
    "leading-space",
}


def inspect_exchanges(server, check, handler):
    """Inspect each generation that `check` requests. Returns the requests and their reports."""
    exchanges = []

    def record_exchange(body, forward):
        is_generation = "max_tokens" in body
        body = body | {"return_token_ids": True} if is_generation else body
        response = handler(body, forward)
        if is_generation and response.status is not None:
            exchanges.append((body, f"HTTP/1.1 {response.status} \r\n\r\n{response.encode().decode()}"))
        return response

    with proxy(server.url, record_exchange) as url:
        tk.probe(url, checks=[check])
    return [(body, tk.inspect_response(text, server.engine.tokenizer, body)) for body, text in exchanges]


def list_faults(results):
    return [(fault.kind, fault.message) for _, report in results for fault in report.faults]


@pytest.mark.parametrize(
    "check",
    [pytest.param(name, marks=[] if name in DEFAULT_CHECKS else [pytest.mark.slow]) for name in FAULTS],
)
def test_injected_faults_are_found_and_correct_responses_have_none(servers, check):  # noqa: F811
    server = servers[SERVER_BY_CHECK.get(check, "random")]
    baseline = list_faults(inspect_exchanges(server, check, lambda body, forward: forward(body)))
    # Only these checks send a schema that a correct server answers with an error.
    assert {kind for kind, _ in baseline} <= (
        {"error"} if check in ("keyword-ignored", "bad-schema") else set()
    ), baseline
    for fault in FAULTS[check]:
        if fault.__name__ not in UNOBSERVABLE_FAULTS:
            assert set(list_faults(inspect_exchanges(server, check, fault))) - set(baseline), fault.__name__
