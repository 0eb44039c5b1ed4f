"""Sends a request's chunks from the engine's threads to its client."""

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from toolkit.errors import TokenglassError
from toolkit.output.records import Chunk
from toolkit.protocol.errors import Json
from toolkit.protocol.serving import ServingRequest, raise_if_invalid
from toolkit.server.connection import ClientDisconnectedError, wait_for_disconnect

# Waking the event loop takes a core from the kernels. So after a write, chunks are buffered for up to this
# long and then written together, each as its own event. The first chunk and final chunks are never delayed.
FLUSH_INTERVAL_SECONDS = 0.04
# Serializing more logprobs than this would block the event loop, so a thread does it.
MAX_INLINE_LOGPROB_COUNT = 2000
# A slow client's backlog is written in batches of this size, so that its JSON is never all in memory.
MAX_CHUNKS_PER_WRITE = 4096

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

EngineOutput = Chunk | TokenglassError


def build_json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(body), status, headers, media_type="application/json")


class FlushTimer:
    """One timer for all streams, so that the event loop wakes once in an interval and not once per stream."""

    def __init__(self) -> None:
        self._events: dict[asyncio.Event, None] = {}  # an ordered set
        self._is_running = False

    async def wait_for_event(self, event: asyncio.Event) -> None:
        """Wait for `event`, which this sets at the next flush."""
        if not self._is_running:
            self._is_running = True
            asyncio.get_running_loop().call_later(FLUSH_INTERVAL_SECONDS, self._set_events)
        self._events[event] = None
        try:
            await event.wait()
        finally:
            del self._events[event]

    def _set_events(self) -> None:
        self._is_running = False
        for event in self._events:
            event.set()


class OutputQueue:
    """`put` never blocks the engine. The request's token limit bounds the queue's length."""

    def __init__(self) -> None:
        self._outputs: deque[EngineOutput] = deque()
        self._loop = asyncio.get_running_loop()
        self._wakeup = asyncio.Event()
        self._is_consumer_waiting = False  # in `get_batch`; at other times only a final output wakes the loop

    def put(self, output: EngineOutput) -> None:
        self._outputs.append(output)
        if self._is_consumer_waiting or not isinstance(output, Chunk) or output.finish_reason:
            self._is_consumer_waiting = False
            try:
                self._loop.call_soon_threadsafe(self._wakeup.set)
            except RuntimeError:  # the server has stopped, and its loop is closed
                self._outputs.clear()

    async def get_batch(self) -> list[EngineOutput]:
        while not self._outputs:
            self._wakeup.clear()
            self._is_consumer_waiting = True
            if not self._outputs:  # checked again, since `put` may have run just before the flag was set
                await self._wakeup.wait()
        self._is_consumer_waiting = False
        return [self._outputs.popleft() for _ in range(min(len(self._outputs), MAX_CHUNKS_PER_WRITE))]

    async def wait_for_flush(self, timer: FlushTimer) -> None:
        """Returns at the timer's next flush, or earlier at an error or a sequence's last chunk."""
        if not self._outputs:
            self._wakeup.clear()
            await timer.wait_for_event(self._wakeup)


class GenerationResponse(Response):
    """Submits the request to the engine when sending starts, and cancels it however sending ends."""

    def __init__(self, request: ServingRequest, flush_timer: FlushTimer) -> None:
        super().__init__()
        self._request, self._flush_timer = request, flush_timer
        self._queue = OutputQueue()
        self._unfinished_count = request.choice_count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        listener = asyncio.create_task(self._listen_for_disconnect(receive))
        try:
            self._request.submit(self._queue.put)
            if self._request.stream:
                await self._send_stream(send)
            else:
                await (await self._build_full_response())(scope, receive, send)
        finally:
            listener.cancel()
            self._request.cancel()

    async def _listen_for_disconnect(self, receive: Receive) -> None:
        await wait_for_disconnect(receive)
        self._queue.put(ClientDisconnectedError())

    async def _build_full_response(self) -> Response:
        chunks: list[Chunk] = []
        while self._unfinished_count:
            chunks += self._iterate_chunks(await self._queue.get_batch())
        if _count_logprobs(chunks) > MAX_INLINE_LOGPROB_COUNT:
            return await asyncio.to_thread(lambda: build_json_response(self._request.build_response(chunks)))
        return build_json_response(self._request.build_response(chunks))

    async def _send_stream(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
        builder = self._request.response_builder
        events = [builder.encode_stream_start()]
        try:
            while self._unfinished_count:
                outputs = await self._queue.get_batch()
                new_events = map(self._request.encode_chunk, self._iterate_chunks(outputs))
                # `extend` keeps the events that precede an exception.
                if _count_logprobs(outputs) > MAX_INLINE_LOGPROB_COUNT:
                    await asyncio.to_thread(events.extend, new_events)
                else:
                    events.extend(new_events)
                if self._unfinished_count:
                    await send({"type": "http.response.body", "body": b"".join(events), "more_body": True})
                    events.clear()
                    await self._queue.wait_for_flush(self._flush_timer)
            last_event = builder.encode_stream_end(self._request.usage)
        except (Exception, asyncio.CancelledError) as error:  # status 200 is sent, so an event reports it
            last_event = builder.encode_stream_error(error)
        await send({"type": "http.response.body", "body": b"".join([*events, last_event])})

    def _iterate_chunks(self, outputs: list[EngineOutput]) -> Iterator[Chunk]:
        """Raises at an error, and after the last chunk of a sequence that violates its constraint."""
        for output in outputs:
            if not isinstance(output, Chunk):
                raise output
            yield output
            if output.finish_reason:
                raise_if_invalid(output)
                self._unfinished_count -= 1


def _count_logprobs(outputs: Iterable[EngineOutput]) -> int:
    chunks = (output for output in outputs if isinstance(output, Chunk))
    token_lists = (tokens for chunk in chunks for tokens in (chunk.tokens, chunk.prompt_tokens) if tokens)
    return sum(len(tokens) * (1 + len(tokens[-1].top)) for tokens in token_lists)
