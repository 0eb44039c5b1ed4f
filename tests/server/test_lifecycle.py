"""Authentication, admission control, disconnects, engine crashes and shutdown."""

import asyncio
import logging
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import httpx
import pytest

import toolkit as tk
from tests.engine.conftest import wait_until_idle
from tests.server.support import (
    CHAT_URL,
    COMPLETIONS_URL,
    HI_MESSAGES,
    read_error_message,
    read_events,
    scripted,
    send_raw_request,
    serve_engine,
    wait_until,
)
from toolkit.errors import RequestError
from toolkit.grammar import llguidance_backend
from toolkit.protocol import tokenization
from toolkit.server import connection, launcher, preparation

SECRET = "a-private-prompt"
UNBOUNDED_BODY = {"messages": HI_MESSAGES, "ignore_eos": True}


@contextmanager
def pause_engine(engine):
    """Blocks the engine at the start of its next step."""
    resume_event = threading.Event()
    engine.core.on_phase = lambda phase: resume_event.wait()
    try:
        yield
    finally:
        resume_event.set()


def count_live_requests(engine):
    return len(engine._thread.active_requests)


def test_api_key_is_required_except_for_health():
    with serve_engine(scripted("one two three"), api_key="clé") as api:
        assert api.http.get("/health").status_code == 200
        for path in (
            "/v1/models",
            "/metrics",
            "/openapi.json",
            "/tokenize",
            "/detokenize",
            CHAT_URL,
            COMPLETIONS_URL,
            "/health/",
        ):
            for header in (b"", b"Bearer", b"Bearer cl", b"Basic cl\xc3\xa9", b"Bearer \xff"):
                read_error_message(api.http.post(path, headers={b"authorization": header}), 401)
        assert (
            api.http.get("/v1/models", headers={b"authorization": "bearer clé".encode()}).status_code == 200
        )


def test_default_server_binds_loopback_and_rejects_web_pages():
    with serve_engine(scripted("one two three")) as api:
        assert api.url.startswith("http://127.0.0.1:")
        for method in ("POST", "OPTIONS"):
            response = api.http.request(
                method, CHAT_URL, json={"messages": HI_MESSAGES}, headers={"origin": "http://localhost:1"}
            )
            assert "web pages" in read_error_message(response, 403)
            assert not any(name.startswith("access-control") for name in response.headers)


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"api_key": ""}, "key is empty"),
        ({"api_key": "key\r"}, "whitespace"),
        ({"host": ""}, "host is empty"),
        ({"port": 70000}, "Cannot listen"),
        ({"max_queue": 0}, "max_queue must be at least 1"),
        ({"drain_seconds": -1}, "negative"),
        ({"reasoning_parser": "other"}, "reasoning_parser"),
        ({"max_model_len": 64}, "this engine is loaded"),
    ],
)
def test_invalid_settings_are_rejected(settings, expected_message):
    with pytest.raises(RequestError, match=expected_message), tk.serve(scripted("one two three"), **settings):
        pass


