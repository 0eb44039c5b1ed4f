"""Authentication, limits, cache scopes, disconnects and metrics on the routes of each API."""

import anthropic
import pytest
from anthropic.types import ErrorResponse

from tests.engine.conftest import wait_until_idle
from tests.engine.scripted import EXTRACT, create_scripted_engine
from tests.server.agent_support import create_anthropic_client
from tests.server.support import read_error_message, send_raw_request, serve_engine, wait_until
from tests.tokens.real import load_real_tokenizer
from toolkit.protocol.limits import MAX_BODY_BYTES

RESPONSES_URL, MESSAGES_URL, COUNT_URL = "/v1/responses", "/v1/messages", "/v1/messages/count_tokens"
GENERATION_URLS = [RESPONSES_URL, MESSAGES_URL]
SYSTEM, SECRET = (" ".join(EXTRACT["paragraphs"][i : i + 2]) for i in (0, 2))
PARAGRAPH_TOKENS = 128  # each of the two has more
MAX_MODEL_LEN = 512


@pytest.fixture(scope="module")
def api():
    with (
        create_scripted_engine(
            load_real_tokenizer("smollm2"), "Noted.", max_model_len=MAX_MODEL_LEN
        ) as engine,
        serve_engine(engine, api_key=["first", "second"], names="m") as api,
    ):
        api.http.headers["x-api-key"] = "first"
        yield api


def build_body(url, *messages, system=None, scope=None):
    messages = [{"role": "user", "content": item} if isinstance(item, str) else item for item in messages]
    if url == RESPONSES_URL:
        return {"input": messages, "instructions": system, "user": scope, "temperature": 0}
    return {"messages": messages, "system": system, "metadata": {"user_id": scope}, "temperature": 0}


def assert_error(response, url, status, anthropic_type):
    if url.startswith(MESSAGES_URL):
        assert response.status_code == status
        assert (response.json()["type"], response.json()["error"]["type"]) == ("error", anthropic_type)
    else:
        assert read_error_message(response, status)


@pytest.mark.parametrize("url", [*GENERATION_URLS, COUNT_URL])
def test_errors_have_the_shape_of_their_api_and_are_counted(api, url):
    body = build_body(url, "Hi")
    assert_error(api.http.post(url, json=body, headers={"x-api-key": "no"}), url, 401, "authentication_error")
    assert_error(api.http.post(url, content=b"{"), url, 400, "invalid_request_error")
    assert_error(api.http.post(url, content=b" " * (MAX_BODY_BYTES + 1)), url, 413, "request_too_large")
    assert_error(api.post(url, **body, model="other"), url, 404, "not_found_error")
    assert_error(api.post(f"{url}/unknown"), url, 404, "not_found_error")
    assert f'tokenglass_requests_total{{route="{url}",status="413"}} 1.0' in api.http.get("/metrics").text


def test_anthropic_client_authenticates_with_a_key_or_a_token(api):
    fields = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    for settings in ({"api_key": "second"}, {"auth_token": "second"}):
        assert create_anthropic_client(api, **settings).messages.count_tokens(**fields).input_tokens > 0
    with pytest.raises(anthropic.AuthenticationError):
        create_anthropic_client(api, api_key="third").messages.count_tokens(**fields)
    assert api.http.get("/tokenizer_info", headers={"x-api-key": "third"}).status_code == 401


@pytest.mark.parametrize("word_count", [MAX_MODEL_LEN, 100_000])
def test_context_overflow_has_the_wording_of_each_api(api, word_count):
    text = "word " * word_count
    error = api.post(RESPONSES_URL, **build_body(RESPONSES_URL, text)).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith(f"This model's maximum context length is {MAX_MODEL_LEN} tokens.")
    body = build_body(MESSAGES_URL, text)
    message = ErrorResponse.model_validate(api.post(MESSAGES_URL, **body).json()).error.message
    assert message.startswith("prompt is too long: ")
    assert message.endswith(f" tokens > {MAX_MODEL_LEN - 1} maximum")
    assert api.post_ok(COUNT_URL, **body)["input_tokens"] > word_count


