"""Packing weights on several threads."""

import sys
import threading
import time
from itertools import pairwise

import numpy as np
import pytest
import torch

from toolkit.models import load_model
from toolkit.models.parallel import map_in_threads
from toolkit.models.synthetic import SMALL, random_checkpoint
from toolkit_kernels.cpu import NumbaKernels
from toolkit_kernels.cpu.memory import ArenaAllocator, get_address

TIMEOUT_SECONDS = 60


def test_items_run_concurrently_and_results_keep_their_order():
    barrier = threading.Barrier(2, timeout=TIMEOUT_SECONDS)

    def square_after_barrier(item):
        barrier.wait()
        return item**2

    assert map_in_threads(square_after_barrier, range(6), 2) == [0, 1, 4, 9, 16, 25]


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="PyTorch is built without OpenMP")
def test_openmp_threads_are_divided_and_then_restored():
    num_threads = torch.get_num_threads()
    assert set(map_in_threads(lambda _: torch.get_num_threads(), range(8), 2)) == {max(1, num_threads // 2)}
    assert map_in_threads(lambda _: torch.get_num_threads(), [0], 1) == [num_threads]
    assert torch.get_num_threads() == num_threads


@pytest.mark.parametrize(("error_type", "fails_on_caller"), [(MemoryError, False), (KeyboardInterrupt, True)])
def test_exception_on_either_thread_is_raised_and_skips_the_remaining_items(error_type, fails_on_caller):
    caller, barrier = threading.current_thread(), threading.Barrier(2, timeout=TIMEOUT_SECONDS)
    items, started_threads = range(10**7), {}

    def process_item(item):
        is_first = threading.current_thread() not in started_threads
        started_threads[threading.current_thread()] = item
        if is_first:
            barrier.wait()
        if (threading.current_thread() is caller) == fails_on_caller:
            raise error_type

    with pytest.raises(error_type):
        map_in_threads(process_item, items, 2)
    assert max(started_threads.values()) < items[-1]
    assert [thread for thread in started_threads if thread.is_alive()] == [caller]


def test_concurrent_allocations_do_not_overlap():
    allocator = ArenaAllocator()

    def switch_threads(*_):
        time.sleep(1e-5)  # before each line, since CPython rarely switches threads inside `allocate`
        return switch_threads

    def allocate_buffer(size):
        previous_trace = sys.gettrace()
        sys.settrace(switch_threads)
        try:
            return allocator.allocate(size)
        finally:
            sys.settrace(previous_trace)

    buffers = map_in_threads(allocate_buffer, [64] * 200, 4)
    assert all(second - first >= 64 for first, second in pairwise(sorted(map(get_address, buffers))))


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_packed_weights_do_not_depend_on_the_thread_count(quantization):
    checkpoint = random_checkpoint("Qwen3-8B", **SMALL | {"hidden_size": 1024, "intermediate_size": 2048})
    serial, parallel = (
        load_model(checkpoint, NumbaKernels(torch.bfloat16, threads, quantization=quantization), 8)
        for threads in (1, 2)
    )
    for expected, actual in zip(
        serial.weights.packed.values(), parallel.weights.packed.values(), strict=True
    ):
        assert np.array_equal(expected.streams, actual.streams)
