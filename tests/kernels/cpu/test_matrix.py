"""Weight packing, tested through `embed` and `linear`, and the accuracy of the row-wise kernels."""

import numpy as np
import pytest
import torch

from tests.kernels.cpu.toy import FLOAT_ISA, TEST_ISAS
from toolkit_kernels.cpu import NumbaKernels, roofline
from toolkit_kernels.interface import BatchLimits, ForwardBatch, Weight


def apply_to_rows(kernels, table, operation=lambda rows: rows):
    """Run an operation on every row of a table."""
    num_rows, packed = len(table.values), kernels.pack_weight(table)

    def forward(batch):
        rows = operation(kernels.embed(batch, packed))
        return lambda num_logits: rows.read_rows()

    replay = kernels.capture_forward(forward, BatchLimits(num_rows, 1, 1, num_rows))
    ids, starts = np.arange(num_rows, dtype=np.int32), np.array([0, num_rows], np.int32)
    return replay(ForwardBatch(ids, ids, ids[None], starts, ids[None, None], ids[:0]))


def make_random(*size):
    return torch.randn(size, generator=torch.Generator().manual_seed(sum(size)))


def get_allocated_bytes(packed):
    first, end = np.lib.array_utils.byte_bounds(packed.bias)
    return packed.streams.nbytes + end - first


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("size", [(1, 1), (33, 7), (64, 64), (70, 9001)])
def test_packing_is_lossless(dtype, size):
    kernels, weight = NumbaKernels(dtype, 1, tile=FLOAT_ISA), Weight(make_random(*size[::-1]).T)
    assert torch.equal(apply_to_rows(kernels, weight), weight.values.to(dtype).float())
    assert kernels.get_packed_bytes(Weight(weight.values.to("meta"))) == get_allocated_bytes(
        kernels.pack_weight(weight)
    )


@pytest.mark.parametrize("tile", TEST_ISAS)
@pytest.mark.parametrize("bias", [None, make_random(70)])
def test_get_packed_bytes_equals_the_allocated_size(tile, bias):
    kernels, values = NumbaKernels(torch.bfloat16, 1, tile=tile), make_random(70, 33)
    packed = kernels.pack_weight(Weight(values, bias))
    assert kernels.get_packed_bytes(Weight(values.to("meta"), bias)) == get_allocated_bytes(packed)


@pytest.mark.parametrize("scales", [1, 3])
def test_fp8_is_dequantized(scales):
    weight = Weight(make_random(1000, 300).to(torch.float8_e4m3fn), scales=make_random(1000, scales).abs())
    expected = weight.values.float() * weight.scales[:, torch.arange(300) // 128 % scales]
    assert torch.equal(
        apply_to_rows(NumbaKernels(torch.bfloat16, 1, tile=FLOAT_ISA), weight), expected.bfloat16().float()
    )


def test_int8_is_within_half_a_step_and_half_the_size():
    kernels = NumbaKernels(torch.bfloat16, 1, quantization="int8")
    values = make_random(45, 301) * make_random(45, 1)
    values[3] = 0
    step = values.abs().amax(dim=1, keepdim=True) / 127
    assert ((apply_to_rows(kernels, Weight(values)) - values).abs() <= 0.5001 * step).all()
    assert kernels.get_packed_bytes(Weight(make_random(256, 512))) < 0.51 * 2 * 256 * 512


def test_linear_accepts_fp32_activations_and_adds_the_bias():
    kernels = NumbaKernels(torch.bfloat16, 2, tile=FLOAT_ISA)
    x, weight, bias = make_random(300, 77).bfloat16(), make_random(45, 77).bfloat16(), make_random(45)
    packed = kernels.pack_weight(Weight(weight, bias))
    actual = apply_to_rows(kernels, Weight(x), lambda rows: kernels.linear(rows, packed))
    torch.testing.assert_close(actual, x.float() @ weight.float().T + bias, rtol=0, atol=5e-5)


def test_swiglu_is_accurate_for_gates_of_any_size():
    kernels = NumbaKernels(torch.float32, 1)
    gates = torch.cat([torch.linspace(-79, 120, 4995), torch.tensor([-1e30, -200, 0, 1e30, torch.nan])])[None]
    actual = apply_to_rows(
        kernels, Weight(torch.cat([gates, torch.ones_like(gates)], dim=1)), kernels.silu_and_mul
    )
    expected = torch.nn.functional.silu(gates.double()).float()
    torch.testing.assert_close(actual, expected, rtol=6e-7, atol=1e-30, equal_nan=True)


def test_roofline_measurements_are_in_range():
    kernels = NumbaKernels(torch.bfloat16, 2)
    assert 0 < roofline.read_bandwidth(kernels, 8 << 20) < 1e13
    assert 0 < roofline.matmul_rate(kernels) < 1e14
