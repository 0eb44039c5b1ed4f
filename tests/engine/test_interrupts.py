"""KeyboardInterrupt in a caller's thread leaves no lock held and no request running."""

import random
import signal
import threading
from queue import SimpleQueue

import pytest

from tests.engine.conftest import create_tiny_engine, wait_until_idle
from tests.interrupts import call_in_thread, interrupt_at_each_point
from toolkit.errors import EngineError
from toolkit.grammar.cache import Cache
from toolkit_kernels.locks import call_with_lock

# An interrupt inside a weak reference's callback is reported and ignored, as a real one is.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
LONG_OUTPUT_OPTIONS = {"max_tokens": 1900, "ignore_eos": True}


def test_real_signals_never_leave_a_lock_held():
    """With `with lock:` in place of `call_with_lock`, about a third of these leak on CPython 3.14."""
    previous_handler = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        for _ in range(200):
            lock = threading.RLock()
            try:
                signal.setitimer(signal.ITIMER_PROF, random.uniform(1e-4, 1e-3))
                while True:
                    call_with_lock(lock, int)
            except KeyboardInterrupt:
                with pytest.raises(RuntimeError, match="un-acquired"):
                    lock.release()
    finally:
        signal.signal(signal.SIGPROF, previous_handler)


def test_interrupted_cache_lookup_leaves_the_cache_usable_and_bounded():
    cache = Cache(2)
    for index in interrupt_at_each_point(lambda index: cache.get(index, lambda: "value")):
        assert call_in_thread(lambda index=index: cache.get(index, lambda: "value")) == "value"
    assert len(cache._values) == 2


def test_interrupted_constrained_request_blocks_no_other_thread(fresh_engine):
    def generate(index):
        return fresh_engine.generate("a", choices=[f"{index:04}"]).text

    generate(-1)  # warm-up: excludes imports and lazy initialization from the interrupt points
    for index in interrupt_at_each_point(generate):
        assert call_in_thread(lambda index=index: generate(index)) == f"{index:04}"
    wait_until_idle(fresh_engine)
    assert not fresh_engine._thread.active_requests


def test_interrupted_submit_cancels_its_request(fresh_engine):
    request = fresh_engine.prepare("a", **LONG_OUTPUT_OPTIONS)
    handles = []
    list(interrupt_at_each_point(lambda _: handles.append(fresh_engine.submit(request, id))))
    for handle in handles:
        handle.cancel()
    fresh_engine.generate("a", max_tokens=1)  # the engine has now read every earlier command
    assert all(handle.request is not request for handle in fresh_engine._thread.active_requests.copy())
    assert wait_until_idle(fresh_engine).generated_tokens < LONG_OUTPUT_OPTIONS["max_tokens"]


def test_interrupted_cancel_can_be_retried(fresh_engine):
    request = fresh_engine.prepare("a", **LONG_OUTPUT_OPTIONS)
    handle = fresh_engine.submit(request, id)
    for _ in interrupt_at_each_point(lambda _: handle.cancel()):  # noqa: B023
        handle.cancel()
        fresh_engine.generate("a", max_tokens=1)
        assert handle not in fresh_engine._thread.active_requests
        handle = fresh_engine.submit(request, id)


def test_interrupted_close_can_be_retried():
    engines = [create_tiny_engine(64)]
    for _ in interrupt_at_each_point(lambda _: engines[-1].close()):
        engines[-1].close()
        assert engines[-1].closed
        engines.append(create_tiny_engine(64))


def test_request_that_races_with_close_gets_exactly_one_error(fresh_engine):
    request = fresh_engine.prepare("a", **LONG_OUTPUT_OPTIONS)
    close_timer = threading.Timer(0.01, fresh_engine.close)
    close_timer.start()
    queues = []
    with pytest.raises(EngineError, match="closed"):
        while True:
            queues.append(SimpleQueue())
            fresh_engine.submit(request, queues[-1].put)
    close_timer.join()
    assert [queue.qsize() for queue in queues] == [1] * (len(queues) - 1) + [0]
