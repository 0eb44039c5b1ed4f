"""Helpers that drive a ReplyStream as the engine does, with a vocabulary for any tokenization of a text."""

from itertools import cycle, pairwise

from toolkit.output.logprobs import describe_token
from toolkit.output.records import join_chunks
from toolkit.output.stream import ReplyStream
from toolkit.tokens.layout import Layout
from toolkit.tokens.table import TokenKind, TokenTable

PLAIN = Layout()


def stream_tokens(table, ids, layout=PLAIN, step_sizes=(1,), **options):
    """The chunks for `ids`, with a `take` after each step. Empty `step_sizes` means unstreamed."""
    detokenizer, chunks = ReplyStream(table, layout, **options), []
    sizes = cycle(step_sizes or [len(ids) + 1])
    remaining_count = next(sizes)
    for position, token_id in enumerate(ids):
        detokenizer.push(describe_token(table, token_id, -position / 8))
        remaining_count -= 1
        if not remaining_count:
            remaining_count = next(sizes)
            chunks.append(detokenizer.take())
        if detokenizer.stopped:
            break
    chunks.append(detokenizer.finish())
    chunks[-1].stop_reason = detokenizer.stopped
    return [chunk for chunk in chunks if chunk]


def read_reply(table, ids, layout=PLAIN, **options):
    """Return the unstreamed reply, and assert that the streamed one equals it."""
    unstreamed = join_chunks(stream_tokens(table, ids, layout, step_sizes=(), **options))
    streamed = join_chunks(stream_tokens(table, ids, layout, **options))
    assert (get_reply_fields(streamed), streamed.tokens) == (get_reply_fields(unstreamed), unstreamed.tokens)
    return unstreamed


def get_reply_fields(reply):
    return reply.reasoning, reply.text, [(call.name, call.arguments) for call in reply.tool_calls]


def create_table(*pieces):
    """A table with one token for each piece of text or bytes, and their ids in order."""
    rows = [piece.encode() if isinstance(piece, str) else piece for piece in pieces]
    return TokenTable(rows, [TokenKind.TEXT if row else TokenKind.CONTROL for row in rows]), list(
        range(len(rows))
    )


def split_bytes(text, offsets):
    """The bytes of a text, split at `offsets`."""
    data = text.encode()
    boundaries = sorted({0, len(data), *(offset for offset in offsets if offset < len(data))})
    return [data[start:end] for start, end in pairwise(boundaries)]
