import time

import pytest

import toolkit as tk
from tests.engine.scripted import create_tiny_checkpoint
from tests.tokens.real import load_real_tokenizer


def create_tiny_engine(kv_cache_tokens, **settings):
    tokenizer = load_real_tokenizer("smollm2")
    return tk.Engine(
        create_tiny_checkpoint(len(tokenizer)),
        tokenizer=tokenizer,
        kv_cache_tokens=kv_cache_tokens,
        **settings,
    )


@pytest.fixture
def fresh_engine():
    """A function-scoped engine with small random weights, which the test may modify or close."""
    with create_tiny_engine(kv_cache_tokens=2048) as engine:
        yield engine


def wait_until_idle(engine):
    """Poll until no sequence or KV block is in use. Cancellations take effect only between steps."""
    deadline = time.monotonic() + 60
    while (stats := engine.stats()).running or stats.waiting or stats.free_blocks < stats.blocks:
        assert time.monotonic() < deadline, stats
        time.sleep(0.005)
    return stats
