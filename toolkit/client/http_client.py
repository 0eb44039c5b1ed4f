"""Sends JSON requests to one server, and keeps the API key out of error messages."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Self

import httpx

from toolkit.client.endpoint import Endpoint
from toolkit.client.errors import (
    BrokenConnectionError,
    RequestTimeoutError,
    ResponseTooLargeError,
    TransportError,
)
from toolkit.client.request_fields import RequestFields
from toolkit.errors import RequestError

RequestBody = RequestFields | bytes | None  # None sends a GET; bytes are sent unchanged

HEADERS = {
    "content-type": "application/json",
    "accept": "*/*",
    "accept-encoding": "identity",
    # No keep-alive: an idle connection that the server closes would be reported as a server failure.
    "connection": "close",
    "user-agent": "tokenglass",
}


class HttpClient:
    """A thread-safe client that follows no redirect and retries nothing. `timeout` is in seconds.

    Without a `transport`, it uses the environment's proxy for any server that is not on this host.

        endpoint = Endpoint("http://localhost:8000")
        with HttpClient(endpoint, timeout=60) as client:
            status, body = client.fetch_body(f"{endpoint.api_url}/models", max_bytes=2**20)
    """

    def __init__(
        self, endpoint: Endpoint, timeout: float, transport: httpx.BaseTransport | None = None
    ) -> None:
        self.endpoint, self._timeout = endpoint, timeout
        self._headers = httpx.Headers(HEADERS)
        if endpoint.api_key:
            self._headers["authorization"] = f"Bearer {endpoint.api_key}"
        self._parse_url = cache(httpx.URL)
        if transport is None:
            client = _create_httpx_client(endpoint)
            self._send, self._close = partial(client.send, stream=True), client.close
        else:  # `httpx.Client` would add only cookie, redirect and proxy handling, at a cost per request
            self._send, self._close = partial(transport.handle_request), transport.close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._close()

    @contextmanager
    def open_stream(
        self, url: str, body: RequestBody = None, *, read_timeout: float | None = None
    ) -> Iterator[httpx.Response]:
        """Yield the response once its headers arrive, and close the connection on exit.

        The timeout applies to each socket operation. A failure raises `TransportError`, also while the
        caller reads the body.
        """
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        timeout = self._timeout
        timeouts = {"connect": timeout, "write": timeout, "pool": timeout, "read": read_timeout or timeout}
        request = httpx.Request(
            "GET" if content is None else "POST",
            self._parse_url(url),
            content=content,
            headers=self._headers,
            extensions={"timeout": timeouts},
        )
        try:
            response = self._send(request)
            try:
                yield response
            finally:
                response.close()
        except httpx.HTTPError as error:
            raise self._convert_error(error) from None

    def fetch_body(self, url: str, body: RequestBody = None, *, max_bytes: int) -> tuple[int, bytes]:
        """Return the status and the whole response body. The timeout also bounds the whole request."""
        deadline, data = time.monotonic() + self._timeout, bytearray()
        with self.open_stream(url, body) as response:
            for chunk in response.iter_bytes():
                data += chunk
                if len(data) > max_bytes:
                    raise ResponseTooLargeError(f"the response body exceeds {max_bytes:,} bytes")
                if time.monotonic() > deadline:
                    raise RequestTimeoutError(f"the response did not end within {self._timeout:g} s")
        return response.status_code, bytes(data)

    def _convert_error(self, error: httpx.HTTPError) -> TransportError:
        message = self.endpoint.redact_key(str(error) or type(error).__name__)
        if isinstance(error, httpx.RemoteProtocolError | httpx.ReadError):
            return BrokenConnectionError(message)
        if isinstance(error, httpx.TimeoutException):
            return RequestTimeoutError(message)
        return TransportError(message)


def _create_httpx_client(endpoint: Endpoint) -> httpx.Client:
    try:  # The default limit of 100 connections would silently cap a benchmark's concurrency.
        return httpx.Client(trust_env=not endpoint.is_local, limits=httpx.Limits(max_connections=None))
    except (ImportError, ValueError):  # their messages may contain the proxy's password
        raise RequestError("The proxy set in the environment is invalid or unsupported; unset it.") from None
