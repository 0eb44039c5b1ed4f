"""Every matmul variant that the tuner may choose, against float64 arithmetic at edge-case shapes."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.gpu.shared import DTYPES, INTERPRETED, TOLERANCE, create_kernels
from toolkit.bench.kernel_cases import make_fp8_weight, randn
from toolkit_kernels.gpu.fp8 import fp8_quantize, quantize_reference
from toolkit_kernels.gpu.matmul_configs import CUBLAS, TOKEN_BUCKETS, MatmulConfig, list_candidates
from toolkit_kernels.gpu.pdl import get_pdl_options
from toolkit_kernels.interface import ResidualStream, Weight
from toolkit_kernels.reference.operations import dequantize

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

EPS = 1e-6
# By the weight's scaling, its static input scale, and the setting `fp8_activations`.
FORMATS = {
    "dense": (None, None, True),
    "w8a16 block": ("block", None, False),
    "w8a16 row_group": ("row_group", None, False),
    "w8a8 block dynamic": ("block", None, True),
    "w8a8 row static": ("row", 0.005, True),  # saturates the largest inputs
}
FP8_TOLERANCE = 2e-2  # an input that differs in its last bit may round to the next FP8 value
requires_fp8 = pytest.mark.skipif(create_kernels().runtime.capability < 89, reason="needs sm_89")


def make_weight(weight_format, out_features, in_features):
    scaling, input_scale, _ = FORMATS[weight_format]
    weight = make_fp8_weight(out_features, in_features, scaling or "row", bias=True)
    return replace(weight, input_scale=input_scale) if scaling else Weight(dequantize(weight), weight.bias)


def create_matmul_kernels(weight_format, dtype, **device_overrides):
    kernels = create_kernels(dtype, **device_overrides)
    kernels.settings = replace(kernels.settings, fp8_activations=FORMATS[weight_format][2])
    return kernels


def force_config(kernels, config):
    kernels.matmul_selector.select_config = lambda *arguments: config


def list_tiles(kernels, weight_format):
    """Each distinct tile of the tuner's candidates, split in two if any candidate splits it."""
    weight = kernels.pack_weight(make_weight(weight_format, 8, 1024))
    problem = kernels.matmul_selector.get_problem("linear", weight, kernels.settings)
    configs = {
        config
        for bucket in TOKEN_BUCKETS
        for config in list_candidates(problem, bucket, kernels.dtype, kernels.runtime, batch_invariant=False)
    }
    return sorted(configs - {CUBLAS})


def quantize(x, input_scale):
    """An independent statement of the activation schemes."""
    groups = []
    for group in x.double().split(128, dim=1):
        scale = input_scale or group.abs().amax(1, keepdim=True) / 448
        groups.append((group / scale).clamp(-448, 448).to(torch.float8_e4m3fn).double() * scale)
    return torch.cat(groups, dim=1)


def assert_mlp_is_correct(kernels, weight_format, num_tokens, hidden_size, intermediate_size):
    """Runs all four operations. The second norm takes its sums of squares from the residual's matmul."""
    weights = [
        make_weight(weight_format, 2 * intermediate_size, hidden_size),
        make_weight(weight_format, hidden_size, intermediate_size),
    ]
    gate_up, down = map(kernels.pack_weight, weights)
    quantizes_input = kernels.quantizes_input(gate_up)
    norm_weight = 1 + randn(kernels, hidden_size, seed=1).float() / 4

    def multiply(x, weight):
        x = quantize(x, weight.input_scale) if quantizes_input else x.double()
        return F.linear(x.cpu(), dequantize(weight).double(), weight.bias.double())

    def normalize(x):
        return F.rms_norm(x.float(), [hidden_size], norm_weight, EPS).to(x.dtype)

    def assert_close(actual, expected):
        tolerance = 2 * TOLERANCE[kernels.dtype] + (FP8_TOLERANCE if quantizes_input else 0)
        assert ((actual.cpu() - expected).norm(dim=1) / expected.norm(dim=1)).max() < tolerance

    before = 3 * randn(kernels, num_tokens, hidden_size)
    stream = ResidualStream(before.clone())
    hidden = kernels.rms_norm_linear_silu_and_mul(stream, norm_weight, EPS, gate_up)
    gate, up = multiply(normalize(before), weights[0]).chunk(2, dim=1)
    assert_close(hidden, F.silu(gate) * up)
    assert_close(kernels.linear(hidden, down), multiply(hidden, weights[1]))
    kernels.linear_add_residual(hidden, down, stream)
    projected = kernels.rms_norm_linear(stream, norm_weight, EPS, gate_up)
    assert_close(stream.residual, before.cpu() + multiply(hidden, weights[1]))
    assert_close(projected, multiply(normalize(stream.residual), weights[0]))


