"""Gated DeltaNet's kernels against the reference: outputs, states and ring buffers."""

import pytest
import torch

from tests.kernels.gpu.shared import TOLERANCE, create_kernels
from toolkit.bench.family_kernel_cases import make_delta_net_operands, make_recurrent_batch
from toolkit.bench.kernel_cases import randn
from toolkit_kernels.gpu import recurrent_operations
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.recurrent import DeltaNetShape
from toolkit_kernels.reference import TorchKernels

pytestmark = pytest.mark.gpu

SHAPE = DeltaNetShape(1, 2, 16, 16, 4)
UNEVEN_SHAPE = DeltaNetShape(2, 6, 12, 40, 3)
# A new sequence, decode, drafts after a replay across the ring's end, and a commit among replayed tokens.
SHORT_SPANS = [(0, 0, 2, 2), (7, 8, 1, 8), (41, 44, 3, 44), (0, 2, 1, 1)]
slow = pytest.mark.slow


def make_inputs(kernels, shape, num_tokens):
    width = shape.num_conv_channels + shape.num_value_heads * shape.value_dim
    return randn(kernels, num_tokens, width), randn(kernels, num_tokens, 2 * shape.num_value_heads, seed=1)


def run_layer(kernels, shape, spans, inputs):
    """Slot 0 is unused, and a sequence's slot holds NaN until it has been written."""
    weights, cache = make_delta_net_operands(kernels, shape, len(spans) + 1)
    for slot, (state_position, position, _, _) in zip(range(len(spans), 0, -1), spans, strict=True):
        cache.inputs[slot, position:] = torch.nan
        if state_position == 0:
            cache.states[slot] = torch.nan
    batch = kernels.prepare_batch(make_recurrent_batch(spans))
    return kernels.gated_delta_net(batch, *inputs, shape, weights, cache), cache


def assert_matches_reference(kernels, shape, spans, inputs=None):
    inputs = inputs or make_inputs(kernels, shape, sum(span[2] for span in spans))
    with kernels.runtime.activate():
        actual, cache = run_layer(kernels, shape, spans, inputs)
    expected, expected_cache = run_layer(TorchKernels(kernels.dtype, kernels.device), shape, spans, inputs)
    for result, reference in [(actual, expected), (cache.states, expected_cache.states)]:
        assert (result - reference).float().norm() < 2 * TOLERANCE[kernels.dtype] * reference.float().norm()
    is_written = ~cache.inputs.isnan()
    assert cache.inputs[is_written].float().equal(expected_cache.inputs[is_written].float())
    for slot, (_, position, num_tokens, _) in zip(range(len(spans), 0, -1), spans, strict=True):
        assert is_written[slot, : position + num_tokens].all()


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [(SHAPE, torch.float16), (UNEVEN_SHAPE, torch.float32), pytest.param(SHAPE, torch.bfloat16, marks=slow)],
)
def test_short_tasks_replay_and_commit(shape, dtype):
    assert_matches_reference(create_kernels(dtype), shape, SHORT_SPANS)


@pytest.mark.parametrize(
    ("shape", "dtype", "spans"),
    [
        (SHAPE, torch.float16, [(3, 4, 1, 4), (50, 53, 66, 117)]),
        pytest.param(UNEVEN_SHAPE, torch.float16, [(0, 0, 64, 64), (9, 49, 100, 140)], marks=slow),
        pytest.param(DeltaNetShape(1, 2, 128, 128, 4), torch.bfloat16, [(0, 0, 130, 130)], marks=slow),
    ],
)
@pytest.mark.parametrize("device_overrides", [{}, pytest.param({"capability": 80}, marks=slow)], ids=str)
def test_long_tasks_run_in_chunks(shape, dtype, spans, device_overrides):
    assert_matches_reference(create_kernels(dtype, **device_overrides), shape, spans)


def test_one_program_scans_several_tasks(monkeypatch):
    monkeypatch.setattr(recurrent_operations, "MIN_CHUNKED_TOKENS", 2)
    monkeypatch.setattr(recurrent_operations, "MAX_CONCURRENT_SCANS", 1)
    assert_matches_reference(create_kernels(torch.float16), SHAPE, [(0, 0, 2, 2), (0, 0, 1, 1), (4, 5, 3, 7)])


@slow
def test_chunks_are_accurate_for_a_repeated_token():
    """Equal keys with beta near 1 and no decay are the worst case of the matrix inversion."""
    kernels = create_kernels(torch.float16)
    qkvz = make_inputs(kernels, SHAPE, 1)[0].repeat(64, 1)
    assert_matches_reference(kernels, SHAPE, [(0, 0, 64, 64)], (qkvz, qkvz.new_tensor([[9, 9, -9, -9]] * 64)))


def test_batch_invariant_results_do_not_depend_on_chunking_or_replay(monkeypatch):
    monkeypatch.setattr(recurrent_operations, "MIN_CHUNKED_TOKENS", 2)
    kernels = create_kernels(torch.float16, KernelSettings(batch_invariant=True))
    inputs = make_inputs(kernels, SHAPE, 6)

    def run(spans):
        weights, cache = make_delta_net_operands(kernels, SHAPE, 2)
        outputs = torch.zeros(6, 32, dtype=kernels.dtype, device=kernels.device)
        for span in spans:
            batch, rows = (
                kernels.prepare_batch(make_recurrent_batch([span])),
                slice(span[1], span[1] + span[2]),
            )
            outputs[rows] = kernels.gated_delta_net(
                batch, *(x[rows].clone() for x in inputs), SHAPE, weights, cache
            )
        return outputs, cache.states

    with kernels.runtime.activate():  # the second run rejects token 3, and computes it again
        for expected, actual in zip(run([(0, 0, 6, 6)]), run([(0, 0, 4, 1), (1, 3, 3, 6)]), strict=True):
            assert actual.equal(expected)
