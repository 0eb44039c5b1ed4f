"""An httpx transport for load generators that share CPU cores with the server under test."""

from collections.abc import Iterator, Sequence
from http.client import HTTPConnection, HTTPException, HTTPResponse

import httpx

READ_BYTES = 2**16


class StdlibTransport(httpx.BaseTransport):
    """Plain HTTP/1.1 over `http.client`, with one connection for each request and no proxy.

    httpx's default transport (httpcore and h11) takes about twice the CPU time for each streamed event.
    `socket_options` are arguments for `socket.setsockopt`, as in `httpx.HTTPTransport`.
    """

    def __init__(self, socket_options: Sequence[tuple[int, int, int]] = ()) -> None:
        self._socket_options = socket_options

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        url, timeouts = request.url, request.extensions["timeout"]
        if url.scheme != "http":
            raise httpx.UnsupportedProtocol(f"StdlibTransport supports only http, not {url.scheme}")
        port = HTTPConnection.default_port if url.port is None else url.port
        connection = HTTPConnection(url.host, port, timeouts["connect"])
        try:
            connection.connect()
            for option in self._socket_options:
                connection.sock.setsockopt(*option)
            connection.request(
                request.method, url.raw_path.decode(), request.content, dict(request.headers.items())
            )
            connection.sock.settimeout(timeouts["read"])
            response = connection.getresponse()
        except BaseException as error:
            connection.close()
            if isinstance(error, OSError | HTTPException):
                raise _convert_error(error) from error
            raise
        # `http.client` decodes headers as Latin-1, and httpx would encode strings as ASCII.
        headers = [(k.encode("latin-1"), v.encode("latin-1")) for k, v in response.headers.raw_items()]
        return httpx.Response(response.status, headers=headers, stream=_BodyStream(connection, response))


class _BodyStream(httpx.SyncByteStream):
    def __init__(self, connection: HTTPConnection, response: HTTPResponse) -> None:
        self._connection, self._response = connection, response

    def __iter__(self) -> Iterator[bytes]:
        try:
            while chunk := self._response.read1(READ_BYTES):
                yield chunk
        except (OSError, HTTPException) as error:
            raise _convert_error(error) from error
        if missing_count := self._response.length:  # `read1` does not enforce Content-Length
            raise httpx.RemoteProtocolError(f"the body ended {missing_count} bytes before its Content-Length")

    def close(self) -> None:
        self._response.close()
        self._connection.close()


def _convert_error(error: OSError | HTTPException) -> httpx.TransportError:
    if isinstance(error, TimeoutError):
        return httpx.ReadTimeout(str(error))
    if isinstance(error, HTTPException | ConnectionResetError | BrokenPipeError):
        return httpx.RemoteProtocolError(str(error))
    return httpx.ConnectError(str(error))
