"""Which masks of transformers run on the CPU kernels, and that a checkpoint's layers do."""

import pytest
import torch
from transformers import masking_utils

from tests.engine.transformers_models import (
    assert_logprobs_match,
    create_model,
    create_prompts,
    load_saved_model,
)
from toolkit.models.transformers_adapter import paged_attention
from toolkit.models.transformers_adapter.kernel_attention import find_sliding_window


@pytest.mark.parametrize("size", [1, 2, 7, 32, 63, 64, 100])
def test_only_causal_and_sliding_masks_have_a_window(size):
    assert find_sliding_window(masking_utils.causal_mask_function, 64) == 64
    assert find_sliding_window(masking_utils.sliding_window_causal_mask_function(size), 64) == min(size, 64)
    chunked = masking_utils.chunked_causal_mask_function(size, torch.zeros(1, dtype=torch.long))
    # Chunks of one token, and one chunk of all tokens, are windows too.
    assert find_sliding_window(chunked, 64) == {1: 1, 64: 64, 100: 64}.get(size)


@pytest.mark.parametrize("num_kernel_layers", [1, 100])
def test_kernel_and_torch_layers_match_the_forward_pass(num_kernel_layers, tmp_path, monkeypatch):
    model, (prompt,), windows = create_model("gemma2"), create_prompts(70), []

    def find_window(*arguments):
        windows.append(find_sliding_window(*arguments))
        return windows[-1] if len(windows) <= num_kernel_layers else None

    monkeypatch.setattr(paged_attention, "find_sliding_window", find_window)
    with load_saved_model(model, tmp_path, kv_cache_tokens=160) as engine:
        for reply in engine.generate(prompt, max_tokens=4, n=2, seed=0, logprobs=0, ignore_eos=True):
            assert_logprobs_match(model, reply)
    assert set(windows) == {model.config.sliding_window, 160}
