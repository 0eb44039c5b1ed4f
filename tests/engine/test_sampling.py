"""Sampling options, compared with their definitions applied to the model's raw logits."""

from collections import Counter

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import toolkit as tk
from tests.engine.scripted import create_scripted_engine, create_tiny_checkpoint
from tests.tokens.real import load_real_tokenizer

PROMPT = "My favourite colour is"


@pytest.mark.parametrize(
    ("options", "warper"),
    [
        ({"top_k": 4}, TopKLogitsWarper(4)),
        ({"top_p": 0.6}, TopPLogitsWarper(0.6)),
        ({"min_p": 0.3}, MinPLogitsWarper(0.3)),
    ],
)
def test_sample_distribution_matches_transformers_logits_warpers(engine, options, warper):
    ids = engine.tokenizer.encode(PROMPT)
    logits = torch.from_numpy(engine.logits(ids)[-1:])
    expected = warper(None, TemperatureLogitsWarper(0.7)(None, logits))[0].softmax(-1)
    replies = engine.generate(
        ids, temperature=0.7, max_tokens=1, n=100, seed=1, logprobs=20, logprobs_mode="processed", **options
    )
    reported = {token.id: np.exp(token.logprob) for token in replies[0].tokens[0].top}
    candidate_ids = expected.nonzero()[:, 0].tolist()
    assert reported == pytest.approx({token: expected[token].item() for token in candidate_ids}, abs=1e-2)
    counts = Counter(reply.token_ids[0] for reply in replies)
    assert set(counts) <= set(candidate_ids)
    for token, probability in reported.items():
        assert abs(counts[token] - 100 * probability) < 4 * (100 * probability * (1 - probability)) ** 0.5 + 1


def test_presence_and_frequency_penalties_count_only_output_tokens(fresh_engine):
    prompt = [5000, 5001, 5000]
    bias = {5000: 30, 5001: 30}
    reply = fresh_engine.generate(
        prompt, temperature=0, max_tokens=12, presence_penalty=1.5, frequency_penalty=2, logit_bias=bias
    )
    rows = fresh_engine.logits(prompt + reply.token_ids, start=len(prompt) - 1)
    for step, (token, row) in enumerate(zip(reply.token_ids, rows, strict=False)):
        row[list(bias)] += 30
        for previous_id, count in Counter(reply.token_ids[:step]).items():
            row[previous_id] -= 1.5 + 2 * count
        assert token == row.argmax()
    assert set(reply.token_ids) == set(bias)


def test_seed_is_reproducible_and_parallel_samples_differ(fresh_engine):
    def sample_token_ids(**options):
        return [tuple(reply.token_ids) for reply in fresh_engine.generate("a", n=3, max_tokens=5, **options)]

    assert sample_token_ids(seed=0) == sample_token_ids(seed=0)
    samples = [sample for seed in (0, 1, -1, None, None) for sample in sample_token_ids(seed=seed)]
    assert len(set(samples)) == 15
    assert tuple(fresh_engine.generate("a", max_tokens=5, seed=0).token_ids) == sample_token_ids(seed=0)[0]


@pytest.mark.parametrize("temperature", [0, 1])
def test_lazy_and_eager_bitmasks_sample_the_same_tokens(fresh_engine, temperature):
    options = {"regex": r"[a-m ]{5,40}\.", "temperature": temperature, "seed": 4, "n": 4}
    lazy_replies = fresh_engine.generate("a", **options)
    fresh_engine.core.structured_output.use_eager_bitmask = True
    eager_replies = fresh_engine.generate("a", **options)
    assert [reply.token_ids for reply in eager_replies] == [reply.token_ids for reply in lazy_replies]


def test_forced_tokens_report_raw_model_logprobs(engine):
    reply = engine.chat("Say it.", choices=["north south east"], logprobs=2)
    rows = torch.from_numpy(engine.logits(reply.prompt_ids + reply.token_ids)).log_softmax(-1)
    expected = [rows[len(reply.prompt_ids) - 1 + i, token].item() for i, token in enumerate(reply.token_ids)]
    assert [token.logprob for token in reply.tokens] == pytest.approx(expected, abs=1e-3)
    assert all(token.forced and len(token.top) == 2 for token in reply.tokens)
    assert (reply.tokens[-1].name, reply.tokens[-1].bytes) == ("<|im_end|>", b"")


@pytest.mark.parametrize("fast_forward", [True, False])
def test_processed_logprobs_exclude_masked_tokens(fresh_engine, fast_forward):
    reply = fresh_engine.generate(
        "a", regex="[xy]", logprobs=5, logprobs_mode="processed", fast_forward=fast_forward
    )
    letter_token, eos_token = reply.tokens
    assert {token.name for token in letter_token.top} == {"x", "y"}
    assert sum(np.exp(token.logprob) for token in letter_token.top) == pytest.approx(1)
    assert (eos_token.logprob, [token.id for token in eos_token.top]) == (0, [eos_token.id])


def test_jump_forward_decoding_needs_no_step_for_a_fully_forced_output(fresh_engine):
    reply = fresh_engine.generate("a", choices=["one two three four five"])
    assert (reply.text, reply.finish_reason, fresh_engine.stats().steps) == (
        "one two three four five",
        "stop",
        0,
    )
    sampled = fresh_engine.generate("a", choices=["one two three four five"], fast_forward=False)
    assert sampled.token_ids == reply.token_ids
    assert not any(token.forced for token in sampled.tokens)


def test_max_tokens_truncates_forced_tokens_with_finish_reason_length(fresh_engine):
    reply = fresh_engine.generate("a", choices=["one two three four five"], max_tokens=2, logprobs=0)
    assert (reply.text, reply.finish_reason, reply.parsed) == ("one two", "length", None)


def test_stop_conditions_set_finish_reason_and_stop_reason():
    tokenizer = load_real_tokenizer("smollm2")
    (stop_token_id,) = tokenizer.encode(" two")
    with create_scripted_engine(tokenizer, "one two three") as engine:

        def generate_until_finished(**options):
            reply = engine.generate("Count:", temperature=0, **options)
            return reply.text, reply.finish_reason, reply.stop_reason

        assert generate_until_finished() == ("one two three", "stop", None)
        assert generate_until_finished(max_tokens=2) == ("one two", "length", None)
        assert generate_until_finished(max_tokens=0) == ("", "length", None)
        assert generate_until_finished(stop="wo t") == ("one t", "stop", "wo t")
        assert generate_until_finished(stop="wo t", include_stop_str_in_output=True) == (
            "one two t",
            "stop",
            "wo t",
        )
        assert generate_until_finished(stop="one", min_tokens=2) == ("one two three", "stop", None)
        assert generate_until_finished(stop_token_ids=[stop_token_id]) == ("one", "stop", stop_token_id)
        assert generate_until_finished(ignore_eos=True, max_tokens=6) == ("one two three", "length", None)


def test_vocabulary_padding_ids_are_never_sampled():
    tokenizer = load_real_tokenizer("smollm2")
    with tk.Engine(
        create_tiny_checkpoint(2 * len(tokenizer)), tokenizer=tokenizer, kv_cache_tokens=256
    ) as engine:
        assert max(engine.generate("a", max_tokens=40, ignore_eos=True, seed=0).token_ids) < len(tokenizer)
