"""What applies to every request: authentication, admission control, error responses and metrics."""

import asyncio
import secrets
import time
from collections.abc import Mapping, Sequence

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolkit.protocol.endpoints import build_endpoint_error_body
from toolkit.protocol.errors import ApiError
from toolkit.server.metrics import Metrics
from toolkit.server.streaming import build_json_response

HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


class AdmissionLimiter:
    """Counts the sequences that were admitted and are not yet sent in full. Only the event loop uses it."""

    def __init__(self, max_queue: int) -> None:
        self._max_queue = max_queue
        self._reserved_count = 0

    def reserve_slots(self, scope: Scope, slot_count: int) -> None:
        """Set this request's reservation to `slot_count`. RequestMiddleware releases it."""
        if slot_count > self._max_queue:
            raise ApiError(400, f"The request has {slot_count} choices, but max_queue is {self._max_queue}.")
        reserved_count = self._reserved_count - scope.get("slot_count", 0) + slot_count
        if reserved_count > self._max_queue:
            message = f"The queue is full (max_queue is {self._max_queue}); retry later."
            raise ApiError(429, message, "queue_full")
        self._reserved_count, scope["slot_count"] = reserved_count, slot_count

    def release_slots(self, scope: Scope) -> None:
        self._reserved_count -= scope.pop("slot_count", 0)


class RequestMiddleware:
    """ASGI middleware. Catches every exception, since uvicorn would log messages that quote prompts."""

    def __init__(
        self, app: ASGIApp, api_keys: Sequence[str], limiter: AdmissionLimiter, metrics: Metrics
    ) -> None:
        self._app, self._api_keys, self._limiter, self._metrics = app, api_keys, limiter, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start_time, status = time.perf_counter(), 0

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if scope["path"] != "/health":
                scope["api_key_index"] = self._authenticate_client(Headers(scope=scope))
            await self._app(scope, receive, send_and_record_status)
        except (Exception, asyncio.CancelledError) as error:
            if not status:
                await build_error_response(scope["path"], error)(scope, receive, send_and_record_status)
        finally:
            self._limiter.release_slots(scope)
            # The route and not the path, so that the label's cardinality is bounded.
            route = getattr(scope.get("route"), "path", "other")
            self._metrics.record_request(route, status, time.perf_counter() - start_time)

    def _authenticate_client(self, headers: Headers) -> int | None:
        """The index of the request's key in `api_keys`, or None if the server has no key."""
        if self._api_keys:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            # Anthropic's clients send x-api-key, a bearer token, or both.
            for candidate in (token if scheme.lower() == "bearer" else None, headers.get("x-api-key")):
                if candidate is not None:
                    data = candidate.encode("latin-1")
                    matches = [secrets.compare_digest(data, key.encode()) for key in self._api_keys]
                    if any(matches):
                        return matches.index(True)
            raise ApiError(401, "The API key is missing or invalid.", "invalid_api_key")
        if "origin" in headers:
            # Any web page can post to loopback. Browsers add this header to such requests.
            raise ApiError(403, "Requests from web pages are rejected unless the server has an API key.")
        return None


def build_error_response(
    path: str, error: BaseException, headers: Mapping[str, str] | None = None
) -> Response:
    status, body = build_endpoint_error_body(path, error)
    return build_json_response(body, status, {**HEADERS_BY_STATUS.get(status, {}), **(headers or {})})
