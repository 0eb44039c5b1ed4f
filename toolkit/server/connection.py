"""Receiving from a client: the request body, and then the disconnect."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive

from toolkit.protocol.errors import ApiError
from toolkit.protocol.limits import MAX_BODY_BYTES
from toolkit.server.limits import UPLOAD_TIMEOUT_SECONDS


class ClientDisconnectedError(ApiError):
    """Only the metrics see its status, which is nginx's for this case."""

    def __init__(self) -> None:
        super().__init__(499, "The client closed the connection.")


async def receive_body(request: Request) -> bytes:
    _check_body_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
            async for data in request.stream():
                body += data
                _check_body_size(len(body))
    except TimeoutError:
        raise ApiError(408, f"The request did not arrive within {UPLOAD_TIMEOUT_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise ClientDisconnectedError from None
    return bytes(body)


def _check_body_size(byte_count: int) -> None:
    if byte_count > MAX_BODY_BYTES:
        raise ApiError(413, f"The request is larger than {MAX_BODY_BYTES // 2**20} MiB.", "request_too_large")


async def wait_for_disconnect(receive: Receive) -> None:
    """Call after `receive_body`."""
    while (await receive())["type"] != "http.disconnect":
        pass


@asynccontextmanager
async def cancel_on_disconnect(receive: Receive) -> AsyncIterator[None]:
    """If the client disconnects, cancels the enclosed block and raises ClientDisconnectedError."""

    async def expire_on_disconnect() -> None:
        await wait_for_disconnect(receive)
        timeout.reschedule(0)

    try:
        # A timeout is asyncio's cancel scope: it tells its own cancellation from that of a shutdown.
        async with asyncio.timeout(None) as timeout:
            listener = asyncio.create_task(expire_on_disconnect())
            try:
                yield
            finally:
                listener.cancel()
    except TimeoutError:
        if timeout.expired():
            raise ClientDisconnectedError from None
        raise
