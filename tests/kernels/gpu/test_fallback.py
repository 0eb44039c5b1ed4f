"""Operations that the Triton backend lacks run their PyTorch reference inside the CUDA graph."""

import pytest
import torch

from tests.kernels.gpu.fake_cuda import FakeCudaRuntime
from tests.kernels.gpu.shared import INTERPRETED, TritonKernels
from tests.models.paged_runner import OPERATIONS, PagedRunner
from toolkit.models import load_model
from toolkit.models.synthetic import SMALL, random_checkpoint
from toolkit_kernels.reference import TorchKernels, attention
from toolkit_kernels.reference.fallback import ReferenceFallback

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SEQUENCES = [list(range(40)), list(range(50, 60))]
# Every step but the first has padding, and the last has a freed block.
STEPS = [(34, 2), (2, 1), (2, 3)]
TRITON_KERNELS = {
    "fused_add_rms_norm": "fused_add_rms_norm_kernel",
    "linear": "matmul_kernel",
    "apply_rope_and_store_kv": "rope_and_store_kv_kernel",
    "paged_attention": "paged_attention_kernel",
    "silu_and_mul": "silu_and_mul_kernel",
}


def use_reference_operations(names):
    """A subclass of TritonKernels that takes these operations from the reference."""
    names = [*names, "rms_norm_linear", "rms_norm_linear_silu_and_mul", "linear_add_residual"]  # unfused
    return type(
        "PartialKernels", (TritonKernels,), {name: getattr(ReferenceFallback, name) for name in names}
    )


def create_runner(kernels):
    windows = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
    checkpoint = random_checkpoint("Qwen3-8B-FP8", **SMALL | windows | {"vocab_size": 100})
    return PagedRunner(load_model(checkpoint, kernels, 64, progress=False), SEQUENCES, 36)


@pytest.mark.parametrize(
    "names",
    [
        ["embed", "apply_rope_and_store_kv", "linear"],
        ["fused_add_rms_norm", "paged_attention", "silu_and_mul", "compute_logits"],
        OPERATIONS,
    ],
    ids="+".join,
)
def test_logits_match_without_triton_operations(monkeypatch, names):
    expected = create_runner(TorchKernels(torch.float32)).run_steps(STEPS)
    monkeypatch.setattr(attention, "MAX_GATHERED_ELEMENTS", 2**15)  # several chunks of keys
    monkeypatch.setattr("toolkit_kernels.gpu.backend.get_capture_sizes", lambda max_size: [8, max_size])
    runtime = FakeCudaRuntime(monkeypatch) if INTERPRETED else None
    runner = create_runner(use_reference_operations(names)(torch.float32, runtime and runtime.device))
    assert all(cache.isnan().all() for [cache] in runner.caches)  # warming up wrote no slot
    if runtime:
        runtime.events.clear()
    torch.testing.assert_close(runner.run_steps(STEPS), expected, atol=1e-4, rtol=0)
    assert runner.num_freed_entries == 1
    assert [cache.isfinite().all(3).all(1).sum() for [cache] in runner.caches] == [sum(map(sum, STEPS))] * 2
    if runtime:
        assert runtime.events == ["upload", "replay", "replay", "wait"] * len(STEPS)  # the test waits
        for name, kernel in TRITON_KERNELS.items():
            assert (kernel in runtime.graphs[0]) == (name not in names)
