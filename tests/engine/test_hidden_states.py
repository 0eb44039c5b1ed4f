"""`hidden_states` and `score_candidates` on every backend, against transformers."""

import threading

import pytest
import torch

from tests.engine.conftest import wait_until_idle
from tests.engine.transformers_models import (
    compute_reference_logprobs,
    create_model,
    create_prompts,
    load_saved_model,
    run_reference,
)
from toolkit.engine.context_length import ContextLengthError
from toolkit.errors import EngineError, RequestError

LAYERS = [0, 1, 2, -1, -3]


@pytest.fixture(
    scope="module",
    params=[
        ("llama", "cpu"),
        ("llama", "torch"),
        ("llama", "transformers"),
        ("mamba", "transformers"),
        pytest.param(("qwen3_5_text", "cpu"), marks=pytest.mark.slow),
        pytest.param(("gemma3_text", "cpu"), marks=pytest.mark.slow),
        pytest.param(("llama", "triton"), marks=[pytest.mark.slow, pytest.mark.gpu]),
    ],
    ids="-".join,
)
def model_and_engine(request, tmp_path_factory):
    model_type, backend = request.param
    model, settings = create_model(model_type), {"kv_cache_tokens": 160, "max_step_tokens": 24}
    with load_saved_model(model, tmp_path_factory.mktemp("model"), backend=backend, **settings) as engine:
        yield model, engine


def assert_hidden_states_match(model, token_ids, hidden_states):
    expected = run_reference(model, token_ids).hidden_states
    torch.testing.assert_close(hidden_states, {i: expected[i][0] for i in LAYERS}, atol=1e-3, rtol=1e-3)


def test_states_match_with_chunking_cache_hits_drafts_and_preemption(model_and_engine):
    model, engine = model_and_engine
    prompts = [[*range(1, 8)] * 9, *create_prompts(29, 25)]
    engine.generate(prompts[0], max_tokens=1)
    num_preemptions = engine.stats().preemptions
    options = {"max_tokens": 14, "temperature": 0, "ignore_eos": True}
    requests = [engine.prepare(prompt, hidden_states=LAYERS, **options) for prompt in prompts]
    *replies, plain_reply = engine.run([*requests, engine.prepare(prompts[1], **options)])
    for reply in replies:
        assert_hidden_states_match(model, reply.prompt_ids + reply.token_ids[:-1], reply.hidden_states)
    assert plain_reply.hidden_states is None and plain_reply.token_ids == replies[1].token_ids
    assert engine.stats().preemptions > num_preemptions
    wait_until_idle(engine)


@pytest.mark.parametrize(
    "options",
    [{"regex": "The name is [ab] and that is all"}, {"choices": ["lives in a town", "works at home"]}],
)
def test_states_include_forced_tokens_of_each_sequence(model_and_engine, options):
    model, engine = model_and_engine
    for reply in engine.generate("Hello", n=2, seed=0, hidden_states=LAYERS, **options):
        assert any(token.forced for token in reply.tokens)
        assert_hidden_states_match(model, reply.prompt_ids + reply.token_ids[:-1], reply.hidden_states)


def test_states_of_a_prompt_alone_and_of_a_stream(model_and_engine):
    model, engine = model_and_engine
    (prompt,) = create_prompts(engine.max_model_len)
    reply = engine.generate(prompt, max_tokens=0, hidden_states=LAYERS)
    assert_hidden_states_match(model, prompt, reply.hidden_states)

    *chunks, last = engine.chunks(engine.prepare(prompt[:3], max_tokens=5, seed=0, hidden_states=LAYERS))
    assert chunks and all(chunk.hidden_states is None for chunk in chunks)
    output_ids = [token_id for chunk in (*chunks, last) for token_id in chunk.token_ids]
    assert_hidden_states_match(model, prompt[:3] + output_ids[:-1], last.hidden_states)


@pytest.mark.parametrize("index", [3, -4])
def test_index_out_of_range_is_rejected(model_and_engine, index):
    with pytest.raises(RequestError, match=f"index {index}, but indices range from -3 to 2"):
        model_and_engine[1].generate("Hello", hidden_states=[index])


