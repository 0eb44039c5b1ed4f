"""The thread pool: work distribution, sleeping, shutdown and fork."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

from tests.kernels.cpu.toy import TOY_CONFIGS, ToyModel, run_python
from toolkit_kernels.cpu import NumbaKernels


def make_model(threads):
    return ToyModel(NumbaKernels(torch.bfloat16, threads), TOY_CONFIGS["unaligned"])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("threads", [2, 5, 32])
def test_repeated_steps_are_deterministic_for_any_thread_count(threads):
    expected, model = make_model(1).run_step((0, 0, 9)), make_model(threads)
    assert all(torch.equal(model.run_step((0, 0, 9)), expected) for _ in range(300))


def test_two_backends_run_concurrently():
    expected = make_model(1).run_step((0, 0, 40))

    def run_repeatedly(model):
        return all(torch.equal(model.run_step((0, 0, 40)), expected) for _ in range(100))

    with ThreadPoolExecutor(2) as executor:
        assert all(executor.map(run_repeatedly, [make_model(2), make_model(3)]))


@pytest.mark.skipif(not psutil.LINUX, reason="reads the threads' states from /proc")
def test_workers_sleep_when_idle_wake_for_a_step_and_exit_on_garbage_collection():
    before = set(threading.enumerate())
    model = make_model(2)
    (worker,) = set(threading.enumerate()) - before
    task = psutil.Process(worker.native_id)
    wait_until(lambda: task.status() == psutil.STATUS_SLEEPING)
    num_switches = task.num_ctx_switches().voluntary
    wait_until(lambda: len(model.run_step((0, 0, 300))) and task.num_ctx_switches().voluntary > num_switches)  # noqa: F821
    del model
    gc.collect()
    wait_until(lambda: not worker.is_alive())


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_runs_steps():
    model = make_model(3)
    batch = model.build_batch((0, 0, 50))
    expected = model.replay(batch).numpy().copy()
    child = os.fork()
    if not child:
        status = 1
        try:
            signal.alarm(60)
            status = 0 if np.array_equal(model.replay(batch).numpy(), expected) else 2
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(model.replay(batch).numpy(), expected)


def test_process_exits_cleanly_during_a_step():
    run_python("""
import threading
from tests.kernels.cpu.test_pool import make_model
model, started = make_model(3), threading.Event()
def work():
    batch = model.build_batch((0, 0, 600))
    while True:
        model.replay(batch)
        started.set()
threading.Thread(target=work, daemon=True).start()
started.wait()
""")