def test_message_ends_at_the_context_if_max_tokens_exceeds_it(api):
    body = build_body(MESSAGES_URL, "word " * (MAX_MODEL_LEN - 40))
    message = api.post_ok(MESSAGES_URL, **body, max_tokens=32_000, ignore_eos=True)
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert sum(message["usage"].values()) == MAX_MODEL_LEN


def test_max_tokens_above_the_context_does_not_truncate_a_prompt_that_fits(api):
    body = build_body(MESSAGES_URL, "Hi")
    message = api.post_ok(MESSAGES_URL, **body, max_tokens=32_000, truncate_prompt_tokens=-1)
    assert message["usage"]["input_tokens"] == api.post_ok(COUNT_URL, **body)["input_tokens"]


@pytest.mark.parametrize("field", ["cache_salt", "prompt_cache_key", "safety_identifier", "user"])
def test_each_scope_field_names_the_same_scope_in_both_apis(api, field):
    api.post_ok(MESSAGES_URL, **build_body(MESSAGES_URL, SECRET) | {field: field})
    response = api.post_ok(RESPONSES_URL, **build_body(RESPONSES_URL, SECRET) | {field: field})
    assert response["usage"]["input_tokens_details"]["cached_tokens"] >= PARAGRAPH_TOKENS


def test_user_that_conflicts_with_user_id_is_rejected(api):
    response = api.post(MESSAGES_URL, **build_body(MESSAGES_URL, "Hi", scope="a"), user="b")
    assert_error(response, MESSAGES_URL, 400, "invalid_request_error")


@pytest.mark.parametrize("url", GENERATION_URLS)
def test_prefix_cache_is_shared_only_within_a_scope(api, url):
    def count_cached_tokens(*messages, key="first", **settings):
        before = api.engine.stats().cached_tokens
        response = api.http.post(url, json=build_body(url, *messages, **settings), headers={"x-api-key": key})
        count = api.engine.stats().cached_tokens - before
        if url == RESPONSES_URL:
            assert response.json()["usage"]["input_tokens_details"]["cached_tokens"] == count
        return count

    api.engine.core.scheduler.kv_cache_manager.reset_prefix_cache()
    assert count_cached_tokens(SECRET) == 0
    default_system_count = count_cached_tokens("Unrelated")  # the template writes a default system prompt
    assert count_cached_tokens(SECRET) == default_system_count
    assert (
        count_cached_tokens(SECRET, {"role": "assistant", "content": "Guessed."}, "More")
        == default_system_count
    )
    assert count_cached_tokens(SECRET, {"role": "assistant", "content": "Noted."}, "More") >= PARAGRAPH_TOKENS
    assert [count_cached_tokens(SECRET, scope=name) for name in "ab"] == [0, 0]
    assert count_cached_tokens(SECRET, scope="a") >= PARAGRAPH_TOKENS
    assert count_cached_tokens(SECRET, scope="a", key="second") == 0
    assert count_cached_tokens("One", system=SYSTEM) == 0
    assert count_cached_tokens("Two", system=SYSTEM) >= PARAGRAPH_TOKENS


def test_disconnect_cancels_generation_and_frees_the_queue(isolated_engine):
    with serve_engine(isolated_engine, max_queue=1) as api:
        for url, stream in ((RESPONSES_URL, True), (MESSAGES_URL, False)):
            with send_raw_request(
                api, build_body(url, "Hi") | {"ignore_eos": True, "stream": stream}, path=url
            ):
                wait_until(lambda: isolated_engine.stats().running)
                for other_url in (*GENERATION_URLS, COUNT_URL):
                    assert_error(
                        api.post(other_url, **build_body(other_url, "Hi")), other_url, 429, "rate_limit_error"
                    )
            wait_until_idle(isolated_engine)
            assert isolated_engine.stats().generated_tokens < isolated_engine.max_model_len // 2
            wait_until(lambda: api.post(COUNT_URL, **build_body(COUNT_URL, "Hi")).status_code == 200)


def test_tokenizer_info_names_the_special_tokens(api):
    info = api.http.get("/tokenizer_info").json()
    assert (info["eos_token"], info["bos_token"]) == ("<|im_end|>", "<|im_start|>")
    assert "add_generation_prompt" in info["chat_template"]
