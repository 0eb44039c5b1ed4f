"""The work that a stream adds to the event loop, which all clients share."""

import asyncio
import json
import threading

from tests.server.support import CHAT_URL, HI_MESSAGES, join_deltas, scripted
from toolkit.output.records import Chunk, Token
from toolkit.protocol.endpoints import parse_request
from toolkit.protocol.serving import prepare_request
from toolkit.server import streaming


def test_backlog_is_written_in_batches_and_encoded_off_the_event_loop(monkeypatch):
    texts = [f"{number} " for number in range(3 * streaming.MAX_CHUNKS_PER_WRITE)]
    body = {"messages": HI_MESSAGES, "stream": True}
    request = prepare_request(scripted("one two three"), parse_request(CHAT_URL, body))
    encode_chunk, ran_on_event_loop, writes = request.encode_chunk, [], []

    def submit_backlog(on_output):
        for text in texts:
            on_output(Chunk(text, tokens=[Token(0, text.encode(), text)]))
        on_output(Chunk(finish_reason="stop"))

    def encode_and_record_thread(chunk):
        ran_on_event_loop.append(threading.current_thread() is threading.main_thread())
        return encode_chunk(chunk)

    async def send(message):
        writes.append(message.get("body", b"").split(b"\n\n")[:-1])

    async def send_response():
        await streaming.GenerationResponse(request, streaming.FlushTimer())({}, asyncio.Event().wait, send)

    monkeypatch.setattr(request, "submit", submit_backlog)
    monkeypatch.setattr(request, "encode_chunk", encode_and_record_thread)
    asyncio.run(send_response())
    *events, last_event = (line.removeprefix(b"data: ") for write in writes for line in write)
    assert join_deltas(json.loads(event)["choices"][0] for event in events) == "".join(texts)
    assert last_event == b"[DONE]"
    assert max(map(len, writes)) <= streaming.MAX_CHUNKS_PER_WRITE
    assert sum(ran_on_event_loop) <= streaming.MAX_INLINE_LOGPROB_COUNT


def test_only_awaited_or_final_chunk_wakes_the_event_loop(monkeypatch):
    async def count_wakeups():
        loop, queue, wakeups = asyncio.get_running_loop(), streaming.OutputQueue(), []
        schedule_callback = loop.call_soon_threadsafe
        monkeypatch.setattr(
            loop, "call_soon_threadsafe", lambda call: wakeups.append(schedule_callback(call))
        )
        consumer = asyncio.create_task(queue.get_batch())
        await asyncio.sleep(0)
        for text in "abc":
            queue.put(Chunk(text))
        assert ([chunk.text for chunk in await consumer], len(wakeups)) == (["a", "b", "c"], 1)
        queue.put(Chunk("d"))  # as while a write waits for a slow client
        assert len(wakeups) == 1
        queue.put(Chunk(finish_reason="stop"))
        assert len(wakeups) == 2
        monkeypatch.undo()

    asyncio.run(count_wakeups())


def test_streams_share_one_flush_timer(monkeypatch):
    async def flush_streams():
        timer, callbacks = streaming.FlushTimer(), []
        monkeypatch.setattr(asyncio.get_running_loop(), "call_later", lambda _, call: callbacks.append(call))
        queues = [streaming.OutputQueue() for _ in range(4)]
        for round_count in (1, 2):
            finished, cancelled, *others = [asyncio.create_task(q.wait_for_flush(timer)) for q in queues]
            await asyncio.sleep(0)
            cancelled.cancel()
            queues[0].put(Chunk(finish_reason="stop"))
            await finished
            await queues[0].get_batch()
            assert len(callbacks) == round_count and not any(task.done() for task in others)
            callbacks[-1]()
            await asyncio.gather(*others)
        monkeypatch.undo()

    asyncio.run(flush_streams())
