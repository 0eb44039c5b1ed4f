"""Sends the probe's requests within its limits, and redacts the API key from every response."""

import json
import shlex
from itertools import count

from toolkit.client.errors import BrokenConnectionError, MalformedResponseError, TransportError
from toolkit.client.http_client import HttpClient
from toolkit.client.request_fields import RequestFields
from toolkit.client.responses import parse_json
from toolkit.instruments.probe.errors import Inconclusive, ServerFailure
from toolkit.instruments.probe.response import ProbeResponse
from toolkit.instruments.token_view import truncate_text

MAX_REQUESTS = 100
MAX_RESPONSE_BYTES = 4 * 2**20
MAX_CONSECUTIVE_FAILURES = 3  # requests without a response, after which no more are sent
MAX_ERROR_CHARACTERS = 200
# A shorter key, such as "-", is probably a placeholder, and redacting it would corrupt generated text.
MIN_SECRET_KEY_LENGTH = 12


class ProbeClient:
    def __init__(self, http_client: HttpClient) -> None:
        self.endpoint = http_client.endpoint
        self.request_count = 0
        self._http_client = http_client
        self._request_numbers = count(1)  # `next` is atomic, and one check sends from several threads
        self._consecutive_failures = 0

    @property
    def is_unresponsive(self) -> bool:
        return self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES

    def send_request(self, url: str, body: RequestFields | None = None) -> ProbeResponse:
        if self.is_unresponsive:
            raise Inconclusive("the server has stopped responding")
        if (request_number := next(self._request_numbers)) > MAX_REQUESTS:
            raise Inconclusive(f"the probe reached its limit of {MAX_REQUESTS} requests")
        self.request_count = max(self.request_count, request_number)
        curl = self._format_curl_command(url, body)
        try:
            status, data = self._http_client.fetch_body(url, body, max_bytes=MAX_RESPONSE_BYTES)
        except BrokenConnectionError as error:
            raise ServerFailure("a complete response", f"a broken connection ({error})", curl) from None
        except TransportError as error:
            self._consecutive_failures += 1
            raise Inconclusive(f"no response ({error})") from None
        self._consecutive_failures = 0
        return self._parse_response(status, data, curl, is_completion=url.endswith("/completions"))

    def _parse_response(self, status: int, data: bytes, curl: str, *, is_completion: bool) -> ProbeResponse:
        text = data.decode(errors="replace")  # the checks report U+FFFD where they expect other text
        if status != 200 or len(self.endpoint.api_key) >= MIN_SECRET_KEY_LENGTH:
            text = self.endpoint.redact_key(text)
        try:
            response = ProbeResponse.parse_body(status, text, is_completion=is_completion)
        except MalformedResponseError as error:
            malformed = ProbeResponse(status, curl=curl)
            raise malformed.failure("a response in OpenAI's format", repr(error.data)) from None
        if status == 200:  # a stream may end in an error event
            response.error = self.endpoint.redact_key(response.error)
        match parse_json(text):
            case {"choices": [{"message": dict(message)}, *_]}:
                response.message = message
        response.curl, response.error = curl, truncate_text(response.error, MAX_ERROR_CHARACTERS)
        return response

    def _format_curl_command(self, url: str, body: RequestFields | None) -> str:
        command = f"curl -sSN {shlex.quote(url)}"
        if self.endpoint.api_key:
            command += ' -H "Authorization: Bearer $API_KEY"'
        if body is not None:
            command += f" -H 'Content-Type: application/json' -d {shlex.quote(json.dumps(body))}"
        return command
