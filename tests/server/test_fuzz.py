"""Schemathesis generates valid and invalid requests from the server's OpenAPI schema."""

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from tests.server.support import CHAT_URL, COMPLETIONS_URL, HI_MESSAGES, scripted, serve_engine

CHECKS = [not_a_server_error, content_type_conformance, response_schema_conformance]
VALID_BODIES = {
    CHAT_URL: {"messages": HI_MESSAGES},
    COMPLETIONS_URL: {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": HI_MESSAGES},
    "/tokenize": {"messages": HI_MESSAGES},
    "/detokenize": {"tokens": [1]},
}


@pytest.fixture(scope="module")
def api():
    with serve_engine(scripted("one two three")) as api:
        yield api


@pytest.mark.parametrize("example_count", [15, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("path", [*VALID_BODIES, "/v1/models/{name}"])
def test_no_request_gets_server_error_or_undocumented_response(api, path, example_count):
    operation = schemathesis.openapi.from_url(api.url + "/openapi.json")[path][
        "POST" if path in VALID_BODIES else "GET"
    ]
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode])

    def check_response(case):
        response = case.call()
        case.validate_response(response, checks=CHECKS)
        assert '"server_error"' not in response.text  # as an event of a stream

    @settings(
        max_examples=example_count,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(cases)
    def run_fuzzer(case):
        generated_body = case.body
        if not isinstance(generated_body, dict) or not path.startswith("/v1/"):
            return check_response(case)
        # Most bodies are rejected at their first invalid field, so each field is also sent in a valid body.
        for fields in [
            generated_body,
            *(VALID_BODIES[path] | {name: value} for name, value in generated_body.items()),
        ]:
            case.body = fields | {"max_output_tokens" if path == "/v1/responses" else "max_tokens": 4}
            check_response(case)
        return None

    run_fuzzer()
