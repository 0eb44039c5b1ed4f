"""The start-up check: wrong kernels are injected, and must be named and replaced."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.gpu.shared import INTERPRETED, capture_small_model
from tests.models.paged_runner import PagedRunner
from toolkit.bench.kernel_cases import make_batch
from toolkit.models import load_model
from toolkit.models.synthetic import get_small_settings, random_checkpoint
from toolkit_kernels.errors import KernelCheckError
from toolkit_kernels.gpu import TritonKernels, check_batches
from toolkit_kernels.gpu.comparison import compute_error
from toolkit_kernels.gpu.cuda_graph import CUDAGraphRunner, get_capture_sizes
from toolkit_kernels.gpu.matmul import MatmulLauncher
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.gpu.tuner import MatmulTuner
from toolkit_kernels.interface import BLOCK_SIZE, BatchLimits
from toolkit_kernels.reference import TorchKernels

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::UserWarning", "ignore::RuntimeWarning")]

LIMITS = BatchLimits(max_num_batched_tokens=8, max_num_seqs=3, max_num_logits=3, max_blocks_per_seq=2)
TINY = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 32}


@pytest.fixture(autouse=True)
def skip_tuning(monkeypatch):
    monkeypatch.setattr(MatmulTuner, "tune", lambda tuner: None)
    if INTERPRETED:
        monkeypatch.setattr(check_batches, "STEP_SIZES", (8,))


def start(kernels_class=TritonKernels, name="Qwen3-8B", dtype=torch.float16, **kernel_settings):
    kernels = kernels_class(dtype, settings=KernelSettings(tune_and_check=True, **kernel_settings))
    return kernels, capture_small_model(kernels, LIMITS, name, **TINY)[0]


@pytest.mark.parametrize(
    ("name", "kernel_settings"),
    [
        ("Qwen3-8B-FP8", {"kv_cache_dtype": "fp8"}),
        pytest.param("Ministral-3-8B-FP8", {"batch_invariant": True}, marks=pytest.mark.slow),
    ],
)
def test_correct_kernels_pass(monkeypatch, name, kernel_settings):
    monkeypatch.setattr(check_batches, "STEP_SIZES", (8, 1))
    kernels, _ = start(name=name, dtype=torch.bfloat16, **kernel_settings)
    assert not kernels.settings.plain_kernels


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["Qwen3-30B-A3B-FP8", "Qwen3.5-35B-A3B", "Gemma-4-E2B", "Gemma-4-26B-A4B", "gpt-oss-20b"]
)
def test_correct_kernels_of_each_family_pass(monkeypatch, name):
    monkeypatch.setattr(check_batches, "STEP_SIZES", (64, 8, 1))
    kernels = TritonKernels(torch.bfloat16, settings=KernelSettings(tune_and_check=True))
    checkpoint = random_checkpoint(name, **get_small_settings(name) | {"vocab_size": 301})
    PagedRunner(load_model(checkpoint, kernels, 192, progress=False), [[0] * 160] * 3, 64)
    assert not kernels.settings.plain_kernels


@pytest.mark.parametrize(
    ("epilogue", "operation"),
    [
        ("add", "linear_add_residual"),
        pytest.param("store", "rms_norm_linear", marks=pytest.mark.slow),
        pytest.param("swiglu", "rms_norm_linear_silu_and_mul", marks=pytest.mark.slow),
    ],
)
def test_wrong_matmul_is_named_and_replaced_by_the_plain_kernels(monkeypatch, epilogue, operation):
    launch = MatmulLauncher.launch

    def launch_with_wrong_columns(self, x, weight, out, *args, **kwargs):
        result = launch(self, x, weight, out, *args, **kwargs)
        if kwargs["epilogue"] == epilogue:
            out[-1, :8].zero_()
        return result

    monkeypatch.setattr(MatmulLauncher, "launch", launch_with_wrong_columns)
    with pytest.warns(UserWarning, match=f"The kernel of {operation} differs .* plain kernels"):
        kernels, forward = start(dtype=torch.float32)
    reference_forward, _ = capture_small_model(TorchKernels(kernels.dtype, kernels.device), LIMITS, **TINY)
    batch = make_batch([(0, 4)], vocab_size=301)
    torch.testing.assert_close(forward(batch), reference_forward(batch), atol=1e-4, rtol=0)


def test_kernel_that_is_wrong_without_a_fallback_stops_the_start():
    class SkipsTheStore(TritonKernels):
        def apply_rope_and_store_kv(self, batch, qkv, shape, rope, qk_norms, eps, cache, *args, **kwargs):
            return super().apply_rope_and_store_kv(batch, qkv, shape, rope, qk_norms, eps, cache.clone())

    with (
        pytest.warns(UserWarning),
        pytest.raises(KernelCheckError, match="of apply_rope_and_store_kv differs"),
    ):
        start(SkipsTheStore)


def test_graph_that_differs_from_its_kernels_is_replaced(monkeypatch):
    """As after a race between overlapping kernels, which only a graph has."""
    replay, runners = CUDAGraphRunner.__call__, []

    def corrupt_first_runner(runner, *args):
        runners.append(runner)
        return replay(runner, *args).mul_(2 if runner is runners[0] else 1)

    monkeypatch.setattr(CUDAGraphRunner, "__call__", corrupt_first_runner)
    with pytest.warns(UserWarning, match="The CUDA graph of 8 tokens differs"):
        kernels, forward = start()
    assert kernels.settings.plain_kernels and forward is not runners[0]


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("out of shared memory"),
        pytest.param(triton.OutOfResources(2, 1, "shared memory"), marks=pytest.mark.slow),
    ],
)
def test_kernel_that_cannot_be_launched_is_replaced(monkeypatch, error):
    def exceed_shared_memory(*args, **kwargs):
        raise error

    monkeypatch.setattr(MatmulLauncher, "launch", exceed_shared_memory)
    with pytest.warns(UserWarning, match="cannot run .* shared memory"):
        assert start()[0].settings.plain_kernels


def test_error_is_relative_to_each_row_and_infinite_for_nan():
    expected = torch.tensor([[1000, 0], [1, torch.nan], [0, 0]])
    assert compute_error(torch.tensor([[1001, 0], [1.5, 7], [0, 0]]), expected) == 0.5
    assert compute_error(torch.tensor([[1000, torch.nan], [1, 0], [0, 0]]), expected) == torch.inf


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.tuples(*[st.integers(1, 5) | st.integers(1, 600)] * 6))
def test_check_batches_respect_every_limit(counts):
    *limit_counts, num_blocks, num_state_slots = counts
    limits = replace(BatchLimits(*limit_counts), has_recurrent_state=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(check_batches, "STEP_SIZES", (2048, 512, 64, 16, 1))
        batches = check_batches.build_check_batches(limits, num_blocks, num_state_slots, 7)
    for batch in batches:
        _, num_seqs, table_width = batch.block_tables.shape
        assert len(batch.input_ids) in get_capture_sizes(limits.max_num_batched_tokens)
        assert num_seqs <= min(limits.max_num_seqs, limits.max_num_logits, num_state_slots)
        assert table_width <= limits.max_blocks_per_seq and batch.input_ids.max() < 7
        assert batch.recurrent_tasks[:, 2].tolist() == batch.positions[batch.query_start_loc[:-1]].tolist()
    slots = np.concatenate([batch.slot_mapping[0] for batch in batches])
    assert len(set(slots)) == len(slots) and slots.max() < num_blocks * BLOCK_SIZE
