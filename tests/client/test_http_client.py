"""Both transports send the same requests, and report the same failures."""

import itertools
import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.client.support import CHUNKED_HEADERS, encode_chunk, serve_raw
from toolkit.client.endpoint import Endpoint
from toolkit.client.errors import (
    BrokenConnectionError,
    RequestTimeoutError,
    ResponseTooLargeError,
    TransportError,
)
from toolkit.client.http_client import HttpClient
from toolkit.client.sse import parse_event_stream
from toolkit.client.stdlib_transport import StdlibTransport
from toolkit.errors import RequestError

OK = b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\nok"


@pytest.fixture(params=["httpx", "stdlib"])
def create_client(request):
    def create(url, api_key=None, timeout=60):
        transport = StdlibTransport() if request.param == "stdlib" else None
        return HttpClient(Endpoint(url, api_key), timeout, transport)

    return create


def test_request_has_method_path_key_and_body(create_client):
    requests = []
    with (
        serve_raw(lambda request: requests.append(request) or [OK]) as url,
        create_client(url, "key") as client,
    ):
        for body in (None, {"text": "é\ud800"}, b"{"):
            assert client.fetch_body(f"{url}/v1/x", body, max_bytes=2) == (200, b"ok")
    assert [request.command for request in requests] == ["GET", "POST", "POST"]
    assert json.loads(requests[1].body) == {"text": "é\ud800"}
    assert requests[2].body == b"{"
    for request in requests:
        assert request.path == "/v1/x"
        assert request.headers.get_all("host") == [url.removeprefix("http://")]
        assert request.headers.get_all("authorization") == ["Bearer key"]


@pytest.mark.parametrize(
    "response",
    [
        OK,
        b"HTTP/1.0 200 OK\r\n\r\nok",
        CHUNKED_HEADERS + encode_chunk(b"o") + encode_chunk(b"k") + encode_chunk(b""),
        b"HTTP/1.1 200 OK\r\nserver: \xe9\xff\r\n\r\nok",
    ],
)
def test_body_is_read_with_any_framing(create_client, response):
    with serve_raw(lambda _: [response]) as url, create_client(url) as client:
        assert client.fetch_body(url, max_bytes=2) == (200, b"ok")


@pytest.mark.parametrize(
    "response",
    [
        b"",
        b"not HTTP\r\n\r\n",
        OK[:-1],
        CHUNKED_HEADERS + encode_chunk(b"ok"),
        CHUNKED_HEADERS + b"5\r\nok",
        CHUNKED_HEADERS + b"zz\r\n",
    ],
)
def test_truncated_or_invalid_http_is_a_broken_connection(create_client, response):
    with (
        serve_raw(lambda _: [response]) as url,
        create_client(url) as client,
        pytest.raises(BrokenConnectionError),
    ):
        client.fetch_body(url, max_bytes=100)


def test_refused_connection_is_not_a_broken_connection(create_client):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
        with create_client(url) as client, pytest.raises(TransportError, match="refused") as raised:
            client.fetch_body(url, max_bytes=1)
    assert raised.type is TransportError


def test_error_message_is_redacted(create_client):
    with (
        serve_raw(lambda _: [b"hunter2\r\n\r\n"]) as url,
        create_client(url, "hunter2") as client,
        pytest.raises(BrokenConnectionError, match=r"\$API_KEY") as raised,
    ):
        client.fetch_body(url, max_bytes=1)
    assert "hunter2" not in str(raised.value)


def test_redirect_is_returned_and_not_followed(create_client):
    redirect = b"HTTP/1.1 307 Temporary Redirect\r\nlocation: /other\r\n\r\n"
    with (
        serve_raw(lambda request: [redirect if request.path == "/" else OK]) as url,
        create_client(url) as client,
    ):
        assert client.fetch_body(url, max_bytes=2) == (307, b"")


@pytest.mark.parametrize(
    ("timeout", "max_bytes", "expected_error"),
    [(60, 100, ResponseTooLargeError), (0.2, 2**40, RequestTimeoutError)],
)
def test_endless_body_exceeds_a_limit(create_client, timeout, max_bytes, expected_error):
    response = itertools.chain([CHUNKED_HEADERS], itertools.repeat(encode_chunk(b": ping\n\n")))
    with (
        serve_raw(lambda _: response) as url,
        create_client(url, timeout=timeout) as client,
        pytest.raises(expected_error),
    ):
        client.fetch_body(url, max_bytes=max_bytes)


def test_read_timeout_closes_the_connection_after_sending_the_request(create_client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with create_client(url) as client:
            with pytest.raises(RequestTimeoutError), client.open_stream(url, b"body", read_timeout=0.01):
                pass
            with listener.accept()[0] as connection, connection.makefile("rb") as stream:
                connection.settimeout(60)
                assert stream.read().endswith(b"\r\n\r\nbody")


@pytest.mark.parametrize("is_chunked", [True, False])
def test_event_is_yielded_before_the_next_is_sent(create_client, is_chunked):
    received = threading.Event()
    encode = encode_chunk if is_chunked else bytes

    def generate_response(_):
        yield CHUNKED_HEADERS if is_chunked else b"HTTP/1.0 200 OK\r\n\r\n"
        yield encode(b"data: first\n\n")
        yield encode(b"data: %r\n\n" % received.wait(30)) + encode(b"")

    with (
        serve_raw(generate_response) as url,
        create_client(url) as client,
        client.open_stream(url) as response,
    ):
        events = parse_event_stream(response.iter_raw())
        assert next(events) == "first"
        received.set()
        assert list(events) == ["True"]


def test_concurrency_is_not_capped_at_the_default_pool_size(create_client):
    barrier = threading.Barrier(110, timeout=60)

    def generate_response(_):
        barrier.wait()
        yield OK

    with serve_raw(generate_response) as url, create_client(url) as client, ThreadPoolExecutor(110) as pool:
        assert (
            list(pool.map(lambda _: client.fetch_body(url, max_bytes=2), range(110))) == [(200, b"ok")] * 110
        )


def test_stdlib_transport_rejects_https_instead_of_sending_plain_text():
    with serve_raw(lambda _: [OK]) as http_url:
        url = http_url.replace("http", "https")
        with pytest.raises(TransportError, match="only http"):
            HttpClient(Endpoint(url), 60, StdlibTransport()).fetch_body(url, max_bytes=2)


def test_invalid_proxy_is_reported_without_its_password(monkeypatch):
    monkeypatch.setenv("http_proxy", "unknown://me:secret@127.0.0.1")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.setattr(Endpoint, "is_local", False)
    with pytest.raises(RequestError, match="proxy") as raised:
        HttpClient(Endpoint("http://127.0.0.1"), 60)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("host", "is_local"),
    [("localhost", True), ("127.0.0.2", True), ("0.0.0.0", True), ("[::1]", True), ("example.com", False)],
)
def test_endpoint_detects_local_hosts(host, is_local):
    assert Endpoint(f"http://{host}:8000").is_local == is_local


def test_json_escaped_key_is_redacted():
    redacted = Endpoint("http://localhost", "a/<b").redact_key(r"a/<b, a\/\u003cb, a/\u003Cb")
    assert redacted == "$API_KEY, $API_KEY, $API_KEY"


def test_client_does_not_import_torch():
    code = "import sys; from toolkit.client import http_client, responses, stdlib_transport\n"
    code += "print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
