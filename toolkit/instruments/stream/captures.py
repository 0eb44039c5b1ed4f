"""Parses a saved capture of another server's stream into its text chunks."""

import json
import re
from collections.abc import Iterator
from typing import Any

from toolkit.client.sse import DONE, iter_event_data, iter_lines
from toolkit.errors import RequestError

_TEXT_FIELDS = ("reasoning_content", "reasoning", "content")  # some servers set both of the first two
_HTTP_STATUS = re.compile(r"HTTP/[\d.]+ \d{3}\b")
_HTTP_HEADER = re.compile(r"[\w-]+:")
# An SSE comment, an SSE field other than `data`, or a line that curl -v adds.
_METADATA = re.compile(r":|(event|id|retry)(:|$)|[*<>]( |$)|[{}] \[\d+ bytes data\]$")
_DATA_LINE = re.compile(r"[\r\n][ \t]*data:")
_EVENT_FRAGMENT = re.compile(r'data:\s*[{\[]|"(choices|delta)"|}\s*]')


def is_event_stream(capture: str) -> bool:
    is_json_list = capture.lstrip().startswith("[") and not _DATA_LINE.search(capture)
    return "data:" in capture and not is_json_list


def parse_capture(capture: str) -> list[str]:
    """Return the text of each chunk, from a JSON list of strings or from curl's output of an OpenAI stream.

    >>> parse_capture('data: {"choices": [{"delta": {"content": "Hi"}}]}')
    ['Hi']
    """
    if is_event_stream(capture):
        return [
            text for line_number, data in iter_events(capture) for text in _parse_event(line_number, data)
        ]
    try:
        chunks = json.loads(capture)
    except (ValueError, RecursionError) as error:
        raise RequestError(
            f"The capture is neither lines that start with `data:` nor JSON: {error}."
        ) from None
    if not isinstance(chunks, list) or not all(isinstance(chunk, str) for chunk in chunks):
        raise RequestError(
            "The capture is JSON, but not a list of strings; `tokenglass inspect` reads a whole response."
        )
    return chunks


def iter_events(capture: str) -> Iterator[tuple[int, str]]:
    """Yield each event's line number and data.

    An SSE parser ignores any line that it does not recognize, which would hide a corrupted event. So every
    line is classified here first, and is skipped only if it is known to contain no chunk.
    """
    is_in_headers = is_done = False
    for line_number, raw_line in enumerate(iter_lines([capture]), 1):
        line = raw_line.strip()
        if line.startswith("data:"):
            is_in_headers = False
            # Each line is parsed as one event, because pasted captures often lack the blank separator lines.
            for data in iter_event_data([line]):
                if data == DONE:
                    is_done = True
                elif is_done:
                    raise RequestError(
                        f"Line {line_number} of the capture follows [DONE]; capture only one response."
                    )
                else:
                    yield line_number, data
        elif _EVENT_FRAGMENT.search(line):
            raise _build_line_error(line_number, line)
        elif not line or _HTTP_STATUS.match(line):
            is_in_headers = bool(line)
        elif not (_METADATA.match(line) or (is_in_headers and _HTTP_HEADER.match(line))):
            raise _build_line_error(line_number, line)


def _build_line_error(line_number: int, line: str) -> RequestError:
    return RequestError(
        f"Line {line_number} of the capture is not a server-sent event: it starts with {line[:40]!r}; "
        "capture with curl -sN and without 2>&1."
    )


def _parse_event(line_number: int, data: str) -> list[str]:
    location = f"Line {line_number} of the capture"
    try:
        event = json.loads(data)
        error, choices = event.get("error"), [] if event.get("error") else event["choices"]
        texts = [_get_choice_text(choice) for choice in choices]
        has_other_choice = any(choice.get("index") for choice in choices)
    except (ValueError, RecursionError, KeyError, TypeError, AttributeError):
        raise RequestError(f"{location} is not a chat or completion chunk.") from None
    if error:
        raise RequestError(f"{location} is an error event: {json.dumps(error):.200}.")
    if has_other_choice:
        raise RequestError(f"{location} belongs to a second choice; capture a request with n=1.")
    return [text for text in texts if text]


def _get_choice_text(choice: dict[str, Any]) -> str:
    if "delta" not in choice:
        return choice["text"]
    reasoning_content, reasoning, content = (choice["delta"].get(field) or "" for field in _TEXT_FIELDS)
    return (reasoning or reasoning_content) + content
