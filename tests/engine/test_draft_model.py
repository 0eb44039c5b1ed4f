"""A draft model changes no reply. With the target's own weights, all its tokens must be accepted."""

import random
import threading
from collections import deque
from contextlib import nullcontext
from queue import SimpleQueue
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import toolkit as tk
from tests.engine.conftest import wait_until_idle
from tests.engine.scripted import EXTRACT, create_tiny_checkpoint, tiny_tokenizer
from tests.engine.simulated_pipeline import simulate_pipeline
from tests.engine.test_mixtures import (
    MAX_MODEL_LEN,
    SLIDING_WINDOW_CONFIG,
    create_engine,
    generate_random_request,
    get_comparable_fields,
    stream_concurrently,
)
from tests.engine.test_recurrent_state import HYBRID_CONFIG
from toolkit.engine import core, hardware, model_drafter
from toolkit.engine.model_runner import ModelRunner
from toolkit.errors import GrammarError, LoadError
from toolkit.models import get_kv_cache_groups
from toolkit.output.records import join_chunks

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONFIGS = [{}, SLIDING_WINDOW_CONFIG, HYBRID_CONFIG]
OPTIONS = {"temperature": 1, "seed": 1, "max_tokens": 60, "ignore_eos": True}


def force_draft_model(engine, max_result_count=None):
    """Make the model free. Returns a deque that receives whether each of its tokens was accepted."""
    engine.core.proposer.weight_read_cost_tokens = 64
    drafter, results = engine.core.proposer.model_drafter, deque(maxlen=max_result_count)
    drafter.cost_ratio.get_ratio = lambda is_compute_bound: 0
    record_result = drafter.acceptance.record_result

    def intercept_result(features, is_accepted):
        if features == model_drafter.OVERALL_CANDIDATE.features:
            results.append(is_accepted)
        else:
            record_result(features, is_accepted)

    drafter.acceptance.record_result = intercept_result
    return results


def assert_replies_are_unchanged(seed, is_overlapped):
    """Odd seeds draft with another architecture and another amount of padding."""
    rng, config, has_same_weights = random.Random(seed), CONFIGS[seed % 3], seed % 2 == 0
    cases = [generate_random_request(rng) for _ in range(12)]
    # `choices` are selected by their scores, and not token by token.
    cases = [case for case in cases if not (has_same_weights and "choices" in case[1])]
    draft = create_tiny_checkpoint(640 if has_same_weights else 608, **CONFIGS[(seed + seed % 2) % 3])
    limits = {
        "kv_cache_tokens": rng.choice([MAX_MODEL_LEN, 256]),
        "max_running": rng.choice([2, 5, 16]),
        "max_step_tokens": rng.choice([9, 33, 512]),
    }
    with simulate_pipeline() if is_overlapped else nullcontext():
        engine = create_engine(config, draft_model=draft, **limits)
    with engine, create_engine(config, drafts=False) as baseline_engine:
        engine.core.structured_output.use_eager_bitmask = is_overlapped
        results = force_draft_model(engine)
        chunks = stream_concurrently(engine, [engine.prepare(p, **options) for p, options in cases], rng)
        stats = wait_until_idle(engine)
        manager = engine.core.proposer.model_drafter.model.executor.kv_cache_manager
        assert manager.num_free_blocks == manager.num_blocks
        for index, (prompt, options) in enumerate(cases):
            output = baseline_engine.generate(prompt, **options)
            for reply in output if "n" in options else [output]:
                assert get_comparable_fields(join_chunks(chunks[index, reply.index])) == (
                    get_comparable_fields(reply)
                ), (limits, options)
    assert results and all(results) == has_same_weights
    return stats


