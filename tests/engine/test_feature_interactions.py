"""The research interface together with overlapped steps, recurrent state, preemption and cancellation."""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from tests.engine.conftest import wait_until_idle
from tests.engine.simulated_pipeline import simulate_pipeline
from tests.engine.test_mixtures import SLIDING_WINDOW_CONFIG, create_engine, generate_random_request
from tests.engine.test_recurrent_state import HYBRID_CONFIG
from toolkit.engine import candidate_scoring
from toolkit.errors import RequestError

CANDIDATES = [" lives in a town", "a", " works at home", " lives in a city"]


def test_processor_may_return_the_same_buffer_for_each_sequence():
    buffer, prompts = torch.empty(640), [[5, 6], [70, 80, 90]]
    options = {"temperature": 0, "max_tokens": 30, "ignore_eos": True, "n": 2, "logprobs": 0}
    processors = [lambda _, logits: buffer.copy_(logits)]
    with create_engine({}) as engine:
        expected = engine.generate_batch(prompts, **options)
        assert engine.generate_batch(prompts, logits_processors=processors, **options) == expected


def test_processor_does_not_modify_the_tensor_that_the_previous_one_returned():
    constant = torch.zeros(640)
    with create_engine({}) as engine:
        processors = [lambda _, logits: constant, lambda _, logits: logits.add_(1)]
        engine.generate("the", max_tokens=1, logits_processors=processors)
    assert not constant.any()


def compute_results(engine, case):
    """Scores after the prompt, and each reply's tokens and hidden states. A duplicate is cancelled."""
    prompt, options = case
    request = engine.prepare(prompt, **options)
    duplicate_handle = engine.submit(request, lambda item: None)
    scores = engine.score_candidates(prompt, CANDIDATES).logprob.tolist()
    duplicate_handle.cancel()
    (replies,) = engine.run([request])
    return scores, [
        (reply.tokens, {layer: states.tolist() for layer, states in (reply.hidden_states or {}).items()})
        for reply in (replies if "n" in options else [replies])
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [{}, SLIDING_WINDOW_CONFIG, HYBRID_CONFIG], ids=["full", "sliding", "hybrid"]
)
@pytest.mark.parametrize("seed", range(6))
def test_scores_and_hidden_states_are_bitwise_independent_of_the_load(config, seed):
    rng = random.Random(seed)
    cases = [generate_random_request(rng) for _ in range(12)]
    for _, options in cases[::2]:
        options["hidden_states"] = [1, -1]
    limits = {"max_running": rng.choice([2, 5]), "max_step_tokens": rng.choice([7, 33, 512])}
    with simulate_pipeline():
        loaded_engine = create_engine(config, kv_cache_tokens=rng.choice([160, 512]), **limits)
    with loaded_engine, create_engine(config, drafts=False) as baseline_engine:
        structured_output = loaded_engine.core.structured_output
        structured_output.use_eager_bitmask = True
        if seed % 2:  # as in a large batch
            structured_output.max_eager_batch_size = loaded_engine.core.proposer.weight_read_cost_tokens = 0
        with ThreadPoolExecutor(6) as pool:
            results = list(pool.map(partial(compute_results, loaded_engine), cases))
        wait_until_idle(loaded_engine)
        assert results == [compute_results(baseline_engine, case) for case in cases]


def test_processor_that_raises_system_exit_fails_only_its_request():
    with create_engine({}) as engine:
        with pytest.raises(RequestError, match=r"logits_processors\[0\] raised SystemExit"):
            engine.generate("the", max_tokens=1, logits_processors=[lambda _, logits: sys.exit()])
        assert engine.generate("the", max_tokens=1).tokens


def test_callback_that_raises_on_a_chunk_with_hidden_states_cancels_the_request():
    is_cancelled = threading.Event()

    def raise_error(item):
        raise ValueError("injected")

    with create_engine({}) as engine:
        handle = engine.submit(engine.prepare("the", n=2, max_tokens=1, hidden_states=[0]), raise_error)
        handle.add_dependent(SimpleNamespace(cancel=is_cancelled.set))
        assert is_cancelled.wait(10)


def test_candidates_are_submitted_in_batches(monkeypatch):
    with create_engine({}) as engine:
        expected, run, request_counts = engine.score_candidates("the", CANDIDATES), engine.run, []
        monkeypatch.setattr(candidate_scoring, "MAX_FORK_TOKENS", 2)
        monkeypatch.setattr(
            engine, "run", lambda requests: request_counts.append(len(requests)) or run(requests)
        )
        assert engine.score_candidates("the", CANDIDATES).equals(expected)
        assert request_counts == [1, 1, 1, 1]
