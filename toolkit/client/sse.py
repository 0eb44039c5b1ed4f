"""Server-sent events, parsed by httpx-sse."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import chain

# The public `EventSource` hides faults that the callers must report: it drops an unterminated last event,
# drops the first event after a BOM, and replaces invalid UTF-8. It also needs an `httpx.Response` of type
# text/event-stream, which a saved capture is not. So its two decoders are used directly.
from httpx_sse._decoders import SSEDecoder, SSELineDecoder

DONE = "[DONE]"  # the data of an OpenAI stream's last event


def iter_lines(text_chunks: Iterable[str]) -> Iterator[str]:
    r"""Split at CR, LF and CRLF only. `str.splitlines` also splits at characters that JSON leaves unescaped.

    >>> list(iter_lines(["a\r", "\nb\x85c"]))
    ['a', 'b\x85c']
    """
    decoder = SSELineDecoder()
    for text in text_chunks:
        yield from decoder.decode(text)
    yield from decoder.flush()


def iter_event_data(lines: Iterable[str]) -> Iterator[str]:
    """Yield each event's data, skipping keep-alives.

    Unlike a browser, this also yields an unterminated last event, so that truncation is detected.

    >>> list(iter_event_data([": ping", "", "data: 1", "", "data: [DO"]))
    ['1', '[DO']
    """
    decoder = SSEDecoder()
    for line in chain(lines, [""]):
        if (event := decoder.decode(line)) is not None and (data := event.data.strip()):
            yield data


def parse_event_stream(chunks: Iterable[bytes]) -> Iterator[str]:
    r"""Yield each event's data as soon as it is complete. Invalid UTF-8 raises `UnicodeDecodeError`.

    >>> list(parse_event_stream([b"data: \xc3", b"\xa9\n\n"]))
    ['é']
    """
    return iter_event_data(iter_lines(codecs.iterdecode(chunks, "utf-8-sig")))
