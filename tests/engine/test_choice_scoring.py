"""`choices` selects by the probability of the whole choice. The oracles are transformers and brute force."""

import random
from collections import Counter
from itertools import product
from queue import SimpleQueue
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import toolkit as tk
from tests.engine.conftest import wait_until_idle
from tests.engine.scripted import (
    chat_streamed_and_unstreamed,
    create_scripted_engine,
    create_tiny_checkpoint,
    tiny_tokenizer,
)
from tests.support import SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit.engine import choice_search

CITIES = ["Paris", "The Hague", "Rome", "The Vatican", "Lyon"]
QUESTION = "What is the capital of France?"


def create_engine(**engine_kwargs):
    tokenizer = tiny_tokenizer()
    engine_kwargs = {"kv_cache_tokens": 2048, "dtype": "float32"} | engine_kwargs
    return tk.Engine(create_tiny_checkpoint(len(tokenizer)), tokenizer=tokenizer, **engine_kwargs)


@pytest.fixture(scope="module")
def shared_engine():
    with create_engine() as engine:
        yield engine


def compute_choice_logprobs(engine, prompt_ids, choices):
    """Brute force: one full forward pass for each choice."""
    total_logprobs = []
    for choice in choices:
        token_ids = [*engine.tokenizer.encode_continuation(choice), engine.tokenizer.eos_ids[0]]
        logits = torch.from_numpy(engine.logits(prompt_ids + token_ids[:-1], len(prompt_ids) - 1))
        total_logprobs.append(logits.log_softmax(1)[range(len(token_ids)), token_ids].sum().item())
    return np.array(total_logprobs)


def generate_random_choices(rng, choice_count):
    """Few distinct words, so that choices share prefixes and are prefixes of each other."""
    words = ["a", " the", " works", "Z", " in"]
    return sorted({"".join(rng.choices(words, k=rng.randint(1, 4))) for _ in range(choice_count)})


def test_greedy_choice_is_transformers_most_probable_and_costs_one_extra_step(engine):
    steps_before = engine.stats().steps
    reply = engine.chat(QUESTION, choices=CITIES, temperature=0)
    assert engine.stats().steps - steps_before == 2
    model, total_logprobs = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32), {}
    for city in CITIES:
        token_ids = [*engine.tokenizer.encode_continuation(city), engine.tokenizer.eos_ids[0]]
        with torch.inference_mode():
            logits = model(torch.tensor([reply.prompt_ids + token_ids[:-1]])).logits[0, -len(token_ids) :]
        total_logprobs[city] = logits.log_softmax(1)[range(len(token_ids)), token_ids].sum().item()
    assert (reply.text, reply.parsed, reply.finish_reason) == ("Paris", "Paris", "stop")
    assert max(total_logprobs, key=total_logprobs.get) == "Paris"

    with_logprobs = engine.chat(QUESTION, choices=CITIES, temperature=0, logprobs=1)
    assert sum(token.logprob for token in with_logprobs.tokens) == pytest.approx(
        total_logprobs["Paris"], abs=0.1
    )
    assert engine.chat(QUESTION, choices=CITIES, temperature=0, fast_forward=False).text.startswith("The")


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_pruned_search_equals_brute_force(backend):
    """Prompt lengths on both sides of a block boundary, in a cache so small that prefixes are evicted."""
    rng = random.Random(0)
    with create_engine(backend=backend, kv_cache_tokens=128, max_running=3) as engine:
        prompts = [rng.choices(range(1, 600), k=length) for length in (1, 5, 31, 32, 33, 64, 70)]
        choice_lists = [
            generate_random_choices(rng, choice_count) for choice_count in (3, 5, 40, 8, 60, 4, 20)
        ]
        cases = list(zip(prompts, choice_lists, strict=True))
        replies = engine.run(engine.prepare(ids, choices=choices, temperature=0) for ids, choices in cases)
        for (prompt_ids, choices), reply in zip(cases, replies, strict=True):
            assert reply.text == choices[compute_choice_logprobs(engine, prompt_ids, choices).argmax()]
        wait_until_idle(engine)


