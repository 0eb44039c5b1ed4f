"""Batch invariance: requests with random options give the same output under load as they do unbatched."""

import random
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from queue import SimpleQueue
from unittest.mock import patch

import pytest

import toolkit as tk
from tests.engine.conftest import wait_until_idle
from tests.engine.scripted import EXTRACT, create_tiny_checkpoint, tiny_tokenizer
from tests.engine.simulated_pipeline import simulate_pipeline
from tests.kernels.cpu.toy import enable_sketch
from toolkit.engine import request_handle
from toolkit.grammar.budget import GrammarBudget
from toolkit.output.records import join_chunks

MAX_MODEL_LEN = 160
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "tags": {"type": "array", "items": {"enum": ["b", "é🦜"]}, "maxItems": 3},
        "ok": {"type": "boolean"},
    },
    "required": ["name", "tags", "ok"],
    "additionalProperties": False,
}
SLIDING_WINDOW_CONFIG = {
    "model_type": "qwen3",
    "use_sliding_window": True,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"],
}
CONSTRAINTS = [
    {"json_schema": SCHEMA},
    {"choices": ["the only choice"]},
    {"choices": ["the", "the one and only", "those 🦜"]},
    {"regex": r"(the (cat|dog), )+"},
    {"regex": r"[a-z ]{0,40}"},
]
OPTION_VALUES = {
    "temperature": [0, 0, 0.05, 2],
    "top_k": [1, 5],
    "top_p": [0.5],
    "min_p": [0.3],
    "repetition_penalty": [0.5, 1.3],
    "presence_penalty": [-2, 1],
    "frequency_penalty": [-1, 0.5],
    "logit_bias": [{0: 3}, {0: 100}, {70: 5, 300: -100, 610: 100}],
    "n": [2, 3],
    "stop": [["e"], ["the d", ", t"]],
    "include_stop_str_in_output": [True],
    "stop_token_ids": [[70], [299, 300]],
    "logprobs": [0, 3],
    "prompt_logprobs": [0, 2],
    "logprobs_mode": ["processed"],
    "fast_forward": [False],
    "grammar_backend": ["xgrammar"],
}
# These may contradict a constraint.
UNCONSTRAINED_OPTIONS = {
    "bad_words": ["e", "the", " a t"],
    "allowed_token_ids": list(range(0, 400, 7)),
    "logits_processors": [lambda output_ids, logits: logits.roll(sum(output_ids))],
}


def generate_random_request(rng):
    paragraph_ids = tiny_tokenizer().encode(rng.choice(EXTRACT["paragraphs"][:2]))
    prompt = (paragraph_ids[: rng.choice([5, 70])] * 20)[: rng.choice([1, 2, 20, 31, 32, 33, 50, 64, 65, 90])]
    options = {name: rng.choice(values) for name, values in OPTION_VALUES.items() if rng.random() < 0.3}
    options |= {"seed": rng.randrange(100), "max_tokens": rng.choice([0, 1, 7, 40, 70])}
    if rng.random() < 0.2:
        options["min_tokens"] = rng.randint(0, options["max_tokens"])
    if rng.random() < 0.2:
        options |= {"reasoning_parser": "think", "thinking_budget": rng.choice([0, 5])}
        prompt += tiny_tokenizer().encode("<think>")[: MAX_MODEL_LEN - 70 - len(prompt)]
    elif rng.random() < 0.3:
        for bit, (name, value) in enumerate(UNCONSTRAINED_OPTIONS.items()):
            if options["seed"] >> bit & 1:
                options[name] = value
        return prompt, options | {"ignore_eos": True}
    return prompt, options | (rng.choice(CONSTRAINTS) if rng.random() < 0.6 else {})


def create_engine(config, **engine_kwargs):
    checkpoint = create_tiny_checkpoint(640, **config)  # vocab_size exceeds the tokenizer's size
    return tk.Engine(
        checkpoint, tokenizer=tiny_tokenizer(), backend="cpu", max_model_len=MAX_MODEL_LEN, **engine_kwargs
    )


def stream_concurrently(engine, requests, rng):
    """Return each sequence's chunks. Every request has a duplicate that is cancelled at a random point."""
    output_queue = SimpleQueue()
    duplicate_handles = []
    for request_index, request in enumerate(requests):
        duplicate_handles.append(engine.submit(request, lambda item: None))
        engine.submit(
            request,
            partial(lambda request_index, item: output_queue.put((request_index, item)), request_index),
            stream=True,
        )
    rng.shuffle(duplicate_handles)
    chunks, num_unfinished = defaultdict(list), sum(request.options.n for request in requests)
    while num_unfinished:
        request_index, chunk = output_queue.get(timeout=60)
        assert not isinstance(chunk, Exception), (chunk, requests[request_index].options)
        chunks[request_index, chunk.index].append(chunk)
        num_unfinished -= chunk.finish_reason is not None
        if duplicate_handles and rng.random() < 0.2:
            duplicate_handles.pop().cancel()
    return chunks


