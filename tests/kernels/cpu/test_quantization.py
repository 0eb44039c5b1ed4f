"""Quantized linear layers, against fp64 and against bf16 rounding error."""

import pytest
import torch

from tests.kernels.cpu.test_matrix import apply_to_rows, make_random
from toolkit_kernels.cpu import NumbaKernels
from toolkit_kernels.cpu.formats import QUANT_GROUP_SIZE
from toolkit_kernels.interface import Weight


def run_linear(x, weight, tile="avx2int16", bias=None, **options):
    """x @ weight.T. `x` comes from an fp32 embedding table, so that only the linear layer quantizes it."""
    kernels = NumbaKernels(torch.bfloat16, 2, tile=tile, **options)
    table = NumbaKernels(torch.float32, 1).pack_weight(Weight(x))
    packed = kernels.pack_weight(Weight(weight, bias))
    kernels.pack_weight = lambda _: table
    return apply_to_rows(kernels, Weight(x), lambda rows: kernels.linear(rows, packed))


def compute_relative_error(actual, x, weight):
    expected = x.double() @ weight.double().T
    return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max()


@pytest.mark.parametrize("in_features", [1, 2, 31, QUANT_GROUP_SIZE, QUANT_GROUP_SIZE + 1, 14336])
@pytest.mark.parametrize("outlier", [1, 30, 10_000])
def test_int16_error_is_under_a_quarter_of_bf16_activation_error(in_features, outlier):
    x = make_random(20, in_features) * 10.0 ** torch.arange(-10, 10)[:, None]
    weight = make_random(300, in_features).bfloat16()
    x[:, in_features // 3] *= outlier
    bf16_result = x.bfloat16().double() @ weight.double().T
    assert (
        compute_relative_error(run_linear(x, weight), x, weight)
        < compute_relative_error(bf16_result, x, weight) / 4
    )


def test_int16_weights_are_mostly_exact_with_bounded_error():
    weight = make_random(70, 9001).bfloat16().float() * 2.0 ** torch.arange(-40, 30)[:, None]
    dequantized = apply_to_rows(NumbaKernels(torch.bfloat16, 1, tile="avx2int16"), Weight(weight))
    assert (dequantized == weight).float().mean() > 0.9
    assert ((dequantized - weight).abs() <= 2**-11 * weight.std(dim=1, keepdim=True)).all()


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}], ids=str)
@pytest.mark.parametrize(
    "num_nonzero", [1, 2, 3, 4, 5, 64, QUANT_GROUP_SIZE - 1, QUANT_GROUP_SIZE, 3 * QUANT_GROUP_SIZE]
)
def test_accumulators_do_not_overflow_for_parallel_vectors(num_nonzero, options):
    weight = torch.zeros(128, 3 * QUANT_GROUP_SIZE)
    weight[:, :num_nonzero] = torch.arange(128, 256)[:, None]  # every bf16 between two powers of two
    x = torch.cat([weight[:3], -weight[:3]])
    torch.testing.assert_close(run_linear(x, weight, **options), x @ weight.T, rtol=4e-4, atol=0)


@pytest.mark.parametrize(
    ("tile", "quantization"), [("avx512int16", None), ("neon", "int8"), ("avx2", "int8")]
)
def test_results_are_bitwise_equal_across_isas_and_row_counts(tile, quantization):
    x = make_random(20, QUANT_GROUP_SIZE + 75)
    weight = make_random(45, QUANT_GROUP_SIZE + 75)
    bias = make_random(45)
    expected = run_linear(x, weight, bias=bias, quantization=quantization)
    torch.testing.assert_close(expected, x @ weight.T + bias, rtol=0, atol=1 if quantization else 0.2)
    for rows in (*range(1, 9), 13, 20):
        assert torch.equal(
            run_linear(x[:rows], weight, tile, bias, quantization=quantization), expected[:rows]
        )


@pytest.mark.parametrize("nonfinite", [torch.nan, torch.inf])
def test_zeros_and_nonfinite_values_propagate(nonfinite):
    x, weight = make_random(4, 40), make_random(5, 40)
    x[0], weight[0], x[1, 7], weight[1, 9] = 0, 0, nonfinite, nonfinite
    actual = run_linear(x, weight)
    assert not (actual[1].isfinite().any() or actual[:, 1].isfinite().any())
    assert actual[2:, 2:].isfinite().all() and not actual[0, 2:].any() and not actual[2:, 0].any()
