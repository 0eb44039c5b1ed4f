"""Every line of a capture is parsed, recognized as metadata, or reported in an error."""

import json
import random

import pytest

from toolkit.errors import RequestError
from toolkit.instruments.stream.captures import parse_capture

CHUNKS = ["The ke", "eper", " data: cou", "nted", "\n", " ships."]
EVENTS = [f"data: {json.dumps({'choices': [{'delta': {'content': chunk}}]})}" for chunk in CHUNKS]
CURL_PROGRESS = "100   512    0   420  100    92    415     91  0:00:01  0:00:01 --:--:--   506"
HEADERS = ["HTTP/1.1 200 OK", "content-type: text/event-stream", "x-request-id: 1", ""]
METADATA = [
    "",
    ": ping",
    "event: message",
    "id: 7",
    "retry: 5",
    "data:",
    "* Connected",
    "<",
    "{ [5 bytes data]",
]


@pytest.mark.parametrize("seed", range(20))
def test_indentation_headers_and_metadata_do_not_change_chunks(seed):
    rng = random.Random(seed)
    lines = HEADERS * rng.randrange(2)
    for event in [*EVENTS, "data: [DONE]"]:
        lines += [*rng.sample(METADATA, 2), event]
    indented = (rng.choice(["", "    ", "\t", "\xa0"]) + line for line in lines)
    assert parse_capture(rng.choice(["\n", "\r\n", "\r"]).join(indented)) == CHUNKS


@pytest.mark.parametrize("index", range(len(EVENTS)))
def test_corrupted_event_raises_with_its_line_number(index):
    event = EVENTS[index]
    corrupted_lines = [
        prefix + event for prefix in (CURL_PROGRESS, "> ", ": ping", "* Connected", "x-id: 1", "12:00 ")
    ]
    corrupted_lines += [event[offset:] for offset in range(1, len(event))] + [
        event[:30] + CURL_PROGRESS + event[30:]
    ]
    for corrupted in corrupted_lines:
        with pytest.raises(RequestError, match=f"Line {index + 1} of the capture"):
            parse_capture("\n".join([*EVENTS[:index], corrupted, *EVENTS[index + 1 :]]))


@pytest.mark.parametrize(
    ("lines", "expected_message"),
    [
        (["curl: (18) transfer closed"], "Line 2 .* not a server-sent event"),
        (['error: {"code": 500}'], "Line 2 .* not a server-sent event"),
        (['data: {"choices": [], "error": {"message": "KeyError"}}'], "Line 2 .* error event.*KeyError"),
        (["data: [DONE]", EVENTS[1]], r"Line 3 .* follows \[DONE\]"),
    ],
)
def test_failed_or_second_response_raises_with_its_line_number(lines, expected_message):
    with pytest.raises(RequestError, match=expected_message):
        parse_capture("\n".join([EVENTS[0], *lines]))