def test_port_in_use_is_reported_before_model_loads(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(RequestError, match=f"port {port}"), tk.serve(tmp_path / "missing", port=port):
            pass


def test_serve_runs_inside_event_loop_and_leaves_engine_open(isolated_engine):
    async def run_notebook_cell():
        with serve_engine(isolated_engine) as api:
            return api.chat(guided_choice=["yes"])["message"]["content"]

    assert asyncio.run(run_notebook_cell()) == isolated_engine.chat("Hi", choices=["yes"]).text == "yes"
    assert not [thread for thread in threading.enumerate() if thread.name == "tokenglass-server"]


def test_first_constrained_request_builds_no_vocabulary(isolated_engine, monkeypatch):
    build_calls, tokenizer_class = [], llguidance_backend.LLTokenizer
    monkeypatch.setattr(
        llguidance_backend, "LLTokenizer", lambda *a, **k: build_calls.append(a) or tokenizer_class(*a, **k)
    )
    with serve_engine(isolated_engine.with_seams(tk.Seams(grammar_table=lambda t: replace(t.table)))) as api:
        assert len(build_calls) == 1
        assert api.chat(guided_json={"const": "new"})["message"]["content"] == '"new"'
        assert len(build_calls) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_disconnect_cancels_request_and_releases_slots(isolated_engine, stream):
    with serve_engine(isolated_engine, max_queue=2) as api:
        with send_raw_request(api, UNBOUNDED_BODY | {"stream": stream, "n": 2}):
            wait_until(lambda: isolated_engine.stats().running == 2)
        assert wait_until_idle(isolated_engine).generated_tokens < isolated_engine.max_model_len
        wait_until(lambda: api.post(CHAT_URL, messages=HI_MESSAGES, max_tokens=1, n=2).status_code == 200)


def test_full_queue_returns_429_until_requests_finish(isolated_engine):
    with serve_engine(isolated_engine, max_queue=3) as api, ThreadPoolExecutor() as pool:
        assert "max_queue is 3" in read_error_message(api.post(CHAT_URL, messages=HI_MESSAGES, n=4), 400)
        with pause_engine(isolated_engine):
            admitted_response = pool.submit(api.chat, n=2, max_tokens=1)
            wait_until(lambda: count_live_requests(isolated_engine) == 1)
            rejected_response = api.post(CHAT_URL, messages=HI_MESSAGES, n=2)
            assert "full" in read_error_message(rejected_response, 429)
            assert rejected_response.headers["retry-after"] == "1"
            assert api.http.get("/health").status_code == 200
        assert (
            admitted_response.result()["finish_reason"]
            == api.chat(n=3, max_tokens=1)["finish_reason"]
            == "length"
        )


def test_large_bodies_are_serialized_without_blocking_small_ones(isolated_engine, monkeypatch):
    tokenize_calls, resume_event = [], threading.Event()
    monkeypatch.setattr(preparation, "LARGE_BODY_BYTES", 200)
    monkeypatch.setattr(
        tokenization, "tokenize", lambda *arguments: tokenize_calls.append(1) or resume_event.wait(60)
    )
    with serve_engine(isolated_engine) as api, ThreadPoolExecutor() as pool:
        large_responses = [pool.submit(api.post_ok, "/tokenize", prompt="a" * 300) for _ in range(3)]
        wait_until(lambda: tokenize_calls)
        assert api.chat(max_tokens=1)["finish_reason"] == "length"
        assert len(tokenize_calls) == 1
        resume_event.set()
        assert [future.result() for future in large_responses] == [True] * 3


def test_stalled_client_blocks_no_request_and_is_disconnected(isolated_engine, monkeypatch):
    monkeypatch.setattr(launcher, "SEND_TIMEOUT_SECONDS", 1)
    # More than the kernel's buffers hold.
    large_output_body = UNBOUNDED_BODY | {
        "stream": True,
        "max_tokens": 200,
        "n": 32,
        "logprobs": True,
        "top_logprobs": 20,
    }
    with serve_engine(isolated_engine, max_queue=33) as api, send_raw_request(api, large_output_body):
        wait_until(lambda: isolated_engine.stats().running)
        assert api.chat(guided_choice=["yes"])["message"]["content"] == "yes"
        wait_until_idle(isolated_engine)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            wait_until(lambda: api.post(CHAT_URL, messages=HI_MESSAGES, max_tokens=1, n=2).status_code == 200)


def test_upload_timeout_releases_slot(isolated_engine, monkeypatch):
    monkeypatch.setattr(connection, "UPLOAD_TIMEOUT_SECONDS", 0.05)
    with (
        serve_engine(isolated_engine, max_queue=1) as api,
        send_raw_request(api, {}, content_length=100) as client,
    ):
        assert client.recv(100).startswith(b"HTTP/1.1 408")
        monkeypatch.undo()
        assert api.chat(max_tokens=1)["finish_reason"] == "length"


def test_engine_crash_fails_health_check_and_pending_requests(isolated_engine):
    def raise_memory_error(*arguments):
        raise MemoryError

    with serve_engine(isolated_engine) as api, ThreadPoolExecutor() as pool:
        with pause_engine(isolated_engine):
            full_response, stream = (
                pool.submit(api.post, CHAT_URL, **UNBOUNDED_BODY, stream=stream) for stream in (False, True)
            )
            wait_until(lambda: count_live_requests(isolated_engine) == 2)
            isolated_engine.core.scheduler.schedule = raise_memory_error
        assert "MemoryError" in read_error_message(full_response.result(), 500)
        assert "MemoryError" in read_events(stream.result())[-1]["error"]["message"]
        assert "MemoryError" in read_error_message(api.http.get("/health"), 503)
        read_error_message(api.post(CHAT_URL, messages=HI_MESSAGES), 503)


def test_closed_engine_fails_health_check(isolated_engine):
    with serve_engine(isolated_engine) as api:
        isolated_engine.close()
        assert "closed" in read_error_message(api.http.get("/health"), 503)
        read_error_message(api.post(CHAT_URL, messages=HI_MESSAGES), 503)


def test_requests_that_exceed_drain_timeout_get_an_error(isolated_engine):
    with ThreadPoolExecutor() as pool:
        server = tk.serve(isolated_engine, drain_seconds=0.05)
        url = server.__enter__().url + CHAT_URL
        with pause_engine(isolated_engine):
            full_response, stream = (
                pool.submit(httpx.post, url, json=UNBOUNDED_BODY | {"stream": s}, timeout=60)
                for s in (False, True)
            )
            wait_until(lambda: count_live_requests(isolated_engine) == 2)
            server.__exit__(None, None, None)
        assert "shut down" in read_error_message(full_response.result(), 503)
        assert "shut down" in read_events(stream.result())[-1]["error"]["message"]
    wait_until_idle(isolated_engine)


def test_logs_contain_no_prompts(isolated_engine, caplog, monkeypatch):
    def raise_with_secret(*arguments):
        raise KeyError(SECRET)

    caplog.set_level(logging.INFO)
    caplog.set_level(logging.WARNING, "httpx")
    caplog.handler.setLevel(logging.INFO)
    messages = [{"role": "user", "content": SECRET}]
    with serve_engine(isolated_engine.with_seams(tk.Seams(describe_token=raise_with_secret))) as api:
        read_error_message(
            api.http.post(f"{CHAT_URL}?q={SECRET}", json={"messages": messages, SECRET: 1}), 400
        )
        read_error_message(api.post(CHAT_URL, messages=messages, max_tokens=1, logprobs=True), 500)
        monkeypatch.setattr(api.engine, "prepare_chat", lambda *arguments, **options: raise_with_secret())
        assert SECRET not in read_error_message(api.post(CHAT_URL, messages=messages), 500)
    assert "KeyError" in caplog.text
    assert SECRET not in caplog.text
