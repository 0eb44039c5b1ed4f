"""The benchmark target for any OpenAI-compatible server.

The client may share CPU cores with the server, so it reads only the fields that it needs from plain dicts.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import psutil
from pydantic_core import from_json

from toolkit.bench.contenders import RequestResult, run_in_threads
from toolkit.bench.workloads import BenchmarkRequest
from toolkit.client.endpoint import Endpoint
from toolkit.client.errors import TransportError
from toolkit.client.http_client import HttpClient
from toolkit.client.request_fields import RequestFields, build_response_format
from toolkit.client.sse import DONE, parse_event_stream
from toolkit.client.stdlib_transport import StdlibTransport
from toolkit.errors import RequestError

TIMEOUT_SECONDS = 1800
MAX_ERROR_BYTES = 2**16
MALFORMED_RESPONSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError)


class HttpStatusError(Exception):
    """The server returned a status other than 2xx."""


class HttpTarget:
    def __init__(self, name: str, url: str, api_key: str | None = None) -> None:
        self.name = name
        self._endpoint = endpoint = Endpoint(url, api_key)
        transport = StdlibTransport() if endpoint.is_local and endpoint.url.scheme == "http" else None
        self._client = HttpClient(endpoint, TIMEOUT_SECONDS, transport)  # it holds no socket while idle
        try:
            (model_list,) = self._iter_documents("/models")
            self._model = model_list["data"][0]["id"]
        except (TransportError, HttpStatusError, *MALFORMED_RESPONSE_ERRORS) as error:
            cause = " ".join(endpoint.redact_key(str(error)).split())
            raise RequestError(f"{url} does not list a model at /v1/models: {cause:.200}.") from None
        self.pid = _find_server_pid(endpoint)

    def run_requests(
        self, requests: Sequence[BenchmarkRequest], concurrency: int, stream: bool
    ) -> list[RequestResult]:
        return run_in_threads(lambda request: self._run_request(request, stream), requests, concurrency)

    def _run_request(self, request: BenchmarkRequest, stream: bool) -> RequestResult:
        result = RequestResult()
        try:
            for document in self._iter_documents(
                "/chat/completions", self._build_body(request, stream), stream
            ):
                _update_result(result, document)
        except (TransportError, HttpStatusError) as error:
            result.error = str(error)
        except MALFORMED_RESPONSE_ERRORS as error:
            result.error = f"a response that is not in OpenAI's format ({type(error).__name__}: {error})"
        if result.error:
            result.error = self._endpoint.redact_key(result.error)
        elif not result.output_token_count:
            result.error = "the server reports no usage, so its tokens cannot be counted"
        return result

    def _build_body(self, request: BenchmarkRequest, stream: bool) -> RequestFields:
        body = {"model": self._model, "messages": request.messages, **request.options}
        if "logprobs" in body:
            body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
        if request.schema is not None:
            body |= build_response_format(request.schema)
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body

    def _iter_documents(
        self, path: str, body: RequestFields | None = None, stream: bool = False
    ) -> Iterator[Any]:
        """Yield the JSON of each event as it arrives, or of the whole body."""
        with self._client.open_stream(f"{self._endpoint.root_url}/v1{path}", body) as response:
            if not response.is_success:
                message = next(response.iter_raw(MAX_ERROR_BYTES), b"").decode(errors="replace")
                raise HttpStatusError(f"HTTP {response.status_code}: {message}")
            if not stream:
                yield _load_json(b"".join(response.iter_raw()))
                return
            for data in parse_event_stream(response.iter_raw()):
                if data != DONE:
                    yield _load_json(data)


def _load_json(data: str | bytes) -> Any:
    try:
        return from_json(data)
    except ValueError:  # the slower `json` also accepts escaped lone surrogates, which some servers send
        return json.loads(data)


def _update_result(result: RequestResult, document: dict[str, Any]) -> None:
    if document.get("error"):
        result.error = json.dumps(document["error"])
    if usage := document.get("usage"):
        result.prompt_token_count = int(usage["prompt_tokens"])
        result.output_token_count = int(usage["completion_tokens"])
    for choice in document.get("choices") or []:
        message = choice.get("delta") or choice.get("message") or {}
        text = message.get("content") or ""
        for call in message.get("tool_calls") or []:
            text += call["function"].get("arguments") or ""
        result.add_chunk(text, message.get("reasoning") or message.get("reasoning_content") or "")
        result.is_truncated |= choice.get("finish_reason") == "length"


def _find_server_pid(endpoint: Endpoint) -> int | None:
    """Return the id of the process that listens on a local URL's port, if the OS exposes it."""
    if endpoint.is_local:
        with suppress(psutil.AccessDenied):
            for connection in psutil.net_connections("tcp"):
                if connection.status == psutil.CONN_LISTEN and connection.laddr[1:] == (endpoint.url.port,):
                    return connection.pid
    return None
