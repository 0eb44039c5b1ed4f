"""With `batch_invariant=True`, the whole engine gives bitwise equal logits however a token is scheduled."""

from collections import defaultdict

import pytest
import torch

import toolkit as tk
from tests.kernels.gpu.shared import INTERPRETED
from toolkit.bench.gpu.worker import load_offline_tokenizer
from toolkit.models.synthetic import SMALL, random_checkpoint

pytestmark = pytest.mark.gpu

PERIOD = 3
TEXT = [1100 + position % PERIOD for position in range(1000)]  # n-gram drafts predict it
PROMPT_LENGTH, NUM_OUTPUT_TOKENS = (34, 4) if INTERPRETED else (700, 40)
SIZES = (
    {
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "intermediate_size": 32,
        "vocab_size": 3000,
    }
    if INTERPRETED
    else {"hidden_size": 1024, "intermediate_size": 2048}
)


@pytest.fixture(scope="module")
def tokenizer():
    return load_offline_tokenizer()


def follows_text(scheduler_output, sequence, position):
    """False behind a wrong draft token, where the logits are those of another text."""
    index = list(scheduler_output.sequences).index(sequence)
    start, offset = (
        scheduler_output.num_computed_tokens[index],
        scheduler_output.num_scheduled_tokens[:index].sum(),
    )
    return scheduler_output.input_ids[offset : offset + position - start].tolist() == TEXT[start:position]


def record_logits(engine, logits_by_position, other_prompts=()):
    """Generates `TEXT` behind the other prompts, and appends its logits. Returns each step's row count."""
    requests = [
        engine.prepare(prompt, max_tokens=NUM_OUTPUT_TOKENS, temperature=0)
        for prompt in (*other_prompts, TEXT[:PROMPT_LENGTH])
    ]

    row_counts = []

    def follow_text(scheduler_output, logits):
        scripted = torch.zeros_like(logits)
        row_counts.append(len(logits))
        for row, (sequence, position) in enumerate(scheduler_output.iter_logits_rows()):
            scripted[row, TEXT[position]] = 100
            if sequence.request is requests[-1] and follows_text(scheduler_output, sequence, position):
                logits_by_position[position].append(logits[row].clone())
        return scripted

    with engine.register_forward_hook(follow_text):
        engine.run(requests)
    return row_counts


@pytest.mark.parametrize(
    ("model", "dtype", "kv_cache_dtype"),
    [
        ("Qwen3-8B", "float16", "auto"),
        pytest.param("Qwen3-8B-FP8", "bfloat16", "fp8", marks=pytest.mark.slow if INTERPRETED else ()),
        pytest.param("Ministral-3-8B-FP8", "float32", "auto", marks=pytest.mark.slow),
    ],
)
def test_logits_are_equal_across_batches_chunks_cache_hits_and_drafts(
    tokenizer, model, dtype, kv_cache_dtype
):
    checkpoint, logits_by_position = (
        random_checkpoint(model, **SMALL | SIZES | {"eos_token_id": 2}),
        defaultdict(list),
    )
    settings = {
        "backend": "triton",
        "progress": False,
        "tokenizer": tokenizer,
        "batch_invariant": True,
        "dtype": dtype,
    }
    settings |= {"kv_cache_dtype": kv_cache_dtype, "max_model_len": 1024, "kv_cache_tokens": 4096}
    with tk.Engine(checkpoint, drafts=False, max_step_tokens=1024, **settings) as engine:
        record_logits(engine, logits_by_position)
    with tk.Engine(checkpoint, max_step_tokens=24, **settings) as engine:
        record_logits(engine, logits_by_position, other_prompts=[[1200, 1201, 1202, 1203, 1204]])
        row_counts = record_logits(engine, logits_by_position)
        stats = engine.stats()
    assert stats.cached_tokens >= 32 and max(row_counts) > 1  # only drafts give a sequence several rows
    for position in range(PROMPT_LENGTH, PROMPT_LENGTH + NUM_OUTPUT_TOKENS):
        alone, *others = logits_by_position[position]
        assert alone.isfinite().all() and len(others) >= 2
        assert all(alone.equal(other) for other in others)