def test_replies_are_unchanged_for_random_options(caplog):
    all_stats = [assert_replies_are_unchanged(seed, is_overlapped=seed in (2, 3)) for seed in range(6)]
    assert any(stats.preemptions for stats in all_stats) and not caplog.records


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6, 48))
@pytest.mark.parametrize("is_overlapped", [False, True])
def test_replies_are_unchanged_for_more_seeds(seed, is_overlapped, caplog):
    assert_replies_are_unchanged(seed, is_overlapped)
    assert not caplog.records


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_draft_model_saves_steps_on_other_backends(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    checkpoint = create_tiny_checkpoint(640, num_hidden_layers=1)
    settings = {"tokenizer": tiny_tokenizer(), "dtype": "float32", "max_model_len": 64, "max_running": 1}
    prompt, options = [5, 6, 7], OPTIONS | {"max_tokens": 6, "ignore_eos": False, "regex": "[a-z ]{99}"}
    with tk.Engine(
        checkpoint, backend=backend, draft_model=checkpoint, max_step_tokens=16, **settings
    ) as engine:
        force_draft_model(engine)
        reply = engine.generate(prompt, **options)
        assert engine.stats().steps <= 2
        engine.core.proposer.weight_read_cost_tokens = 0
        assert reply.token_ids == engine.generate(prompt, **options).token_ids


@pytest.mark.parametrize(
    ("cost_ratio", "is_accepted", "pays"), [(0.1, True, True), (1.5, True, False), (0.4, False, False)]
)
def test_draft_model_runs_only_where_it_pays(monkeypatch, cost_ratio, is_accepted, pays):
    clock, execute_model = SimpleNamespace(seconds=0), ModelRunner.execute_model

    def advance_clock(runner, *args):
        clock.seconds += 1 if runner is engine.core.model_runner else cost_ratio
        return execute_model(runner, *args)

    mock_time = SimpleNamespace(perf_counter=lambda: clock.seconds, monotonic=lambda: clock.seconds)
    for module in core, model_drafter:
        monkeypatch.setattr(module, "time", mock_time)
    monkeypatch.setattr(ModelRunner, "execute_model", advance_clock)
    with create_engine({}, draft_model=create_tiny_checkpoint(640)) as engine:
        drafter = engine.core.proposer.model_drafter
        if not is_accepted:
            generator = torch.Generator().manual_seed(0)
            engine.register_forward_hook(
                lambda _, logits: 100 * torch.rand(logits.shape, generator=generator)
            )
        drafter.cost_ratio = model_drafter.CostRatio(prior=0.1)
        for token_id in 1, 2:
            engine.generate([token_id], **OPTIONS)
        num_passes = drafter.num_passes
        assert num_passes
        engine.generate([3], **OPTIONS)
        assert (drafter.num_passes > num_passes + 30) if pays else (drafter.num_passes == num_passes)
        if not pays:
            monkeypatch.setattr(model_drafter, "RETRY_INTERVAL_STEPS", drafter._num_unused_steps + 1)
            engine.generate([4], **OPTIONS)
            assert drafter.num_passes > num_passes


def test_failed_pass_of_the_draft_model_fails_no_request(caplog):
    with create_engine({}, draft_model=create_tiny_checkpoint(640)) as engine:
        results = force_draft_model(engine)
        runner = engine.core.proposer.model_drafter.model.executor.runner
        with patch.object(runner, "execute_model", side_effect=OSError):
            reply = engine.generate(list(range(1, 50)), **OPTIONS)
        assert len(caplog.records) == 1 and not results
        assert engine.generate(list(range(1, 50)), **OPTIONS).token_ids == reply.token_ids
        assert results and all(results)


@pytest.mark.parametrize("method", ["is_token_allowed", "fill_bitmask"])
def test_matcher_error_during_a_pass_affects_no_other_sequence(method, caplog):
    def raise_error(*_):
        raise GrammarError("injected")

    with create_engine({}, draft_model=create_tiny_checkpoint(640)) as engine:
        model = engine.core.proposer.model_drafter.model
        sample_tokens, shared_pass_results = model.sample_tokens, []

        def sample_with_failing_matcher(builders):
            matchers = {builder: builder.matcher for builder in builders}
            methods = {"is_token_allowed": lambda _: False, "fill_bitmask": raise_error, method: raise_error}
            for builder, matcher in matchers.items():
                builder.matcher = matcher and SimpleNamespace(**methods)
            samples, token_count = sample_tokens(builders)
            for builder, matcher in matchers.items():
                builder.matcher = matcher
            if any(matchers.values()):
                shared_pass_results.extend(b in samples for b in builders if not b.matcher)
            return samples, token_count

        force_draft_model(engine)
        model.sample_tokens = sample_with_failing_matcher
        constrained = OPTIONS | {"ignore_eos": False, "regex": "[a-z ]{999}"}
        outputs, are_submitted = SimpleQueue(), threading.Event()
        engine.register_forward_hook(lambda _, logits: are_submitted.wait() and logits)
        engine.submit(engine.prepare([1], **constrained), outputs.put, stream=False)
        engine.submit(engine.prepare([2], **OPTIONS), outputs.put, stream=False)
        are_submitted.set()
        assert [outputs.get().finish_reason for _ in range(2)] == ["length"] * 2
    assert shared_pass_results and all(shared_pass_results) and not caplog.records


def test_sequence_continues_past_the_context_of_the_draft_model(caplog):
    draft = create_tiny_checkpoint(640, max_position_embeddings=32)
    with create_engine({}, draft_model=draft) as engine:
        results = force_draft_model(engine)
        assert len(engine.generate([1], **OPTIONS).token_ids) == OPTIONS["max_tokens"]
        assert 20 < len(results) <= 32 and not caplog.records


def test_both_models_and_their_caches_fit_the_free_memory(monkeypatch):
    checkpoints = [create_tiny_checkpoint(640, num_hidden_layers=count) for count in (6, 2)]

    def get_cache_sizes(free_bytes, **settings):
        monkeypatch.setattr(hardware, "get_free_memory", lambda *_: free_bytes)
        with tk.Engine(checkpoints[0], tokenizer=tiny_tokenizer(), backend="torch", **settings) as engine:
            drafter, counts = engine.core.proposer.model_drafter, [engine.stats().blocks]
            counts += [drafter.model.executor.kv_cache_manager.num_blocks] if drafter else []
            groups = [get_kv_cache_groups(checkpoint.config)[0] for checkpoint in checkpoints]
            sizes = [
                n * g.get_block_bytes(engine.kernels.dtype) for n, g in zip(counts, groups, strict=False)
            ]
            return counts, sum(sizes)

    (count, draft_count), total_bytes = get_cache_sizes(2**26, draft_model=checkpoints[1])
    assert abs(count - draft_count) <= 1 and total_bytes < get_cache_sizes(2**26)[1]
    assert get_cache_sizes(3 * 2**20)
    with pytest.raises(LoadError, match="Out of memory: the model and draft_model need"):
        get_cache_sizes(3 * 2**20, draft_model=checkpoints[1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"draft_model": "openai-community/gpt2"}, "draft_model cannot be used"),
        ({"draft_model": SMOLLM2}, r"vocabulary differs from the model's: id 1 is '<\|im_start\|>'"),
        ({"draft_model": create_tiny_checkpoint(500)}, "its vocab_size is 500, but the tokenizer has 600"),
        ({"draft_model": 3}, "draft_model cannot be used: .*not int"),
        ({"draft_model": SMOLLM2, "drafts": False}, "no effect with drafts=False"),
        ({"draft_model": SMOLLM2, "backend": "transformers"}, "needs the cpu, triton or torch backend"),
    ],
)
def test_unusable_draft_model_is_rejected(settings, message):
    with pytest.raises(LoadError, match=message):
        tk.Engine(create_tiny_checkpoint(640), tokenizer=tiny_tokenizer(), **settings)


def test_smollm2_135m_drafts_for_360m():
    large, messages = "HuggingFaceTB/SmolLM2-360M-Instruct", EXTRACT["paragraphs"][0][:80]
    cases = [{"temperature": 0.7, "seed": 3}, {"temperature": 0, "json_schema": EXTRACT["schema"]}]
    with tk.Engine(large, draft_model=SMOLLM2, kv_cache_tokens=512) as engine:
        results = force_draft_model(engine)
        engine.core.proposer.weight_read_cost_tokens = 8
        replies = [engine.chat(messages, max_tokens=20, **options) for options in cases]
        engine.core.proposer.weight_read_cost_tokens = 0
        for reply, options in zip(replies, cases, strict=True):
            assert engine.chat(messages, max_tokens=20, **options).token_ids == reply.token_ids
    assert sum(results) > 0.4 * len(results) > 0
