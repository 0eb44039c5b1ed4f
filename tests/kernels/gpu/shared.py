"""Tests marked `gpu` run on the GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton")

from toolkit.models import load_model
from toolkit.models.synthetic import SMALL, random_checkpoint
from toolkit_kernels.gpu import TritonKernels
from toolkit_kernels.gpu.device import INTERPRETED

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# A few ulps of each dtype. The interpreter truncates to bf16, where a GPU rounds to nearest.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 1e-2 if INTERPRETED else 6e-3}

requires_gpu = pytest.mark.skipif(INTERPRETED, reason="needs a CUDA GPU")


def create_kernels(dtype=torch.float32, settings=None, **device_overrides):
    """`device_overrides` replace device properties, to cover the code paths of other GPUs."""
    kernels = TritonKernels(dtype)
    kernels.settings = settings or kernels.settings
    vars(kernels.runtime).update(device_overrides)
    return kernels


def capture_small_model(kernels, limits, name="Qwen3-8B", num_blocks=40, **config_overrides):
    """The captured forward pass of a model with random weights, and its KV caches, filled with NaN."""
    checkpoint = random_checkpoint(name, **SMALL | {"vocab_size": 301} | config_overrides)
    model = load_model(checkpoint, kernels, 32 * limits.max_blocks_per_seq, progress=False)
    caches = model.allocate_kv_caches([num_blocks])
    for cache in caches[0]:
        cache.fill_(torch.nan)
    return kernels.capture_forward(lambda batch: model.forward(batch, caches), limits), caches[0]
