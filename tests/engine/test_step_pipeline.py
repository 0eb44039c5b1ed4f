"""The boundaries between the stages of a step, and the settings and options that reach them."""

import asyncio
import copy
import threading
from dataclasses import fields
from queue import SimpleQueue
from unittest.mock import Mock

import pytest

import toolkit as tk
from tests.engine.conftest import wait_until_idle
from toolkit.engine import choice_scoring, request_handle
from toolkit.engine import core as core_module
from toolkit.engine.config import EngineKwargs
from toolkit.engine.options import OptionKwargs
from toolkit.engine.serial_executor import SerialExecutor
from toolkit.errors import EngineError
from toolkit.grammar.budget import GrammarBudget

TIMEOUT_SECONDS = 60


def snapshot_sequences(scheduler):
    def snapshot(sequence):
        state = vars(sequence) | {"logit_adjustments": getattr(sequence.logit_adjustments, "entries", None)}
        return {name: copy.deepcopy(value) for name, value in state.items() if name != "request"}

    return {sequence: snapshot(sequence) for sequence in [*scheduler.running, *scheduler.waiting]}


@pytest.mark.parametrize("use_eager_bitmask", [False, True])
def test_only_the_scheduler_modifies_a_sequence(fresh_engine, monkeypatch, use_eager_bitmask):
    core, called_stages, modifying_stages = fresh_engine.core, set(), set()
    core.structured_output.use_eager_bitmask = use_eager_bitmask

    def observe_stage(owner, name):
        stage = getattr(owner, name)

        def call_stage(*args):
            before, result = snapshot_sequences(core.scheduler), stage(*args)
            called_stages.add(name)
            if snapshot_sequences(core.scheduler) != before:
                modifying_stages.add(name)
            return result

        monkeypatch.setattr(owner, name, call_stage)

    stages = {
        "schedule": core.scheduler,
        "_create_builders": core.proposer,
        "execute_model": core.model_runner,
        "build_bitmask": core.structured_output,
        "build_sampling_batch": core_module,
        "sample_tokens": core.sampler,
        "verify_tokens": core.structured_output,
        "update_from_output": core.scheduler,
        "process_outputs": core.output_processor,
    }
    for name, owner in stages.items():
        observe_stage(owner, name)
    options = [{"regex": "(the (cat|dog), )+", "logprobs": 1}, {"presence_penalty": 1, "stop": "e"}, {}]
    fresh_engine.run(
        [fresh_engine.prepare("the cat, the cat, ", max_tokens=12, seed=0, **option) for option in options]
    )
    assert called_stages == set(stages)
    assert modifying_stages == {"schedule", "update_from_output"}


class AlwaysSlowBudget(GrammarBudget):
    is_slow = property(lambda self: True, lambda self, value: None)


def test_other_requests_run_while_a_matcher_blocks_and_cancellation_reaches_its_budget(
    fresh_engine, monkeypatch
):
    request, outputs = fresh_engine.prepare("a", regex="[a-z]{50}", n=128), SimpleQueue()
    is_blocked, may_continue, thread_names = threading.Event(), threading.Event(), set()

    def block_matcher(matcher, bitmask):
        thread_names.add(threading.current_thread().name)
        is_blocked.set()
        assert may_continue.wait(TIMEOUT_SECONDS)

    monkeypatch.setattr(type(request.output_grammar.matcher()), "fill_bitmask", block_matcher)
    with monkeypatch.context() as patch:
        patch.setattr(request_handle, "GrammarBudget", AlwaysSlowBudget)
        handle = fresh_engine.submit(request, outputs.put)
    assert is_blocked.wait(TIMEOUT_SECONDS)
    assert len(fresh_engine.generate("a", max_tokens=20, ignore_eos=True).tokens) == 20
    assert fresh_engine.generate("a", choices=["yes"]).text == "yes"
    assert len(thread_names) == 1 and "tokenglass-engine" not in thread_names

    handle.cancel()
    wait_until_idle(fresh_engine)
    assert handle.grammar_budget.is_cancelled
    may_continue.set()
    assert fresh_engine.generate("a", max_tokens=1).finish_reason and outputs.empty()


def test_blocked_validation_of_one_request_delays_no_other(fresh_engine, monkeypatch):
    request, outputs = fresh_engine.prepare("a", choices=["blocked"], n=128), SimpleQueue()
    is_blocked, may_continue = threading.Event(), threading.Event()

    def block_validation(*args):
        is_blocked.set()
        assert may_continue.wait(TIMEOUT_SECONDS)

    monkeypatch.setattr(request.output_grammar, "parse", block_validation)
    fresh_engine.submit(request, outputs.put)
    assert is_blocked.wait(TIMEOUT_SECONDS)
    assert fresh_engine.generate("a", choices=["yes"]).text == "yes" and outputs.empty()
    may_continue.set()
    assert {outputs.get(timeout=TIMEOUT_SECONDS).index for _ in range(128)} == set(range(128))


@pytest.mark.parametrize("target", ["matcher", "choice search"])
def test_exception_in_one_requests_setup_fails_only_that_request(fresh_engine, monkeypatch, target):
    request, outputs = fresh_engine.prepare("a", choices=["b", "c d"]), SimpleQueue()
    owner, name = (
        (request.output_grammar, "matcher") if target == "matcher" else (choice_scoring, "ChoiceSearch")
    )
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        fresh_engine.submit(fresh_engine.prepare("a", max_tokens=1), outputs.put)
        fresh_engine.run([request])
    assert outputs.get(timeout=TIMEOUT_SECONDS).finish_reason and not fresh_engine.closed


def test_callback_that_raises_a_base_exception_cancels_only_its_request(fresh_engine):
    fresh_engine.submit(fresh_engine.prepare("a", max_tokens=1), Mock(side_effect=asyncio.CancelledError))
    assert len(fresh_engine.generate("a", max_tokens=3, ignore_eos=True).tokens) == 3


def test_close_during_validation_sends_one_error_and_cancels_the_budget(fresh_engine, monkeypatch):
    request, outputs = fresh_engine.prepare("a", choices=["closed"]), SimpleQueue()
    is_blocked, may_continue = threading.Event(), threading.Event()
    monkeypatch.setattr(
        request.output_grammar, "parse", lambda *_: is_blocked.set() or may_continue.wait(TIMEOUT_SECONDS)
    )
    handle = fresh_engine.submit(request, outputs.put)
    assert is_blocked.wait(TIMEOUT_SECONDS)
    fresh_engine.close()
    assert isinstance(outputs.get_nowait(), EngineError) and handle.grammar_budget.is_cancelled
    may_continue.set()


def test_task_runs_once_if_the_pool_queues_it_and_raises():
    calls, pool = [], Mock(**{"submit.side_effect": RuntimeError("can't start new thread")})
    SerialExecutor(pool).submit(lambda: calls.append(1))
    run_tasks, *args = pool.submit.call_args.args
    run_tasks(*args)
    assert calls == [1]


def test_typed_keywords_match_the_options_and_the_engine_config():
    assert {*OptionKwargs.__annotations__, "n"} == set(tk.Options.model_fields)
    assert list(EngineKwargs.__annotations__) == [setting.name for setting in fields(tk.EngineConfig)]