def get_comparable_fields(reply):
    finish_fields = reply.finish_reason, reply.stop_reason, reply.error
    return reply.text, reply.reasoning, reply.tokens, reply.prompt_tokens, reply.parsed, finish_fields


class RandomlySlowBudget(GrammarBudget):
    """Moves a request's grammar work between the engine's thread and a worker thread at any point."""

    is_slow = property(
        lambda self: self._is_slow or random.random() < 0.3,
        lambda self, value: setattr(self, "_is_slow", value),
    )


def assert_batch_invariance(seed, is_overlapped=False):
    rng = random.Random(seed)
    cases = [generate_random_request(rng) for _ in range(16)]
    limits = {
        "kv_cache_tokens": rng.choice([MAX_MODEL_LEN, 256]),
        "max_running": rng.choice([2, 5, 16]),
        "max_step_tokens": rng.choice([3, 33, 512]),
    }
    config = SLIDING_WINDOW_CONFIG if seed % 3 == 2 else {}
    with simulate_pipeline() if is_overlapped else nullcontext(), pytest.MonkeyPatch.context() as monkeypatch:
        enable_sketch(monkeypatch)
        batched_engine = create_engine(config, **limits)
    with batched_engine, create_engine(config, drafts=False) as baseline_engine:
        baseline_engine.register_forward_hook(lambda step, logits: None)  # so that it computes all logits
        core = batched_engine.core
        core.structured_output.use_eager_bitmask = is_overlapped or seed % 2 == 1  # as on a GPU
        core.proposer.weight_read_cost_tokens = 64  # speculate even on a full batch
        if is_overlapped and seed % 2:  # as in a large batch
            core.structured_output.max_eager_batch_size = core.proposer.weight_read_cost_tokens = 0
        with patch.object(
            request_handle, "GrammarBudget", RandomlySlowBudget if seed % 4 > 1 else GrammarBudget
        ):
            chunks = stream_concurrently(
                batched_engine, [batched_engine.prepare(p, **options) for p, options in cases], rng
            )
        stats = wait_until_idle(batched_engine)
        for request_index, (prompt, options) in enumerate(cases):
            baseline_engine.core.scheduler.kv_cache_manager.reset_prefix_cache()
            baseline_output = baseline_engine.generate(prompt, **options)
            for reply in baseline_output if "n" in options else [baseline_output]:
                batched_reply = join_chunks(chunks[request_index, reply.index])
                assert get_comparable_fields(batched_reply) == get_comparable_fields(reply), (limits, options)
                # xgrammar's bitmask allows control characters in a string that has a maxLength.
                assert reply.finish_reason != "invalid" or "grammar_backend" in options, reply.error
                assert len(reply.tokens) <= options["max_tokens"]
                assert all((token.logprob is not None) == ("logprobs" in options) for token in reply.tokens)
    return stats


@pytest.mark.parametrize("is_overlapped", [False, True])
def test_batched_output_equals_unbatched_output_for_random_options(is_overlapped):
    stats_by_seed = [assert_batch_invariance(seed, is_overlapped) for seed in range(8)]
    assert any(stats.preemptions for stats in stats_by_seed)
    assert all(stats.cached_tokens and stats.forced_tokens for stats in stats_by_seed)


@pytest.mark.parametrize("config", [{}, SLIDING_WINDOW_CONFIG])
def test_logprobs_after_a_partial_block_hit_equal_those_without_it(config):
    options = {"max_tokens": 9, "temperature": 0, "logprobs": 5, "ignore_eos": True}
    with create_engine(config) as engine, create_engine(config) as baseline_engine:
        first = engine.generate(list(range(1, 71)), **options)
        history = [*first.prompt_ids, *first.token_ids]
        for shared_length in 1, 17, 33, 63, 69, 75:
            prompt, num_cached_before = [*history[:shared_length], 99, 98], engine.stats().cached_tokens
            baseline_engine.core.scheduler.kv_cache_manager.reset_prefix_cache()
            assert (
                engine.generate(prompt, **options).tokens
                == baseline_engine.generate(prompt, **options).tokens
            )
            assert engine.stats().cached_tokens - num_cached_before == shared_length


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8, 96))
@pytest.mark.parametrize("is_overlapped", [False, True])
def test_batch_invariance_for_more_seeds(seed, is_overlapped):
    assert_batch_invariance(seed, is_overlapped)
