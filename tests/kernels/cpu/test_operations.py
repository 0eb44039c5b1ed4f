"""The operations of `operation_cases.py`: accuracy against the reference backend, and batch invariance."""

from functools import cache
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from tests.kernels.cpu.operation_cases import CASES, NUM_SEQS, SEQ_LEN, CaseRunner
from tests.kernels.cpu.toy import TEST_ISAS
from tests.models.paged_runner import PagedRunner
from toolkit.bench.families import REDUCED_SETTINGS
from toolkit.models import load_model
from toolkit.models.synthetic import get_small_settings, random_checkpoint
from toolkit_kernels.cpu import NumbaKernels
from toolkit_kernels.experts import ExpertMatrices, ExpertWeights
from toolkit_kernels.reference import TorchKernels

STEPS = [[(0, 0, 1)], [(1, 0, 37), (0, 1, 60), (2, 0, 2)], [(0, 60, 61), (2, 2, 9)], [(0, 61, SEQ_LEN)]]
SETTINGS = [
    (torch.float32, {}, 5e-6),
    (torch.bfloat16, {}, 1e-2),
    (torch.bfloat16, {"quantization": "int8"}, 2e-2),
    *(
        pytest.param(dtype, {"tile": tile}, 1e-2, marks=pytest.mark.slow)
        for dtype, tile in [(torch.float16, None), *((torch.bfloat16, tile) for tile in TEST_ISAS[1:])]
    ),
]


def run_steps(kernels, name):
    runner = CaseRunner(kernels, CASES[name])
    return torch.cat([runner.run_step(*chunks) for chunks in STEPS])


@cache
def get_reference_result(name):
    return run_steps(TorchKernels(torch.float32), name)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "options", "tolerance"), SETTINGS, ids=str)
def test_result_matches_the_reference_in_one_native_call(name, dtype, options, tolerance):
    kernels, expected = NumbaKernels(dtype, 2, **options), get_reference_result(name)
    kernels.pool.run = Mock(wraps=kernels.pool.run)
    with kernels.profile() as spans:
        errors = (run_steps(kernels, name) - expected) / expected.square().mean().sqrt()
    assert errors.square().mean().sqrt() < tolerance
    assert errors.abs().max() < 30 * tolerance
    assert kernels.pool.run.call_count == 2 * len(STEPS)  # the layers, and then the LM head
    assert not [span for span in spans if span.name.startswith("reference")]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_result_is_bitwise_independent_of_chunking_batching_and_rollback(name, dtype):
    expected = CaseRunner(NumbaKernels(dtype, 1), CASES[name]).run_step((1, 0, SEQ_LEN))
    runner, rng = CaseRunner(NumbaKernels(dtype, 3), CASES[name]), np.random.default_rng(0)
    position = other_position = 0
    while position < SEQ_LEN:
        end = min(SEQ_LEN, position + int(rng.choice([1, 2, 7, 50])))
        lag = int(rng.choice([0, 1, 5, 40]))
        result = runner.run_step(
            (NUM_SEQS - 1, other_position, other_position + 3), (1, position, end), lag=lag
        )
        assert torch.equal(result[3:], expected[position:end])
        num_rejected = rng.integers(min(lag, end - position - 1) + 1)
        position, other_position = end - num_rejected, other_position + 3


@pytest.mark.parametrize("name", REDUCED_SETTINGS)
def test_the_layers_of_each_family_are_one_native_call(name):
    kernels = NumbaKernels(torch.bfloat16, 1)
    checkpoint = random_checkpoint(
        name, vocab_size=50, vocab_size_per_layer_input=50, **get_small_settings(name)
    )
    runner = PagedRunner(load_model(checkpoint, kernels, 32, progress=False), [[1, 2, 3]], 3)
    kernels.pool.run = Mock(wraps=kernels.pool.run)
    with kernels.profile() as spans:
        assert runner.run_steps([[3]]).isfinite().all()
    assert kernels.pool.run.call_count == 2  # the layers, and then the LM head
    assert not [span for span in spans if span.name.startswith("reference")]


def test_only_selected_experts_have_tasks():
    kernels = NumbaKernels(torch.float32, 1)
    runner = CaseRunner(kernels, CASES["shared experts"])
    with kernels.profile() as spans:
        runner.run_step((0, 0, 1))
    assert [span.rows for span in spans if span.name.startswith("experts")] == [6, 6]  # of 19


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_mxfp4_experts_stay_4_bit(quantization):
    matrices = ExpertMatrices(*(torch.zeros(2, 256, 128).byte(), None, torch.zeros(2, 256, 8).byte()))
    kernels, weights = (
        NumbaKernels(torch.bfloat16, 1, quantization=quantization),
        ExpertWeights(matrices, matrices),
    )
    num_bytes = sum(matrix.streams.nbytes for layer in kernels.pack_experts(weights) for matrix in layer)
    assert num_bytes <= kernels.get_packed_expert_bytes(weights) < 4 * 256 * 256 * 4.4 / 8


@pytest.mark.parametrize(("field_index", "value"), [(3, NUM_SEQS), (0, 6), (4, -1)])
def test_a_recurrent_task_out_of_range_is_rejected(field_index, value):
    runner = CaseRunner(NumbaKernels(torch.float32, 1), CASES["delta net"])
    replay = runner.replay = Mock(wraps=runner.replay)
    runner.run_step((0, 0, 5))
    (batch,) = replay.call_args.args
    batch.recurrent_tasks[0, field_index] = value
    with pytest.raises(IndexError, match="outside"):
        replay(batch)