@pytest.mark.parametrize("options", [{}, {"top_k": 2}, {"top_p": 0.6}, {"min_p": 0.5}], ids=str)
def test_sampled_choices_follow_the_temperature_scaled_distribution(shared_engine, options):
    choices, prompt_ids, temperature = ["a", "a the", "Z", " in works", ""], [5, 6, 7], 8
    weights = np.exp(compute_choice_logprobs(shared_engine, prompt_ids, choices) / temperature)
    ranked = np.sort(weights / weights.sum())[::-1]
    kept_count = options.get("top_k") or min(
        (ranked.cumsum() < options.get("top_p", 2)).sum() + 1,
        (ranked >= options.get("min_p", 0) * ranked[0]).sum(),
    )
    weights[weights.argsort()[:-kept_count]] = 0
    expected = dict(zip(choices, weights / weights.sum(), strict=True))

    options = {"choices": choices, "temperature": temperature, **options}
    batches = [shared_engine.generate(prompt_ids, n=128, seed=seed, **options) for seed in range(4)]
    counts = Counter(reply.text for batch in batches for reply in batch)
    assert {choice: counts[choice] / 512 for choice in choices} == pytest.approx(expected, abs=0.07)
    assert all(expected[choice] > 0 for choice in counts)

    repeated = shared_engine.generate(
        prompt_ids, n=8, seed=0, logprobs=5, logprobs_mode="processed", **options
    )
    assert [reply.text for reply in repeated] == [reply.text for reply in batches[0][:8]]
    for reply in repeated:
        assert np.exp(sum(t.logprob for t in reply.tokens)) == pytest.approx(expected[reply.text], abs=1e-4)


def test_logit_bias_min_tokens_and_max_tokens_apply_to_choices(shared_engine):
    def generate(**options):
        return shared_engine.generate([5, 6], choices=["a", "ZZZZ"], temperature=0, **options)

    [z_id] = shared_engine.tokenizer.encode_continuation("Z")
    assert generate().text == "a"
    assert generate(logit_bias={z_id: 20}).text == generate(min_tokens=2).text == "ZZZZ"
    truncated = generate(logit_bias={z_id: 20}, max_tokens=2)
    assert (truncated.text, truncated.finish_reason) == ("ZZ", "length")


def test_choice_longer_than_the_context_is_not_selected():
    with create_engine(max_model_len=32) as engine:
        [z_id] = engine.tokenizer.encode_continuation("Z")
        assert engine.generate([5], choices=["a", "Z" * 40], logit_bias={z_id: 100}).text == "a"
        assert engine.generate([5], choices=["a" * 400, "Z" * 40]).finish_reason == "length"


def test_search_falls_back_to_beam_search_above_max_exact_node_count(shared_engine, monkeypatch):
    choices = [f"{number:04}" for number in range(5000)]
    step_counts, texts = [], []
    for budget in (10**6, 1):
        monkeypatch.setattr(choice_search, "MAX_EXACT_NODE_COUNT", budget)
        steps_before = shared_engine.stats().steps
        texts.append(shared_engine.generate([5, 6], choices=choices, temperature=0).text)
        step_counts.append(shared_engine.stats().steps - steps_before)
    assert set(texts) <= set(choices) and step_counts[1] <= 6 < step_counts[0]


@pytest.mark.parametrize("backend", ["llguidance", "xgrammar"])
def test_selection_starts_after_reasoning(backend):
    """The model prefers the first token of "The Hague", but not its second token."""
    script = "<think>\nThe answer is Rome.\n</think>\n\nThe Rome"
    with create_scripted_engine(load_real_tokenizer("qwen3"), script) as engine:
        options = {"choices": ["The Hague", "Rome"], "temperature": 0, "grammar_backend": backend}
        reply, _ = chat_streamed_and_unstreamed(engine, "Hello", **options)
    assert (reply.reasoning, reply.text) == ("\nThe answer is Rome.\n", "Rome")


def test_disallowed_best_token_does_not_skip_the_reasoning():
    script, tokenizer = "<think>\nHm.\n</think>\n\nRome", load_real_tokenizer("qwen3")
    with create_scripted_engine(tokenizer, script) as engine:
        eos_bonus = torch.zeros(len(engine.table)).index_fill(0, torch.tensor(tokenizer.eos_ids[:1]), 900)
        engine.register_forward_hook(
            lambda scheduler_output, logits: logits + eos_bonus * (engine.stats().steps == 1)
        )
        reply = engine.chat("Hello", choices=["Paris", "Rome"], temperature=0)
    assert (reply.reasoning, reply.text) == ("\nHm.\n", "Rome")


