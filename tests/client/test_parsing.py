"""SSE and response parsing, including the faults that httpx-sse's `EventSource` would hide."""

import doctest
import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.client import endpoint, request_fields, responses, sse
from toolkit.client.errors import MalformedResponseError
from toolkit.client.responses import ServerResponse
from toolkit.client.sse import parse_event_stream

# `str.splitlines` splits at the first five; SSE must not.
PAYLOADS = st.text("\u2028\u2029\x85\x0b\x1c\ufeff🦊é :a", max_size=5).map(lambda text: f'"{text}"')
METADATA_LINES = st.lists(st.sampled_from([": ping", "event: message", "id: 7", "retry: 5", "other: 1"]))


def format_event(text):
    return f"data: {json.dumps({'choices': [{'delta': {'content': text}}]}, ensure_ascii=False)}"


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(PAYLOADS, max_size=4), st.sampled_from(["\n", "\r", "\r\n"]), st.booleans(), st.data())
def test_events_survive_any_line_ending_bom_and_chunking(payloads, newline, has_bom, data):
    lines = []
    for payload in payloads:
        lines += [*data.draw(METADATA_LINES), data.draw(st.sampled_from(["data:", "data: "])) + payload, ""]
    body = "".join(line + newline for line in lines).encode("utf-8-sig" if has_bom else "utf-8")
    offsets = sorted([0, *data.draw(st.lists(st.integers(0, len(body)))), len(body)])
    assert list(parse_event_stream(body[start:end] for start, end in pairwise(offsets))) == payloads
    assert list(parse_event_stream(bytes([byte]) for byte in body)) == payloads


@pytest.mark.parametrize("ending", [b"", b"\n", b"\r", b"\r\n"])
def test_unterminated_last_event_is_yielded(ending):
    assert list(parse_event_stream([b"data: 1\n\ndata: 2" + ending])) == ["1", "2"]


@pytest.mark.parametrize("body", [b"data: \xff\n\n", b"data: \xf0\x9f"])
def test_invalid_utf8_raises(body):
    with pytest.raises(UnicodeDecodeError):
        list(parse_event_stream([body]))


@pytest.mark.parametrize(
    "body",
    [
        f": ping\n\ndata:\n\n{format_event('a')}\n\n",
        f"\ufeff{format_event('a')}\n\ndata: [DONE]",
        'data: {"choices":\ndata: [{"text": "a"}]}\n\n',
        '{"choices": [{"message": {"content": "a", "tool_calls": null}}]}',
    ],
)
def test_valid_body_is_parsed(body):
    assert ServerResponse.parse_body(200, body).text == "a"


@pytest.mark.parametrize(
    "body",
    [
        "",
        "<html>",
        f"{format_event('a')}\n\n{format_event('b')[:-1]}",
        f"{format_event('a')}\n{format_event('b')}\n\n",
        'data: {"choices": [{"logprobs": {"content": [{"bytes": [256]}]}}]}\n\n',
    ],
)
def test_malformed_body_raises(body):
    with pytest.raises(MalformedResponseError):
        ServerResponse.parse_body(200, body)


@pytest.mark.parametrize(
    ("details", "status"), [({"code": 503}, 503), ({"type": "invalid_request_error"}, 400), ({}, 500)]
)
def test_error_event_sets_the_status(details, status):
    error = json.dumps({"error": {"message": "out of\nmemory", **details}})
    response = ServerResponse.parse_body(200, f"{format_event('a')}\n\ndata: {error}")
    assert (response.status, response.error, response.text) == (status, "out of memory", "a")


KEYS = st.sampled_from(
    ["choices", "delta", "content", "logprobs", "bytes", "usage", "error", "code", "tool_calls"]
)
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(JSON_VALUES, st.sampled_from([200, 400, 500]))
def test_any_json_is_parsed_or_reported_as_malformed(document, status):
    try:
        response = ServerResponse.parse_body(status, json.dumps(document))
    except MalformedResponseError as error:
        assert error.data == json.dumps(document)
    else:
        assert isinstance(response.text + response.reasoning + response.tool_arguments + response.error, str)


@pytest.mark.parametrize("module", [endpoint, request_fields, responses, sse])
def test_docstring_examples_run(module):
    results = doctest.testmod(module)
    assert results.attempted and not results.failed
