"""Submits prepared requests to the engine's thread, and reads their chunks as an iterator."""

import asyncio
from collections.abc import AsyncGenerator, Generator, Sequence
from functools import partial
from queue import SimpleQueue

from toolkit.engine.engine_thread import EngineThread
from toolkit.engine.hidden_state_collector import HiddenStateCollector
from toolkit.engine.request import Request
from toolkit.engine.request_handle import OutputCallback, RequestHandle
from toolkit.errors import TokenglassError
from toolkit.output.records import Chunk


def submit_request(
    thread: EngineThread, request: Request, on_output: OutputCallback, is_streamed: bool
) -> RequestHandle:
    handle = _create_handle(thread, request, on_output, is_streamed)
    try:
        thread.submit(handle)
    except BaseException:  # after KeyboardInterrupt the caller has no handle to cancel
        handle.cancel()
        raise
    return handle


def iter_chunks(
    thread: EngineThread, requests: Sequence[Request], is_streamed: bool, max_in_flight: int
) -> Generator[tuple[int, Chunk], None, None]:
    """Chunks with their request's index. Unfinished requests are cancelled on any exit."""
    output_queue: SimpleQueue[tuple[int, Chunk | TokenglassError]] = SimpleQueue()
    handles: dict[int, RequestHandle] = {}
    unfinished_counts = [request.options.n for request in requests]
    num_submitted = 0

    def enqueue_output(request_index: int, item: Chunk | TokenglassError) -> None:
        output_queue.put((request_index, item))

    try:
        while handles or num_submitted < len(requests):
            while num_submitted < len(requests) and len(handles) < max_in_flight:
                on_output = partial(enqueue_output, num_submitted)
                handles[num_submitted] = _create_handle(
                    thread, requests[num_submitted], on_output, is_streamed
                )
                thread.submit(handles[num_submitted])
                num_submitted += 1
            request_index, item = output_queue.get()
            if isinstance(item, TokenglassError):
                raise item
            unfinished_counts[request_index] -= item.finish_reason is not None
            if not unfinished_counts[request_index]:
                del handles[request_index]
            yield request_index, item
    finally:
        for handle in handles.values():
            handle.cancel()


async def aiter_chunks(
    thread: EngineThread, request: Request, is_streamed: bool
) -> AsyncGenerator[Chunk, None]:
    """One request's chunks, on the running event loop. The request is cancelled on any exit."""
    loop = asyncio.get_running_loop()
    output_queue: asyncio.Queue[Chunk | TokenglassError] = asyncio.Queue()

    def enqueue_output(item: Chunk | TokenglassError) -> None:
        loop.call_soon_threadsafe(output_queue.put_nowait, item)

    handle = submit_request(thread, request, enqueue_output, is_streamed)
    num_unfinished = request.options.n
    try:
        while num_unfinished:
            item = await output_queue.get()
            if isinstance(item, TokenglassError):
                raise item
            num_unfinished -= item.finish_reason is not None
            yield item
    finally:
        if num_unfinished:
            handle.cancel()


def _create_handle(
    thread: EngineThread, request: Request, on_output: OutputCallback, is_streamed: bool
) -> RequestHandle:
    if request.options.hidden_states:
        return HiddenStateCollector(thread, request, on_output, is_streamed).handle
    return thread.create_handle(request, on_output, is_streamed)