@pytest.mark.parametrize("logprobs", [None, 1])
def test_common_prefix_and_the_paths_of_n_sequences_are_computed_once(logprobs):
    prefix, branch_lengths = "Z" * 100, []
    choices = [prefix + suffix for suffix in (" works", " in the", "a a")]
    with create_engine() as engine:
        best_choice = choices[compute_choice_logprobs(engine, [5, 6], choices).argmax()]

        def record_branch_lengths(scheduler_output, logits):
            lengths = zip(
                scheduler_output.sequences, scheduler_output.num_scheduled_tokens.tolist(), strict=True
            )
            branch_lengths.extend(length for sequence, length in lengths if sequence.request.on_logits)

        engine.register_forward_hook(record_branch_lengths)
        replies = engine.generate([5, 6], choices=choices, temperature=0, n=8, logprobs=logprobs)
    assert {reply.text for reply in replies} == {best_choice}
    assert len(branch_lengths) == 3 and max(branch_lengths) <= 3


@pytest.mark.parametrize("prompt_length", [2, 29, 31])
def test_later_rounds_continue_from_the_cached_tokens_of_earlier_paths(prompt_length):
    prompt_ids, token_counts = list(range(5, 5 + prompt_length)), []
    choices = ["".join(parts) for parts in product(["QZQZ", "XJXJ"], "KVW", "QXJ", "KVW")]
    with create_engine() as engine:

        def count_branch_tokens(scheduler_output, logits):
            if scheduler_output.sequences[0].request.on_logits:
                token_counts.append(int(scheduler_output.num_scheduled_tokens.sum()))

        with engine.register_forward_hook(count_branch_tokens):
            reply = engine.generate(
                prompt_ids, choices=choices, logprobs=0, logprobs_mode="processed", seed=0
            )
        paths = map(engine.tokenizer.encode_continuation, choices)
        node_count = len({tuple(path[:end]) for path in paths for end in range(1, len(path) + 1)})
        logprobs = torch.from_numpy(compute_choice_logprobs(engine, prompt_ids, choices)).log_softmax(0)
    expected_logprob = logprobs[choices.index(reply.text)].item()
    assert sum(token.logprob for token in reply.tokens) == pytest.approx(expected_logprob, abs=1e-4)
    assert node_count <= sum(token_counts) < 1.5 * node_count


def test_request_is_admitted_between_the_rounds_of_a_long_search():
    with create_engine() as engine:
        long_request = engine.prepare([5], choices=[letter * 100 for letter in "ZQXJKVWY"], max_tokens=1)
        finished_steps = []

        def submit_in_second_step(scheduler_output, logits):
            if engine.stats().steps == 2:
                short_request = engine.prepare([6], max_tokens=1)
                engine.submit(short_request, lambda chunk: finished_steps.append(engine.stats().steps))

        engine.register_forward_hook(submit_in_second_step)
        engine.run([long_request])
        assert finished_steps == [3] and engine.stats().steps == 9


def test_cancellation_and_failure_during_the_search_free_every_block():
    with create_engine() as engine:
        request = engine.prepare([5, 6], choices=["a the", "Z in", " works"])

        def interrupt_search(interrupt):
            def hook(scheduler_output, logits):
                if any(sequence.fork_length for sequence in scheduler_output.sequences):
                    interrupt()

            return engine.register_forward_hook(hook)

        with (
            interrupt_search(Mock(side_effect=RuntimeError("injected"))),
            pytest.raises(tk.TokenglassError, match="injected"),
        ):
            engine.run([request])
        wait_until_idle(engine)

        handles, chunks = SimpleQueue(), []
        with interrupt_search(lambda: handles.get().cancel()):
            handles.put(handle := engine.submit(request, chunks.append))
            engine.generate([5], max_tokens=4, ignore_eos=True)
            wait_until_idle(engine)
        assert handle.is_cancelled and not chunks
