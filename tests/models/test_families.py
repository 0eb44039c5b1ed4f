"""The newer families through `Engine`, against transformers, on checkpoints that transformers saved."""

import random
from functools import cache
from queue import SimpleQueue
from threading import Event

import numpy as np
import pytest
import torch

import toolkit as tk
from tests.engine.scripted import tiny_tokenizer
from tests.models.family_checkpoints import MODELS, build_hf_model, compute_logits
from tests.models.oracle import IDS, assert_same
from tests.models.paged_runner import PagedRunner
from toolkit.models import load_model, open_checkpoint
from toolkit.output.records import join_chunks
from toolkit_kernels.cpu import NumbaKernels

# They share a block. When the first needs its third block, the second is preempted. They are short because
# Triton's interpreter takes a quarter of a second for each token.
PROMPTS = [IDS[:63], IDS[:32] + IDS[5:7]]
NUM_OUTPUT_TOKENS = 8
QUICK_CASES = {
    ("qwen3_5_moe", "torch"),
    *((name, "cpu") for name in ("qwen3_5_moe", "gemma4", "gemma4_moe", "gpt_oss")),
}


class NativeOnlyKernels(NumbaKernels):
    def run_reference(self, function, *inputs, batch=None):
        raise AssertionError(f"{function} would split the forward pass's single native call.")


def get_marks(name, backend):
    return [pytest.mark.slow] * ((name, backend) not in QUICK_CASES) + [pytest.mark.gpu] * (
        backend == "triton"
    )


@pytest.fixture(scope="module")
def get_saved_model(tmp_path_factory):
    @cache
    def save_model(name):
        hf_model, model_directory = build_hf_model(name), tmp_path_factory.mktemp(name)
        hf_model.save_pretrained(model_directory)
        return hf_model, model_directory

    return save_model


def run_together(engine, requests):
    """As `Engine.run`, but the first step ends only once every request is queued, so the steps are fixed."""
    is_queued, output_queues = Event(), [SimpleQueue() for _ in requests]

    def wait_until_queued(scheduler_output, logits):
        is_queued.wait()

    engine.core.position_hooks[0] = wait_until_queued
    try:
        for request, output_queue in zip(requests, output_queues, strict=True):
            engine.submit(request, output_queue.put)
    finally:
        is_queued.set()
    return [join_chunks([output_queue.get()]) for output_queue in output_queues]


def assert_matches_transformers(hf_model, prompt_ids, reply, is_greedy=True):
    """If each id is the best in transformers after the same prefix, the greedy replies are equal."""
    logits = compute_logits(hf_model, prompt_ids + reply.token_ids[:-1], start=len(prompt_ids) - 1)
    if is_greedy:
        assert reply.token_ids == logits[:, : len(tiny_tokenizer())].argmax(1).tolist()
    expected = logits.log_softmax(1)[range(len(logits)), reply.token_ids]
    assert [token.logprob for token in reply.tokens] == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        pytest.param(name, backend, marks=get_marks(name, backend))
        for name in MODELS
        for backend in ("torch", "cpu", "triton")
    ],
)
def test_replies_match_transformers_with_chunks_cache_hits_drafts_and_preemption(
    get_saved_model, name, backend
):
    hf_model, model_directory = get_saved_model(name)
    limits = {"kv_cache_tokens": 96, "max_step_tokens": 16, "max_running": 2}
    options = {"max_tokens": NUM_OUTPUT_TOKENS, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    with tk.Engine(
        model_directory, backend=backend, dtype="float32", tokenizer=tiny_tokenizer(), **limits
    ) as engine:
        draft_lengths = []

        def propose_drafts(sequences, batch_size, num_tokens):
            """Two correct tokens, and then two wrong ones."""
            for sequence in sequences:
                draft = []
                for _ in range(2):
                    logits = compute_logits(
                        hf_model, sequence.token_ids + draft, len(sequence.token_ids + draft) - 1
                    )
                    draft.append(int(logits.argmax()))
                draft_lengths.append(len(draft))
                yield sequence, [*draft, 7, 7]

        engine.core.scheduler._propose_drafts = propose_drafts
        replies = run_together(engine, [engine.prepare(prompt_ids, **options) for prompt_ids in PROMPTS])
        stats = engine.stats()
        assert stats.preemptions and stats.cached_tokens and draft_lengths
        for prompt_ids, reply in zip(PROMPTS, replies, strict=True):
            assert len(reply.token_ids) == NUM_OUTPUT_TOKENS
            assert_matches_transformers(hf_model, prompt_ids, reply)

        forced = engine.generate(PROMPTS[1], regex="[ab] the [ab]", temperature=0, logprobs=0)
        assert engine.stats().forced_tokens
        assert_matches_transformers(hf_model, PROMPTS[1], forced, is_greedy=False)


@pytest.mark.parametrize("name", MODELS)
def test_cpu_logits_match_transformers_and_are_bitwise_independent_of_the_batch(get_saved_model, name):
    hf_model, model_directory = get_saved_model(name)
    sequences, rng = [IDS, IDS[7:27]], random.Random(0)
    for dtype in (torch.float32, torch.bfloat16):
        model = load_model(open_checkpoint(model_directory), NativeOnlyKernels(dtype), 128, progress=False)
        whole = torch.cat([PagedRunner(model, [ids], 70).run_steps([(len(ids),)]) for ids in sequences])
        chunk_lengths = [
            np.diff([0, *sorted(rng.sample(range(1, len(ids)), 9)), len(ids)]) for ids in sequences
        ]
        chunked = PagedRunner(model, sequences, 70).run_steps(np.transpose(chunk_lengths).tolist())
        assert torch.equal(chunked, whole)
        if dtype == torch.float32:
            assert_same(whole, torch.cat([compute_logits(hf_model, ids) for ids in sequences]))


def test_recurrent_state_serves_candidates_prompt_logprobs_and_hidden_states(get_saved_model):
    """The prompt is longer than the state may lag, and is already in the prefix cache for the later calls."""
    hf_model, model_directory = get_saved_model("qwen3_5")
    tokenizer, expected = tiny_tokenizer(), compute_logits(hf_model, IDS)
    with tk.Engine(
        model_directory, dtype="float32", tokenizer=tokenizer, max_model_len=256, max_running=4
    ) as engine:
        engine.generate(IDS, max_tokens=1)
        assert_same(engine.logits(IDS), expected)

        states = engine.generate(IDS, max_tokens=1, hidden_states=[2]).hidden_states[2]
        expected_states = hf_model(torch.tensor([IDS]), output_hidden_states=True).hidden_states[2][0]
        assert_same(states, expected_states.detach())

        candidates = [" the cat and the dog", " the dog"]
        scores = engine.score_candidates(IDS, candidates).set_index("candidate").logprob
        for candidate in candidates:
            ids = tokenizer.encode(candidate)
            logprobs = compute_logits(hf_model, IDS + ids[:-1], start=len(IDS) - 1).log_softmax(1)
            assert scores[candidate] == pytest.approx(float(logprobs[range(len(ids)), ids].sum()), abs=1e-3)
