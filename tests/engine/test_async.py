"""`achat` and `astream`."""

import asyncio

import pytest

from tests.engine.conftest import wait_until_idle
from toolkit.errors import EngineError, RequestError
from toolkit.output.records import join_chunks

OPTIONS = {"seed": 0, "max_tokens": 6, "logprobs": 0}
LONG_OPTIONS = {"max_tokens": 1900, "ignore_eos": True}


def test_results_equal_the_blocking_methods(fresh_engine):
    async def collect_chunks():
        return [chunk async for chunk in fresh_engine.astream("Hi", **OPTIONS)]

    async def run_concurrently():
        calls = (
            fresh_engine.achat("Hi", **OPTIONS),
            fresh_engine.achat("Hi", n=2, **OPTIONS),
            collect_chunks(),
        )
        return await asyncio.gather(*calls)

    reply, replies, chunks = asyncio.run(run_concurrently())
    assert reply == fresh_engine.chat("Hi", **OPTIONS)
    assert replies == fresh_engine.chat("Hi", n=2, **OPTIONS)
    assert len(chunks) > 1 and join_chunks(chunks).tokens == reply.tokens


@pytest.mark.parametrize("ending", ["cancel", "close", "drop"])
def test_cancellation_frees_the_request(fresh_engine, ending):
    async def interrupt_request():
        loop, is_running = asyncio.get_running_loop(), asyncio.Event()
        has_ended = asyncio.Event()

        def wait_for_ending(step, logits):
            """Holds the engine after two steps, which also shows that the event loop is not blocked."""
            if fresh_engine.stats().steps == 3:
                loop.call_soon_threadsafe(is_running.set)
                asyncio.run_coroutine_threadsafe(has_ended.wait(), loop).result(60)

        fresh_engine.register_forward_hook(wait_for_ending)
        if ending == "cancel":
            task = asyncio.create_task(fresh_engine.achat("Hi", **LONG_OPTIONS))
            await is_running.wait()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        else:
            chunks = fresh_engine.astream("Hi", allowed_token_ids=[100], **LONG_OPTIONS)
            await anext(chunks)
            await is_running.wait()
            if ending == "close":
                await chunks.aclose()
            del chunks
            for _ in range(3):  # the loop closes a dropped generator in a task of its own
                await asyncio.sleep(0)
        has_ended.set()
        return await asyncio.to_thread(wait_until_idle, fresh_engine)

    assert asyncio.run(interrupt_request()).steps == 3


def test_errors_are_raised_in_the_task(fresh_engine):
    with pytest.raises(RequestError, match="no option named 'colour'"):
        asyncio.run(fresh_engine.achat("Hi", colour=1))
    with fresh_engine.register_forward_hook(lambda step, logits: 1 / 0), pytest.raises(EngineError):
        asyncio.run(fresh_engine.achat("Hi"))
