"""Extracts the JSON documents of one response from text that was pasted from a terminal."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from toolkit.client.responses import parse_json
from toolkit.client.sse import iter_lines
from toolkit.errors import RequestError
from toolkit.instruments.stream.captures import iter_events

# curl writes its progress meter to the terminal at any time, also in the middle of an event.
_PROGRESS_METER = re.compile(
    r"% Total +% Received.*|Dload +Upload +Total.*"
    r"|(?:\r {0,2}\d{1,3}|(?<![^\n]) {0,2}\d{1,3}|100)(?: +[\d.]+[kMG]?){7}(?: +[-\d:]{7,8}){3} +[\d.]+[kMG]?"
)
_CURL_COMMAND = re.compile(r"^(?:[^\n{]{0,80}[$%#] )?curl (?:'[^']*'|\\\r?\n|[^\n])*", re.MULTILINE)
_CURL_ERROR = re.compile(r"curl: \(\d+\) [^\r\n]*")
_CODE_FENCE = re.compile(r"^[ \t]*```\w*[ \t\r]*$", re.MULTILINE)
_HTTP_STATUS = re.compile(r"^[ \t]*(?:< )?HTTP/[\d.]+ (\d{3})\b", re.MULTILINE)
_BODY_START = re.compile(r"^[ \t\xa0]*(?:(?P<event>data:)|(?=\{(?! \[\d+ bytes data\])))", re.MULTILINE)
_ERROR_FIELD = re.compile(r"^[ \t]*error: *(\{.*)", re.MULTILINE)  # llama.cpp's older error event


@dataclass
class Capture:
    documents: list[tuple[int, Any]] = field(default_factory=list)  # each with its line number
    is_stream: bool = False
    status: int | None = None  # if the capture includes the HTTP headers
    transport_error: str | None = None


def read_capture(text: str) -> Capture:
    r"""Parse an SSE stream or a JSON body, skipping HTTP headers, a curl command and curl's own output.

    >>> read_capture('HTTP/1.1 200 OK\r\n\r\n{"choices": []}').documents
    [(3, {'choices': []})]
    """
    text = _PROGRESS_METER.sub("", text.removeprefix("\ufeff"))
    text = "\n".join(iter_lines([text]))
    curl_error = next((match for match in _CURL_ERROR.finditer(text) if _is_outside_json(match)), None)
    if curl_error:
        text = text[: curl_error.start()] + text[curl_error.end() :]
    for pattern in (_CURL_COMMAND, _CODE_FENCE):
        text = pattern.sub(lambda match: "\n" * match[0].count("\n"), text)  # keeps the line numbers
    text = _ERROR_FIELD.sub(r'data: {"error": \1}', text)
    statuses = _HTTP_STATUS.findall(text)
    capture = Capture(status=int(statuses[-1]) if statuses else None)
    capture.transport_error = curl_error[0] if curl_error else None

    if (start := _BODY_START.search(text)) is None:
        if (capture.status or 200) < 400 and not capture.transport_error:
            raise RequestError("The capture has neither lines that start with `data:` nor a JSON object.")
    elif start["event"]:
        _parse_events(text, capture)
    else:
        _parse_body(text, start.end(), capture)
    return capture


def _is_outside_json(match: re.Match[str]) -> bool:
    """A model may also write the text of a curl error, in a JSON string."""
    return '"' not in match[0]


def _parse_events(text: str, capture: Capture) -> None:
    capture.is_stream = True
    events = list(iter_events(text))
    for line_number, data in events:
        if (document := parse_json(data)) is not None:
            capture.documents.append((line_number, document))
        elif line_number == events[-1][0] and data.startswith(("{", "[")):
            capture.transport_error = capture.transport_error or f"line {line_number} is an incomplete event"
        else:
            raise RequestError(
                f"Line {line_number} of the capture is not JSON: it starts with {data[:40]!r}."
            )


def _parse_body(text: str, start: int, capture: Capture) -> None:
    try:
        document, end = json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        if capture.transport_error:
            return
        raise RequestError(f"The capture's body is not valid JSON: {error}.") from None
    if _BODY_START.search(text[end:]):
        raise RequestError("The capture has more than one body; pass the request separately, as request.")
    capture.documents.append((text.count("\n", 0, start) + 1, document))
