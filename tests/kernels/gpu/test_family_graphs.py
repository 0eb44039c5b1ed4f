"""Each family's forward pass as a padded CUDA graph, whose replays run no Python code."""

import pytest
import torch

from tests.kernels.gpu.fake_cuda import FakeCudaRuntime
from tests.kernels.gpu.shared import INTERPRETED, TritonKernels
from tests.models.paged_runner import PagedRunner
from toolkit.models import load_model
from toolkit.models.synthetic import get_small_settings, random_checkpoint
from toolkit_kernels.reference import TorchKernels

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SEQUENCES = [list(range(10)), list(range(50, 60))]
STEPS = [(6, 2), (1, 1), (2, 3)]  # every step but the first has padding


def create_runner(kernels, name):
    checkpoint = random_checkpoint(name, **get_small_settings(name) | {"vocab_size": 100})
    return PagedRunner(load_model(checkpoint, kernels, 64, progress=False), SEQUENCES, 8)


@pytest.mark.parametrize(
    "name", ["Qwen3-30B-A3B-FP8", "Qwen3.5-35B-A3B", "Gemma-4-E2B", "Gemma-4-26B-A4B", "gpt-oss-20b"]
)
def test_replays_match_the_reference_without_its_operations(monkeypatch, name):
    expected = create_runner(TorchKernels(torch.float32), name).run_steps(STEPS)
    monkeypatch.setattr("toolkit_kernels.gpu.backend.get_capture_sizes", lambda max_size: [max_size])
    runtime = FakeCudaRuntime(monkeypatch) if INTERPRETED else None
    runner = create_runner(TritonKernels(torch.float32, runtime and runtime.device), name)
    torch.testing.assert_close(runner.run_steps(STEPS), expected, atol=1e-4, rtol=0)
    if runtime:  # PyTorch is left with gathers, cuBLAS and the scales of the embeddings
        pytorch_operations = {name for name in runtime.graphs[0] if not name.endswith("_kernel")}
        assert pytorch_operations <= {"index_select", "linear", "mul"}