def test_cancellation_reaches_the_second_prefill(fresh_engine):
    is_prefilling, is_cancelled, outputs = threading.Event(), threading.Event(), []

    def wait_for_cancellation(step, logits):
        if step.hidden_state_layers:
            is_prefilling.set()
            assert is_cancelled.wait(60)

    fresh_engine.register_forward_hook(wait_for_cancellation)
    handle = fresh_engine.submit(
        fresh_engine.prepare([5] * 600, max_tokens=1, hidden_states=[0]), outputs.append
    )
    assert is_prefilling.wait(60)
    num_steps = fresh_engine.stats().steps
    handle.cancel()
    is_cancelled.set()
    assert wait_until_idle(fresh_engine).steps == num_steps and not outputs


def test_failure_of_the_second_prefill_is_raised(fresh_engine):
    def fail_prefill(step, logits):
        if step.hidden_state_layers:
            raise ValueError("injected")

    with fresh_engine.register_forward_hook(fail_prefill), pytest.raises(EngineError, match="injected"):
        fresh_engine.generate("Hello", max_tokens=1, n=2, hidden_states=[0])


@pytest.mark.parametrize("prompt_length", [1, 32, 45])
def test_candidate_scores_match_and_share_the_prompt(model_and_engine, prompt_length):
    model, engine = model_and_engine
    (prompt,) = create_prompts(prompt_length)
    candidates = [" lives in a town", "a", " works at home", " lives in a city", "a"]
    before = engine.stats()
    scores = engine.score_candidates(prompt, candidates)
    after = engine.stats()

    candidate_ids = [engine.tokenizer.encode(candidate) for candidate in candidates]
    expected = torch.stack(
        [compute_reference_logprobs(model, prompt, ids)[range(len(ids)), ids].sum() for ids in candidate_ids]
    )
    assert scores.candidate.tolist() == candidates
    assert scores.token_count.tolist() == list(map(len, candidate_ids))
    assert scores.logprob.tolist() == pytest.approx(expected.tolist(), abs=2e-3)
    assert scores.probability.tolist() == pytest.approx(expected.softmax(0).tolist(), abs=1e-3)
    if model.config.model_type == "llama":
        assert after.cached_tokens - before.cached_tokens >= 3 * prompt_length


def test_own_cache_computes_the_candidates_prompt_once(tmp_path):
    num_computed_tokens = []
    with load_saved_model(create_model("mamba"), tmp_path) as engine:
        embedding = engine.core.model_runner._model._caller.model.get_input_embeddings()
        embedding.register_forward_pre_hook(lambda _, inputs: num_computed_tokens.append(inputs[0].numel()))
        scores = engine.score_candidates(*create_prompts(50), [" lives in a town", " works at home"])
    assert sum(num_computed_tokens) == 50 + (scores.token_count - 1).sum()


def test_candidates_follow_a_chat_or_the_spaces_of_a_text(engine):
    spaced = engine.score_candidates("The capital of France is ", ["Paris", "Rome"])
    unspaced = engine.score_candidates("The capital of France is", [" Paris", " Rome"])
    assert spaced.logprob.tolist() == unspaced.logprob.tolist() and spaced.probability[0] > 0.9

    messages = [{"role": "user", "content": "Is the sky blue?"}]
    from_ids = engine.score_candidates(engine.tokenizer.encode_chat(messages), ["Yes, it is", "No"])
    assert engine.score_candidates(messages, ["Yes, it is", "No"]).equals(from_ids)


@pytest.mark.parametrize(
    ("candidates", "error", "message"),
    [
        ("Paris", RequestError, "must be a list of texts, not a str"),
        ([], RequestError, "must have 1 to 10,000 texts"),
        (["a", ""], RequestError, "Candidate 1 must be a non-empty text"),
        (["a", 7], RequestError, "Candidate 1 must be a non-empty text"),
        (["a", " word" * 9000], ContextLengthError, "too long"),
    ],
)
def test_invalid_candidates_are_rejected(engine, candidates, error, message):
    with pytest.raises(error, match=message):
        engine.score_candidates("Hello", candidates)
