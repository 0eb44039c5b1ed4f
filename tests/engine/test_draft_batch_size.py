"""A GPU idles while the host drafts, so only small batches get drafts."""

import pytest
import torch

from tests.engine.test_mixtures import create_engine
from toolkit.engine.step_cost import get_max_gpu_draft_batch_size
from toolkit.models.synthetic import random_checkpoint
from toolkit.models.weight_shapes import estimate_step_weight_bytes
from toolkit_kernels.reference import TorchKernels


@pytest.mark.parametrize(("preset", "expected"), [("Qwen3-0.6B", 4), ("Qwen3-8B", 16), ("Qwen3-30B-A3B", 7)])
def test_limit_follows_the_bytes_that_a_step_reads(preset, expected):
    step_bytes = estimate_step_weight_bytes(random_checkpoint(preset).config, TorchKernels(torch.bfloat16))
    assert get_max_gpu_draft_batch_size(step_bytes) == expected


def test_a_batch_over_the_limit_gets_no_drafts():
    with create_engine({}) as engine:
        engine.core.proposer.max_batch_size, drafted_sizes, sizes = 2, set(), set()
        engine.core.proposer.weight_read_cost_tokens = 64

        def record_step(step, logits):
            sizes.add(len(step.sequences))
            if step.has_drafts:
                drafted_sizes.add(len(step.sequences))

        with engine.register_forward_hook(record_step):
            for count in (1, 2, 3):
                engine.generate([70] * 40, n=count, max_tokens=30, allowed_token_ids=[70])
    assert (sizes, drafted_sizes) == ({1, 2, 3}, {1, 2})
