"""The 469 fixtures of the canitoolcall package, whole and under random chunking."""

import pytest
from canitoolcall.fixtures import load_families, load_fixtures

from tests.output.conformance import find_failures

KNOWN_FAILURES = {
    "glm/glm47-missing-last-close-arg-value": "a value may contain </tool_call>, so the call is unfinished",
    "qwen3-xml/vllm-coder-missing-close-parameter": "a value may contain a line that starts with <parameter=",
    "kimi/k3-control-marker-text-in-value": "only token ids tell the marker's text from the marker",
    "kimi/k2i-vllm-noise-between-markers": "text between two markers makes the call malformed",
    "gpt-oss/llamacpp-builtin-python-recipient": "a message to a built-in tool is kept as text, not dropped",
    "llama/l4-truncated-missing-close-bracket": "the first call of the list is complete, and is kept",
    "qwen3-hermes/vllm-invalid-json-missing-brace": 'the arguments are complete; finish_reason is "length"',
    "mistral/v13think-stop-at-open-marker": "markup that is truncated before the arguments is text",
    "qwen3-xml/q38-truncated-at-tool-call-open": "markup that is truncated before the arguments is text",
}


@pytest.mark.parametrize("num_chunkings", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_only_the_known_fixtures_fail(num_chunkings):
    families, fixtures = load_families(), load_fixtures()
    failures = {
        fixture.id: find_failures(fixture, families[fixture.family], num_chunkings) for fixture in fixtures
    }
    assert {name for name, details in failures.items() if details} == KNOWN_FAILURES.keys()
    assert len(fixtures) == 469 and len(KNOWN_FAILURES) <= 0.03 * len(fixtures)
    # Even those give the same result under every chunking.
    assert not any("stream_equals" in detail for details in failures.values() for detail in details)
