"""Sliding-window KV cache groups in the engine: the sizes of their pools, and results with small pools."""

import random

import pytest

import toolkit as tk
from tests.engine.conftest import wait_until_idle
from tests.engine.scripted import create_tiny_checkpoint, tiny_tokenizer
from toolkit.engine import hardware

HYBRID = {
    "model_type": "qwen3",
    "use_sliding_window": True,
    "layer_types": ["sliding_attention", "full_attention"],
}


def create_engine(config, **settings):
    return tk.Engine(
        create_tiny_checkpoint(600, **config), tokenizer=tiny_tokenizer(), backend="cpu", **settings
    )


@pytest.mark.parametrize("config", [HYBRID, {"model_type": "mistral"}], ids=["hybrid", "sliding"])
@pytest.mark.parametrize("window", [2, 32, 33])
def test_long_sequences_share_a_small_pool_without_preemption(config, window):
    config, rng = config | {"sliding_window": window}, random.Random(window)
    prompts = [[rng.randrange(1, 600) for _ in range(481)] for _ in range(8)]
    options = {"max_tokens": 24, "ignore_eos": True, "seed": 0, "logprobs": 0}
    with create_engine(config, max_running=8, kv_cache_tokens=8192) as engine:
        replies = engine.generate_batch(prompts, **options)
        stats = wait_until_idle(engine)
        assert stats.preemptions == 0 and stats.steps < 40
        assert stats.blocks < 64 + 256 * ("layer_types" in config)
    with create_engine(config, max_step_tokens=7, kv_cache_tokens=512) as engine:
        assert [engine.generate(prompt, **options).tokens for prompt in prompts[:2]] == [
            r.tokens for r in replies[:2]
        ]


def test_sliding_pool_keeps_capacity_for_a_batch_when_the_context_does_not_fit(monkeypatch):
    monkeypatch.setattr(hardware, "get_free_memory", lambda *_: 60 * 2**20)
    with create_engine(HYBRID | {"sliding_window": 512, "max_position_embeddings": 131072}) as engine:
        num_sliding_blocks = engine.stats().blocks - engine.max_model_len // 32
        assert 32768 < engine.max_model_len < 131072 and num_sliding_blocks >= 32 * 512 // 32