def assert_all_tiles_are_correct(weight_format, dtype, hidden_size, intermediate_size, **device_overrides):
    kernels = create_matmul_kernels(weight_format, dtype, **device_overrides)
    configs = {config._replace(num_splits=1): config for config in list_tiles(kernels, weight_format)}
    for config in configs.values():
        force_config(kernels, config)
        assert_mlp_is_correct(kernels, weight_format, config.block_m // 2 + 1, hidden_size, intermediate_size)


@pytest.mark.parametrize("weight_format", ["dense", "w8a16 block", "w8a8 block dynamic"])
def test_every_candidate_tile(weight_format):
    assert_all_tiles_are_correct(weight_format, torch.float16, *((133, 19) if INTERPRETED else (1040, 528)))


@pytest.mark.slow
@pytest.mark.skipif(not INTERPRETED, reason="it would compile 700 kernels")
@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weight_format", FORMATS)
def test_every_candidate_tile_of_each_architecture(weight_format, dtype, capability):
    assert_all_tiles_are_correct(weight_format, dtype, 270, 131, capability=capability)


@pytest.mark.parametrize(
    ("weight_format", "dtype", "num_tokens"),
    [
        ("dense", torch.float32, 17),
        ("dense", torch.bfloat16, 33),
        ("w8a16 row_group", torch.bfloat16, 1),
        ("w8a16 block", torch.float32, 40),
        ("w8a8 row static", torch.bfloat16, 3),
        ("w8a8 row static", torch.float16, 130),
    ],
    ids=str,
)
def test_default_configs(weight_format, dtype, num_tokens):
    assert_mlp_is_correct(create_matmul_kernels(weight_format, dtype), weight_format, num_tokens, 130, 20)


def test_fused_norm_does_not_overflow_float16():
    kernels = create_kernels(torch.float16)
    stream = ResidualStream(torch.full((1, 16), 6e4, dtype=torch.float16, device=kernels.device))
    norm_weight = torch.full((16,), 8.0, device=kernels.device)
    out = kernels.rms_norm_linear(stream, norm_weight, EPS, kernels.pack_weight(Weight(torch.eye(16))))
    assert out.tolist() == [[8] * 16]


def test_sums_of_squares_are_recomputed_after_another_update():
    kernels = create_kernels()
    weight, norm_weight = kernels.pack_weight(Weight(torch.eye(8))), torch.ones(8, device=kernels.device)
    stream = ResidualStream(randn(kernels, 2, 8))
    kernels.linear_add_residual(randn(kernels, 2, 8, seed=1), weight, stream)
    stream.pending_update = 9 * randn(kernels, 2, 8, seed=2)
    expected = kernels.rms_norm(stream, norm_weight, EPS)
    torch.testing.assert_close(kernels.rms_norm_linear(stream, norm_weight, EPS, weight), expected)


def test_split_k_is_deterministic_with_an_empty_split():
    kernels = create_matmul_kernels("w8a16 block", torch.float16)
    force_config(kernels, MatmulConfig(16, 64, 128, 4, 4, num_splits=4))
    weight, x = make_weight("w8a16 block", 70, 300), randn(kernels, 3, 300)
    packed_weight = kernels.pack_weight(weight)
    first = kernels.linear(x, packed_weight)
    expected = F.linear(x.cpu().float(), dequantize(weight), weight.bias)
    torch.testing.assert_close(first.cpu().float(), expected, atol=1e-2, rtol=0)
    assert all(kernels.linear(x, packed_weight).equal(first) for _ in range(1 if INTERPRETED else 500))


@pytest.mark.parametrize(
    ("capability", "dtype", "fp8_activations", "expected"),
    [
        (89, torch.bfloat16, True, True),
        (90, torch.bfloat16, False, False),
        (90, torch.float32, True, False),
        (86, torch.float16, True, False),
    ],
)
def test_activations_are_quantized_from_sm_89_in_16_bits(capability, dtype, fp8_activations, expected):
    kernels = create_kernels(dtype, capability=capability)
    kernels.settings = replace(kernels.settings, fp8_activations=fp8_activations)
    assert kernels.quantizes_input(kernels.pack_weight(make_fp8_weight(8, 8))) == expected


@requires_fp8
def test_every_float16_value_is_quantized_as_by_pytorch():
    kernels = create_kernels(torch.float16)
    x = torch.arange(-(2**15), 2**15, device=kernels.device).short().view(torch.float16).view(-1, 128)
    x = x.nan_to_num()
    values, _ = fp8_quantize(x, 1.0, get_pdl_options(kernels.runtime, kernels.settings))
    assert values.float().equal(x.clamp(-448, 448).to(torch.float8_e4m3fn).float())


@requires_fp8
@pytest.mark.parametrize("input_scale", [None, 0.005])
def test_quantization_has_a_scale_for_each_token_and_group(input_scale):
    kernels = create_kernels(torch.float16)
    x = randn(kernels, 3, 300) * torch.tensor([[1], [100], [0]], device=kernels.device)
    values, scales = fp8_quantize(x, input_scale, get_pdl_options(kernels.runtime, kernels.settings))
    expected = quantize(x, input_scale).nan_to_num().float()
    for actual in (
        values.float() * scales.T.repeat_interleave(128, 1)[:, :300],
        quantize_reference(x, input_scale),
    ):
        assert actual.isclose(expected).float().mean() > 0.99  # a tie may round either way
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0.13)


@pytest.mark.parametrize("capability", [80, create_kernels().runtime.capability])
@pytest.mark.parametrize("num_tokens", [1, TOKEN_BUCKETS[-1]])
def test_every_fp8_bit_pattern_is_dequantized_exactly(capability, num_tokens):
    kernels = create_kernels(capability=capability)
    bit_patterns = torch.tensor([bits for bits in range(256) if bits % 128 != 127], dtype=torch.uint8)
    weight = Weight(bit_patterns.view(torch.float8_e4m3fn)[:, None], scales=torch.ones(254, 1))
    out = kernels.linear(torch.ones(num_tokens, 1, device=kernels.device), kernels.pack_weight(weight))
    assert out.cpu().equal(dequantize(weight).T.expand(num_tokens, -1))


def test_packed_fp8_weight_takes_one_byte_per_element():
    kernels, weight = create_kernels(torch.bfloat16), make_fp8_weight(256, 384)
    packed_weight = kernels.pack_weight(weight)
    assert (packed_weight.qweight.nbytes, packed_weight.scales.shape) == (256 * 384, (2, 3))
    assert 256 * 384 < kernels.get_packed_bytes(weight) < 1.04 * 256 * 384
