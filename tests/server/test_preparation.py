"""Requests that wait for a slow grammar compilation delay no other request, and can be cancelled."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import httpx
import pytest

from tests.server.support import (
    CHAT_URL,
    HI_MESSAGES,
    read_error_message,
    send_raw_request,
    serve_engine,
    wait_until,
)
from toolkit.errors import GrammarError
from toolkit.grammar.budget import GrammarBudget
from toolkit.server import app, preparation

SLOW_SEED = 1234  # marks the requests whose compilation blocks
SLOW_BODY = {"messages": HI_MESSAGES, "seed": SLOW_SEED, "guided_json": {"type": "string"}}
SLOW_CONSTRAINTS = [
    {"guided_json": {"type": "string"}},
    {"guided_regex": "a+"},
    {"guided_grammar": 'root ::= "a"'},
    {"guided_choice": ["a"]},
    {"tools": [{"type": "function", "function": {"name": "f"}}]},
]


@pytest.fixture
def compilations(isolated_engine, monkeypatch):
    """Blocks each request with SLOW_SEED until its budget is cancelled. Records the budgets."""
    state = SimpleNamespace(started=[], cancelled=[])
    prepare_chat, teardown_event = isolated_engine.prepare_chat, threading.Event()

    def prepare_chat_or_block(messages, **options):
        if options.get("seed") != SLOW_SEED:
            return prepare_chat(messages, **options)
        (budget,) = (value for value in contextvars.copy_context().values() if type(value) is GrammarBudget)
        state.started.append(budget)
        while not budget.is_cancelled and not teardown_event.wait(0.1):
            pass
        state.cancelled.append(budget)
        raise GrammarError("The compilation was cancelled.")

    monkeypatch.setattr(isolated_engine, "prepare_chat", prepare_chat_or_block)
    yield state
    teardown_event.set()


def assert_other_requests_are_served(api, **fields):
    assert api.chat(max_tokens=1, **fields)["finish_reason"] == "length"
    assert api.chat(guided_choice=["yes"], **fields)["message"]["content"] == "yes"
    assert api.chat(guided_json={"const": 7}, **fields)["message"]["content"] == "7"
    assert api.post_ok("/tokenize", prompt="Hi", **fields)["count"] > 0
    assert api.http.get("/health").status_code == 200


@pytest.mark.parametrize("max_queue", [100, pytest.param(500, marks=pytest.mark.slow)])
def test_slow_compilations_up_to_admission_limit_block_no_request(isolated_engine, compilations, max_queue):
    with serve_engine(isolated_engine, max_queue=max_queue) as api:
        with ExitStack() as clients:
            for index in range(max_queue - 1):
                constraint = SLOW_CONSTRAINTS[index % len(SLOW_CONSTRAINTS)]
                body = {"messages": HI_MESSAGES, "seed": SLOW_SEED, **constraint}
                clients.enter_context(send_raw_request(api, body))
            wait_until(lambda: len(compilations.started) == max_queue - 1)
            assert_other_requests_are_served(api)

            clients.enter_context(send_raw_request(api, SLOW_BODY))
            wait_until(lambda: len(compilations.started) == max_queue)
            read_error_message(api.post(CHAT_URL, messages=HI_MESSAGES), 429)
            assert api.http.get("/health").status_code == 200
            assert not any(budget.is_cancelled for budget in compilations.started)

        wait_until(lambda: len(compilations.cancelled) == max_queue)
        body = {"messages": HI_MESSAGES, "max_tokens": 1, "n": 100}
        wait_until(lambda: api.post(CHAT_URL, **body).status_code == 200)


def test_slow_compilation_of_large_body_blocks_no_large_request(isolated_engine, compilations, monkeypatch):
    monkeypatch.setattr(preparation, "LARGE_BODY_BYTES", 200)
    monkeypatch.setattr(app, "MAX_INLINE_PARSE_BYTES", 200)
    padding = {"user": "a" * 300}
    with serve_engine(isolated_engine) as api, send_raw_request(api, SLOW_BODY | padding):
        wait_until(lambda: compilations.started)
        assert_other_requests_are_served(api, **padding)
        assert not compilations.cancelled


def test_plain_and_choices_chats_need_no_grammar_permit(isolated_engine, compilations, monkeypatch):
    monkeypatch.setattr(preparation, "PERMIT_COUNT", 1)
    monkeypatch.setattr(preparation, "TOKENIZATION_BASE_SECONDS", 3600)
    with serve_engine(isolated_engine, max_queue=2) as api, send_raw_request(api, SLOW_BODY):
        wait_until(lambda: compilations.started)
        assert api.chat(max_tokens=1)["finish_reason"] == "length"
        assert api.chat(guided_choice=["yes"])["message"]["content"] == "yes"

        wait_until(lambda: 'route="/v1/chat/completions",status="200"} 2' in api.http.get("/metrics").text)
        admitted_event = threading.Event()

        def classify_and_notify(request):
            admitted_event.set()
            return preparation.classify_request(request)

        monkeypatch.setattr(app, "classify_request", classify_and_notify)
        # A request that disconnects while it waits for a permit releases its slot and is never prepared.
        with send_raw_request(api, SLOW_BODY):
            wait_until(admitted_event.is_set)  # any earlier probe could take the request's slot
            read_error_message(api.post("/tokenize", prompt="Hi"), 429)
        wait_until(lambda: 'status="499"' in api.http.get("/metrics").text)
        assert api.chat(max_tokens=1)["finish_reason"] == "length"
    assert len(compilations.started) == 1


def test_disconnect_cancels_only_its_own_compilation(isolated_engine, compilations, caplog):
    with serve_engine(isolated_engine) as api, send_raw_request(api, SLOW_BODY):
        wait_until(lambda: compilations.started)
        with send_raw_request(api, SLOW_BODY):
            wait_until(lambda: len(compilations.started) == 2)
        wait_until(lambda: compilations.cancelled)
        assert [budget.is_cancelled for budget in compilations.started] == [False, True]
    assert "GrammarError" not in caplog.text


def test_shutdown_cancels_compilation(isolated_engine, compilations):
    with ThreadPoolExecutor() as pool, ExitStack() as server:
        api = server.enter_context(serve_engine(isolated_engine, drain_seconds=0.05))
        response = pool.submit(httpx.post, api.url + CHAT_URL, json=SLOW_BODY, timeout=60, trust_env=False)
        wait_until(lambda: compilations.started)
        server.close()
        assert compilations.cancelled == compilations.started
        assert "shut down" in read_error_message(response.result(), 503)


def test_disconnect_does_not_release_permit_during_tokenization(isolated_engine, monkeypatch):
    monkeypatch.setattr(preparation, "PERMIT_COUNT", 1)
    prepare_chat, resume_event, events = isolated_engine.prepare_chat, threading.Event(), []

    def prepare_chat_slowly(messages, **options):
        events.append("start")
        resume_event.wait(60)
        events.append("end")
        return prepare_chat(messages, **options)

    body = {"messages": HI_MESSAGES, "max_tokens": 1}
    with serve_engine(isolated_engine) as api, ThreadPoolExecutor() as pool:
        monkeypatch.setattr(isolated_engine, "prepare_chat", prepare_chat_slowly)
        with send_raw_request(api, body):
            wait_until(lambda: events)
        wait_until(lambda: 'status="499"' in api.http.get("/metrics").text)
        response = pool.submit(api.chat, **body)
        assert api.http.get("/health").status_code == 200
        with pytest.raises(TimeoutError):
            response.result(0.3)
        resume_event.set()
        assert response.result()["finish_reason"] == "length"
    assert events == ["start", "end", "start", "end"]
