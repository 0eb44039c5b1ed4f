"""Runs request preparation (parsing, tokenization and grammar compilation) off the event loop.

Tokenization can need 200 times a text's size in memory, so semaphores limit how many requests are prepared at
once. A request that waits for a slow compilation must not hold a permit or a thread that another needs:

- Each class of request has its own semaphores, so an unconstrained request never queues behind a grammar.
- A constrained request releases its permit after the estimated tokenization time, and keeps its thread.
- There is a thread for every request that admission control lets in. Threads start on demand.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from enum import Enum, auto

from toolkit.grammar.budget import GrammarBudget, use_compile_budget
from toolkit.protocol.generation import GenerationRequest

PERMIT_COUNT = 16  # for each class of request
LARGE_BODY_BYTES = 2**18  # each class has a single permit for larger bodies

# An upper estimate of the time to tokenize a body. The engine does not report when compilation starts.
TOKENIZATION_BASE_SECONDS = 0.05
TOKENIZATION_BYTES_PER_SECOND = 100_000


class RequestClass(Enum):
    UNCONSTRAINED = auto()
    CHOICES = auto()
    GRAMMAR = auto()  # a JSON schema, a regex, a grammar, a structural tag or tools


def classify_request(request: GenerationRequest) -> RequestClass:
    options = request.options
    if options.get("tools") or any(
        options.get(key) is not None for key in ("json_schema", "regex", "grammar", "structural_tag")
    ):
        return RequestClass.GRAMMAR
    return RequestClass.UNCONSTRAINED if options.get("choices") is None else RequestClass.CHOICES


class PreparationPool:
    """Only the event loop calls `run_preparation`."""

    def __init__(self, max_request_count: int) -> None:
        self._semaphores = {
            (request_class, is_large): asyncio.Semaphore(1 if is_large else PERMIT_COUNT)
            for request_class in RequestClass
            for is_large in (False, True)
        }
        # A cancelled request is no longer counted as admitted, but may still be tokenizing under its permit.
        thread_count = max_request_count + len(RequestClass) * (PERMIT_COUNT + 1)
        self._executor = ThreadPoolExecutor(thread_count, "tokenglass-prepare")

    async def run_preparation[T](
        self,
        prepare: Callable[[], T],
        body_size: int,
        request_class: RequestClass = RequestClass.UNCONSTRAINED,
    ) -> T:
        """Call `prepare` in a thread. Cancelling this coroutine stops its grammar compilation."""
        budget = GrammarBudget()

        def prepare_with_budget() -> T:
            with use_compile_budget(budget):
                return prepare()

        semaphore = self._semaphores[request_class, body_size > LARGE_BODY_BYTES]
        await semaphore.acquire()
        # Tokenization cannot be interrupted, so the permit follows the thread and not this coroutine.
        permit = ExitStack()  # whose `close` is idempotent
        permit.callback(semaphore.release)
        loop = asyncio.get_running_loop()
        try:
            future = loop.run_in_executor(self._executor, prepare_with_budget)
        except RuntimeError:  # the operating system cannot start a thread
            permit.close()
            budget.cancel()
            raise
        future.add_done_callback(lambda _: permit.close())
        # Unless its exception is retrieved, asyncio logs it, and the message may quote the prompt.
        future.add_done_callback(asyncio.Future.exception)
        if request_class is not RequestClass.UNCONSTRAINED:
            delay = TOKENIZATION_BASE_SECONDS + body_size / TOKENIZATION_BYTES_PER_SECOND
            timer = loop.call_later(delay, permit.close)
            future.add_done_callback(lambda _: timer.cancel())
        try:
            await asyncio.wait([future])  # unlike `await future`, a cancellation leaves `future` pending
        except asyncio.CancelledError:
            budget.cancel()
            raise
        return future.result()

    def close(self) -> None:
        """Call after the event loop has stopped. Waits for the threads."""
        self._executor.shutdown()
