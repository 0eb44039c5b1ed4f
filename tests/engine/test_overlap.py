"""Overlapped steps: the next forward pass is launched before the host reads the previous one's tokens."""

import threading

import pytest
import torch

from tests.engine.conftest import wait_until_idle
from tests.engine.simulated_pipeline import simulate_pipeline
from tests.engine.test_mixtures import SCHEMA, create_engine
from toolkit.engine.options import MAX_LOGPROBS
from toolkit.errors import EngineError
from toolkit.grammar.grammar_state import StopMatcher
from toolkit_kernels.pipelining import MAX_NUM_LOGPROBS

PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": -0.3, "min_tokens": 5, "logit_bias": {70: 2}}


@pytest.fixture(scope="module")
def baseline_engine():
    with create_engine({}, drafts=False) as engine:
        yield engine


@pytest.fixture
def engine():
    with simulate_pipeline() as pipelines, create_engine({}) as engine:
        engine.core.structured_output.use_eager_bitmask = True
        engine.core.proposer.weight_read_cost_tokens = 0
        engine.events = pipelines[0].events
        yield engine


@pytest.mark.parametrize("options", [{}, PENALTIES, {"logprobs": 2}, {"allowed_token_ids": [5, 6, 7]}])
def test_each_step_is_launched_before_the_previous_one_is_read(engine, baseline_engine, options):
    options = options | {"max_tokens": 12, "seed": 1, "ignore_eos": True}
    assert engine.generate("the", **options).tokens == baseline_engine.generate("the", **options).tokens
    overlapped = [event for step in range(2, 13) for event in [("forward", step, 1), ("wait", step - 1)]]
    assert engine.events == [("forward", 1, 0), *overlapped, ("wait", 12)]


def test_small_constrained_batch_waits_so_that_forced_tokens_cost_no_step(engine, baseline_engine):
    steps_before = baseline_engine.stats().steps
    expected = baseline_engine.generate("the", json_schema=SCHEMA, seed=1)
    assert engine.generate("the", json_schema=SCHEMA, seed=1).tokens == expected.tokens
    assert engine.stats().steps == baseline_engine.stats().steps - steps_before


def test_large_constrained_batch_overlaps_and_fills_fewer_bitmasks(engine, baseline_engine, monkeypatch):
    options = {"regex": r'[^"]*', "max_tokens": 20, "seed": 1, "n": 8}
    expected = baseline_engine.generate("the", **options)
    fill_bitmask, calls = StopMatcher.fill_bitmask, []
    monkeypatch.setattr(StopMatcher, "fill_bitmask", lambda *args: calls.append(fill_bitmask(*args)))
    engine.core.structured_output.max_eager_batch_size = 0
    replies = engine.generate("the", **options)
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in expected]
    assert 0 < len(calls) < sum(len(reply.tokens) for reply in replies)
    assert sum(event[2] for event in engine.events if event[0] == "forward") > 8 * 10


@pytest.mark.parametrize("options", [{}, PENALTIES])
def test_greedy_sequence_takes_an_allowed_candidate_without_a_bitmask(
    engine, baseline_engine, monkeypatch, options
):
    options = options | {"regex": r"[a-m ]{60}", "temperature": 0}
    fill_bitmask, calls = StopMatcher.fill_bitmask, []
    monkeypatch.setattr(StopMatcher, "fill_bitmask", lambda *args: calls.append(fill_bitmask(*args)))
    expected = baseline_engine.generate("the", **options)
    num_rejections = len(calls)
    calls.clear()
    engine.core.structured_output.max_eager_batch_size = 0
    assert engine.generate("the", **options).tokens == expected.tokens
    assert len(calls) < num_rejections / 2


def test_bitmasks_are_filled_on_several_threads(engine, baseline_engine, monkeypatch):
    def run_requests(engine):
        options = {"json_schema": SCHEMA, "top_p": 0.9, "max_tokens": 30}
        replies = engine.run([engine.prepare("the", seed=seed, **options) for seed in range(40)])
        return [reply.tokens for reply in replies]

    expected, fill_bitmask, thread_names = run_requests(baseline_engine), StopMatcher.fill_bitmask, set()
    pool_event = threading.Event()

    def fill_after_pool_thread_starts(matcher, mask):
        thread_names.add(name := threading.current_thread().name.partition("_")[0])
        if name == "tokenglass-bitmask":
            pool_event.set()
        pool_event.wait(0.01)
        fill_bitmask(matcher, mask)

    monkeypatch.setattr(StopMatcher, "fill_bitmask", fill_after_pool_thread_starts)
    engine.core.structured_output.bitmask_builder.filler.max_threads = 2
    assert run_requests(engine) == expected
    assert {"tokenglass-engine", "tokenglass-bitmask"} <= thread_names


def test_predictable_text_leaves_the_overlap_for_drafts_even_with_penalties(engine):
    engine.core.proposer.weight_read_cost_tokens = 64
    script = engine.tokenizer.encode(" works in the sales department at home." * 20)[:120]

    def follow_script(scheduler_output, logits):
        for row, (_, position) in enumerate(scheduler_output.iter_logits_rows()):
            logits[row, script[position]] = 100

    engine.core.position_hooks[0] = follow_script
    reply = engine.generate(script[:1], frequency_penalty=0.01, max_tokens=100, temperature=0)
    assert reply.token_ids == script[1:101]
    assert engine.stats().steps < 60


def test_failed_forward_pass_keeps_the_engine_usable(engine, baseline_engine):
    def fail_third_step(scheduler_output, logits):
        if engine.stats().steps == 3:
            raise RuntimeError("injected")

    engine.core.position_hooks[0] = fail_third_step
    with pytest.raises(EngineError, match="injected"):
        engine.generate("the", max_tokens=9, ignore_eos=True)
    options = {"max_tokens": 9, "seed": 2}
    assert engine.generate("the", **options).tokens == baseline_engine.generate("the", **options).tokens
    stats = wait_until_idle(engine)
    assert stats.free_blocks == stats.blocks


def test_non_finite_logits_are_reported_after_the_next_launch(engine):
    engine.core.position_hooks[0] = lambda scheduler_output, logits: torch.full_like(logits, torch.nan)
    with pytest.raises(EngineError, match="not finite"):
        engine.generate("the", max_tokens=9)


def test_sampler_output_holds_the_most_logprobs_that_a_request_may_ask_for():
    assert MAX_NUM_LOGPROBS == MAX_LOGPROBS
