"""Clients and servers for tests. Every server listens on loopback, on an ephemeral port."""

import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache

import httpx
import openai

import toolkit as tk
from tests.engine.scripted import create_scripted_engine
from tests.tokens.real import load_real_tokenizer
from toolkit.client.request_fields import build_object_schema

CHAT_URL, COMPLETIONS_URL = "/v1/chat/completions", "/v1/completions"
HI_MESSAGES = [{"role": "user", "content": "Hi"}]
ADD_TOOL = {
    "type": "function",
    "function": {"name": "add", "parameters": build_object_schema(a={"type": "integer"})},
}


class ApiClient:
    """An httpx client and an OpenAI client for one server."""

    def __init__(self, url, engine=None):
        self.url, self.engine = url, engine
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)

    @property
    def openai(self):
        return openai.OpenAI(base_url=self.url + "/v1", api_key="-", max_retries=0, timeout=120)

    def post(self, path, **body):
        return self.http.post(path, json=body)

    def post_ok(self, path, **body):
        response = self.post(path, **body)
        assert response.status_code == 200, response.text
        return parse_strict_json(response.text)

    def chat(self, **body):
        return self.post_ok(CHAT_URL, **{"messages": HI_MESSAGES, "temperature": 0} | body)["choices"][0]

    def stream_events(self, path, **body):
        *events, last_event = read_events(self.post(path, **body | {"stream": True}))
        assert last_event == "[DONE]"
        return events

    def stream_chat(self, **body):
        events = self.stream_events(CHAT_URL, **{"messages": HI_MESSAGES, "temperature": 0} | body)
        return [choice for event in events for choice in event["choices"]]


def parse_strict_json(text):
    def reject_constant(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=reject_constant)


def read_events(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    data = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    return [line if line == "[DONE]" else parse_strict_json(line) for line in data]


def join_deltas(choices, key="content"):
    return "".join(choice["delta"].get(key, "") for choice in choices)


def get_logprob_entries(choices):
    return [entry for choice in choices for entry in choice["logprobs"]["content"]]


def join_logprob_bytes(choices):
    return bytes(byte for entry in get_logprob_entries(choices) for byte in entry["bytes"])


def read_error_message(response, status):
    """The message of an error that has this status and OpenAI's shape."""
    assert response.status_code == status, response.text
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    return response.json()["error"]["message"]


def wait_until(condition, timeout_seconds=60):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def send_raw_request(api, body, content_length=None, path=CHAT_URL):
    """Yields the socket of a client that sends a request and reads nothing."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nhost: x\r\ncontent-length: {content_length or len(data)}\r\n\r\n"
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.settimeout(60)
        client.connect(("127.0.0.1", httpx.URL(api.url).port))
        client.sendall(head.encode() + data)
        yield client


@cache
def scripted(script, tokenizer="smollm2"):
    """A shared engine, for tests that do not modify it."""
    return create_scripted_engine(load_real_tokenizer(tokenizer), script)


@contextmanager
def serve_engine(engine, **settings):
    with tk.serve(engine, **settings) as server:
        api = ApiClient(server.url, server.engine)
        with api.http:
            yield api


@contextmanager
def start_server_process(*arguments):
    """`tokenglass serve` as users run it. The client also has the `process` and its startup `output`."""
    command = [sys.executable, "-m", "toolkit", "serve", *map(str, arguments)]
    environment = {name: value for name, value in os.environ.items() if name != "TOKENGLASS_API_KEY"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, text=True, env=environment, **pipes) as process:
        try:
            output = ""
            while not (match := re.search(r"Serving .* at (http://\S+)\n", output)):
                line = process.stdout.readline()
                assert line, output
                output += line
            api = ApiClient(match[1])
            api.process, api.output = process, output
            with api.http:
                yield api
        finally:
            process.kill()
