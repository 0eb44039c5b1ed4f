"""The engine's numerical accuracy, with transformers as the reference implementation."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import toolkit as tk
from tests.engine.scripted import EXTRACT, tiny_tokenizer
from tests.support import SMOLLM2
from tests.tokens.real import load_real_tokenizer
from toolkit.engine.hardware import GPU_DEFAULTS
from toolkit.models.synthetic import write_checkpoint
from toolkit_kernels.cpu.sampler import Sampler

NUM_OUTPUT_TOKENS = 12


@pytest.fixture(scope="module")
def reference_model():
    return AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)


@torch.inference_mode()
def compute_reference_logprobs(model, ids):
    return model(torch.tensor([ids])).logits[0].log_softmax(-1)


def assert_logprobs_match_under_preemption(source, model, backend, tokenizer):
    """The prompts share a prefix; max_step_tokens forces chunked prefill, and kv_cache_tokens preemption."""
    prefix = tokenizer.encode(EXTRACT["paragraphs"][0])[:34]
    lengths = [27, 29, 5]
    prompts = [
        prefix + tokenizer.encode(p)[:n] for p, n in zip(EXTRACT["paragraphs"][1:], lengths, strict=False)
    ]
    options = {"temperature": 0, "max_tokens": NUM_OUTPUT_TOKENS, "ignore_eos": True, "logprobs": 3}
    with tk.Engine(
        source, backend=backend, dtype="float32", kv_cache_tokens=128, max_step_tokens=40, tokenizer=tokenizer
    ) as engine:
        replies = engine.generate_batch(prompts, **options)
        stats = engine.stats()
        prompt_tokens = engine.generate(prompts[2], max_tokens=0, prompt_logprobs=1).prompt_tokens
    assert stats.preemptions > 0
    assert stats.cached_tokens > 0
    assert stats.free_blocks == stats.blocks

    for prompt, reply in zip(prompts, replies, strict=True):
        expected = compute_reference_logprobs(model, prompt + reply.token_ids)
        rows = expected[len(prompt) - 1 : -1]
        assert len(reply.tokens) == NUM_OUTPUT_TOKENS
        assert reply.token_ids == rows.argmax(-1).tolist()
        for token, row in zip(reply.tokens, rows, strict=True):
            assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-3)
            assert [t.logprob for t in token.top] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)
    assert [token.id for token in prompt_tokens] == prompts[2]
    assert prompt_tokens[0].logprob is None
    expected_prompt_logprobs = [expected[i, token].item() for i, token in enumerate(prompts[2][1:])]
    assert [token.logprob for token in prompt_tokens[1:]] == pytest.approx(expected_prompt_logprobs, abs=1e-3)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_fp32_matches_transformers(reference_model, backend):
    assert_logprobs_match_under_preemption(SMOLLM2, reference_model, backend, load_real_tokenizer("smollm2"))


def test_fp32_matches_transformers_on_triton(tmp_path):
    pytest.importorskip("triton")
    tokenizer = tiny_tokenizer()
    write_checkpoint(
        tmp_path, "llama", tokenizer=False, vocab_size=len(tokenizer), hidden_size=32, eos_token_id=0
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_logprobs_match_under_preemption(tmp_path, model, "triton", tokenizer)


def test_cpu_bf16_has_low_kl_divergence_from_fp32_transformers(reference_model):
    with tk.Engine(SMOLLM2, backend="cpu", dtype="bfloat16", kv_cache_tokens=1024) as engine:
        ids = engine.tokenizer.encode(" ".join(EXTRACT["paragraphs"][:3]))
        actual = torch.from_numpy(engine.logits(ids)).log_softmax(-1)
    expected = compute_reference_logprobs(reference_model, ids)
    assert (expected.exp() * (expected - actual)).sum(-1).mean() < 0.002


def test_cpu_output_is_invariant_to_batching_chunked_prefill_prefix_caching_and_speculation():
    messages = [{"role": "user", "content": "Repeat this: " + EXTRACT["paragraphs"][0][:150]}]
    options = {"temperature": 0.7, "seed": 11, "max_tokens": 24, "ignore_eos": True, "logprobs": 5}
    with tk.Engine(SMOLLM2, backend="cpu", kv_cache_tokens=1024, drafts=False) as baseline_engine:
        unbatched_reply = baseline_engine.chat(messages, **options)
        logits = baseline_engine.logits(unbatched_reply.prompt_ids)
    with tk.Engine(SMOLLM2, backend="cpu", kv_cache_tokens=1024, max_step_tokens=13) as chunked_engine:
        batched_reply = chunked_engine.chat_batch(["Hello", messages, "Name a colour."], **options)[1]
        steps_before = chunked_engine.stats().steps
        cached_reply = chunked_engine.chat(messages, **options)
        assert chunked_engine.stats().steps - steps_before < 24, "no draft token was accepted"
        assert np.array_equal(chunked_engine.logits(unbatched_reply.prompt_ids, start=40), logits[40:])
    assert unbatched_reply.tokens == batched_reply.tokens == cached_reply.tokens


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"logprobs": 2},
        {"logprobs": 2, "logprobs_mode": "processed", "temperature": 0.3, "top_p": 0.9},
        {"fast_forward": False},
    ],
    ids=["greedy", "raw", "processed", "no-jump-forward"],
)
def test_eager_bitmask_verifies_constrained_draft_tokens_in_one_sampler_call(options):
    options = {"json_schema": EXTRACT["schema"], "temperature": 0, "seed": 2, "max_tokens": 80} | options
    with tk.Engine(SMOLLM2, backend="cpu", kv_cache_tokens=1024, drafts=False) as engine:
        baseline, baseline_steps = engine.chat(EXTRACT["paragraphs"][0], **options), engine.stats().steps
        engine.core.structured_output.use_eager_bitmask = True
        engine.core.proposer.weight_read_cost_tokens = GPU_DEFAULTS.weight_read_cost_tokens
        with patch.object(Sampler, "run", autospec=True, side_effect=Sampler.run) as sample:
            speculative_reply = engine.chat(EXTRACT["paragraphs"][0], **options)
        assert speculative_reply.tokens == baseline.tokens
        assert sample.call_count <= engine.stats().steps - baseline_steps < 0.8 * baseline_steps


def test_grammar_in_a_worker_process_takes_one_step_and_one_sampler_call_for_each_token():
    options = {"json_schema": EXTRACT["schema"], "temperature": 0, "max_tokens": 80, "fast_forward": False}
    with tk.Engine(SMOLLM2, backend="cpu", kv_cache_tokens=1024) as engine:
        engine.core.structured_output.use_eager_bitmask = True
        with patch.object(Sampler, "run", autospec=True, side_effect=Sampler.run) as sample:
            reply = engine.chat(EXTRACT["paragraphs"][0], grammar_backend="xgrammar", **options)
        assert reply.finish_reason == "stop"
        assert sample.call_count == engine.stats().steps == len(reply.tokens)


@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 1.5}, {"logit_bias": {260: -100, 28: 4.0}}, {"min_tokens": 10}],
    ids=lambda options: next(iter(options)),
)
def test_penalties_logit_bias_and_min_tokens_match_transformers(reference_model, options):
    generate_kwargs = {
        "repetition_penalty": options.get("repetition_penalty"),
        "sequence_bias": [[[token], float(b)] for token, b in options.get("logit_bias", {}).items()] or None,
        "min_new_tokens": options.get("min_tokens"),
    }
    prompt = (
        "What is the capital of France?"
        if "min_tokens" in options
        else "Describe the sea, the sky and the sun."
    )
    with tk.Engine(SMOLLM2, dtype="float32", kv_cache_tokens=256) as engine:
        reply = engine.chat(prompt, temperature=0, max_tokens=12, **options)
        assert reply.token_ids != engine.chat(prompt, temperature=0, max_tokens=12).token_ids
    ids = reference_model.generate(
        torch.tensor([reply.prompt_ids]), do_sample=False, max_new_tokens=12, **generate_kwargs
    )
    assert reply.token_ids == ids[0, len(reply.prompt_ids) :].tolist()


def test_sketch_and_narrow_bitmasks_change_no_token():
    cases = [
        {"temperature": 0},
        {"temperature": 1},
        {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.2},
        {"temperature": 1.5, "min_p": 0.05, "presence_penalty": 1},
        {"temperature": 0, "json_schema": EXTRACT["schema"]},
        {"temperature": 1, "top_p": 0.9, "regex": "[0-9]{30}"},
    ]
    with tk.Engine(SMOLLM2, backend="cpu", kv_cache_tokens=1024) as engine:

        def generate_token_ids(options):
            return engine.chat(EXTRACT["paragraphs"][0], seed=5, max_tokens=30, **options).token_ids

        with engine.register_forward_hook(lambda step, logits: None):  # which computes all logits
            expected = list(map(generate_token_ids, cases))
        for options, token_ids in zip(cases, expected, strict=True):
            with engine.kernels.profile() as spans:
                assert generate_token_ids(options) == token_ids
            names = [span.name for span in spans]
            assert names.count("logits") < names.count("embed") / 2, options
