"""The mixture of experts' kernels, and the activations that they share, against the reference."""

import pytest
import torch

from tests.kernels.gpu.shared import DTYPES, INTERPRETED, TOLERANCE, create_kernels
from tests.kernels.gpu.test_memory_traffic import get_read_counts  # noqa: F401 (a fixture)
from toolkit.bench.family_kernel_cases import make_expert_matrices, make_experts_case
from toolkit.bench.kernel_cases import make_batch, randn
from toolkit_kernels.activation import GEGLU, SIGMOID_GATE, SWIGLU, GatedActivation
from toolkit_kernels.experts import ExpertMatrices, ExpertWeights, Routing
from toolkit_kernels.gpu import expert_matmul
from toolkit_kernels.gpu.expert_routing import route_tokens
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.reference import TorchKernels
from toolkit_kernels.reference.experts import dequantize_expert, select_experts

pytestmark = pytest.mark.gpu

CLAMPED_SILU = GatedActivation("clamped_silu", alpha=1.702, limit=1.5)
FORMATS = ["float", "fp8", "fp8_rows", "mxfp4"]
NO_PDL = {"USE_PDL": False}


def make_experts(weight_format, num_experts=3, hidden_size=32, intermediate_size=32):
    return ExpertWeights(
        make_expert_matrices(num_experts, 2 * intermediate_size, hidden_size, weight_format),
        make_expert_matrices(num_experts, hidden_size, intermediate_size, weight_format),
    )


def assert_case_matches(case, kernels):
    assert case.compute_error(kernels) < case.tolerance_factor * TOLERANCE[kernels.dtype]


@pytest.mark.parametrize("activation", [SWIGLU, GEGLU, SIGMOID_GATE, CLAMPED_SILU], ids=lambda a: a.name)
def test_gated_activation_reads_column_slices(activation):
    kernels = create_kernels()
    gate, up = 3 * randn(kernels, 2, 1100), 3 * randn(kernels, 2, 1200, seed=1)
    gate[0, :2] = torch.tensor([-1e4, 1e4])
    with kernels.runtime.activate():
        actual = kernels.gated_activation(gate, up, activation, 1030, 7)
    expected = TorchKernels(kernels.dtype, kernels.device).gated_activation(gate, up, activation, 1030, 7)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("has_addend", [False, True])
def test_rms_norm_add_normalizes_each_run_of_columns(has_addend):
    kernels = create_kernels()
    addend = randn(kernels, 2, 72, seed=1) if has_addend else None
    arguments = randn(kernels, 2, 72), randn(kernels, 24, seed=2), 0.1, addend, 0.7
    expected = TorchKernels(kernels.dtype, kernels.device).rms_norm_add(*arguments)
    torch.testing.assert_close(kernels.rms_norm_add(*arguments), expected)


@pytest.mark.parametrize(("renormalize", "num_shared"), [(True, 0), (False, 0), (True, 2), (False, 1)])
def test_routing_breaks_ties_like_the_reference_and_skips_padding(renormalize, num_shared):
    kernels = create_kernels()
    logits = randn(kernels, 5, 11).round()
    logits[4] = torch.nan
    routing = Routing(3, renormalize, num_shared, 2 + randn(kernels, 11, seed=1))
    shifted_slots = torch.tensor([1, 2, 3, 4, 0], dtype=torch.int32, device=kernels.device)
    with kernels.runtime.activate():
        counts, indices, weights = route_tokens(
            logits, shifted_slots, routing, shifted_slots.new_zeros(11), NO_PDL
        )
    expected_experts, expected_weights = select_experts(logits[:4], routing)
    torch.testing.assert_close(weights[:4], expected_weights)
    for expert, count in enumerate(counts.tolist()):
        expected = (expected_experts.flatten() == expert).nonzero().flatten()
        assert sorted(indices[expert, :count].tolist()) == expected.tolist()


def test_routing_selects_distinct_experts_for_non_finite_logits():
    kernels = create_kernels()
    logits = torch.tensor([[torch.nan] * 5, [-torch.inf] * 5], device=kernels.device)
    shifted_slots = torch.ones(2, dtype=torch.int32, device=kernels.device)
    with kernels.runtime.activate():
        assignments = route_tokens(logits, shifted_slots, Routing(3), shifted_slots.new_zeros(5), NO_PDL)
    assert assignments.token_counts.tolist() == [2, 2, 2, 0, 0]


@pytest.mark.parametrize(
    ("weight_format", "dtype", "activation"),
    [("float", torch.float32, GEGLU), ("fp8", torch.float16, SWIGLU), ("mxfp4", torch.float16, CLAMPED_SILU)],
    ids=["float", "fp8", "mxfp4"],
)
def test_experts_match_the_reference(weight_format, dtype, activation):
    """The shared expert has two tiles of tokens, and no size is a multiple of 128."""
    case = make_experts_case(17, 5, 160, 32, weight_format, Routing(1, True, 1), activation, bias=True)
    assert_case_matches(case, create_kernels(dtype))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, None])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize("num_tokens", [1, 30, 130])
def test_every_expert_tile_matches_the_reference(num_tokens, weight_format, dtype, capability):
    if dtype == torch.float32:  # it has one tile for every size
        num_tokens = min(num_tokens, 17)
    kernels = create_kernels(dtype, **{"capability": capability} if capability else {})
    sizes = (128, 192) if weight_format == "fp8" else (160, 96)
    assert_case_matches(
        make_experts_case(num_tokens, 3, *sizes, weight_format, Routing(1, False, 1)), kernels
    )


def test_every_mxfp4_code_is_dequantized_exactly():
    kernels = create_kernels()
    values = torch.arange(256, dtype=torch.uint8).view(1, 4, 64)
    scales = torch.tensor([100, 126, 127, 140, 128, 129, 90, 160] * 2, dtype=torch.uint8).view(1, 4, 4)
    matrices = ExpertMatrices(values, scales=scales)
    packed = kernels.pack_experts(ExpertWeights(matrices, matrices)).down
    identity, indices = torch.eye(128, device=kernels.device), torch.arange(128, device=kernels.device).int()
    assignments = expert_matmul.Assignments(indices.new_tensor([128]), indices[None], identity[:, :1])
    with kernels.runtime.activate():
        out = expert_matmul.expert_matmul(
            identity, packed, assignments, None, kernels.runtime, kernels.settings
        )
    assert out.cpu().equal(dequantize_expert(matrices, 0).T)


@pytest.mark.parametrize("weight_format", FORMATS)
def test_packed_experts_keep_their_values_and_their_size(weight_format):
    kernels, experts = create_kernels(), make_experts(weight_format, 2, 352, 128)
    packed = kernels.pack_experts(experts)
    for expected, actual in zip(vars(experts).values(), vars(packed.unpack()).values(), strict=True):
        assert dequantize_expert(actual, 1).cpu().equal(dequantize_expert(expected, 1))

    def count_bytes(layers):
        tensors = [tensor for m in (layers.gate_up, layers.down) for tensor in (m.values, m.scales)]
        return sum(tensor.nbytes for tensor in tensors if tensor is not None)

    assert count_bytes(packed) <= kernels.get_packed_expert_bytes(experts) < 1.07 * count_bytes(experts)


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter shows each load")
@pytest.mark.parametrize("weight_format", ["fp8", "mxfp4"])
def test_selected_experts_are_read_once_and_the_others_never(get_read_counts, weight_format):  # noqa: F811
    """The third token is padding, and would select expert 1."""
    kernels = create_kernels(torch.float16)
    experts, batch = (
        kernels.pack_experts(make_experts(weight_format)),
        kernels.prepare_batch(make_batch([(0, 3)])),
    )
    batch.shifted_slots[0][2] = 0
    logits = torch.eye(3, dtype=kernels.dtype)[[2, 2, 1]]
    with kernels.runtime.activate():
        kernels.mixture_of_experts(batch, randn(kernels, 3, 32), logits, experts, Routing(1), SWIGLU)
    for matrices in (experts.gate_up, experts.down):
        assert [set(counts) for counts in get_read_counts(matrices.values).reshape(3, -1)] == [{0}, {0}, {1}]


def test_experts_are_repeatable_and_independent_of_the_batch():
    kernels = create_kernels(torch.float16, KernelSettings(batch_invariant=True))
    experts = kernels.pack_experts(make_experts("float"))
    x, logits = randn(kernels, 9, 32), randn(kernels, 9, 3, seed=1)

    def run(start):
        batch = kernels.prepare_batch(make_batch([(0, 9 - start)]))
        return kernels.mixture_of_experts(
            batch, x[start:], logits[start:].clone(), experts, Routing(2), SWIGLU
        )

    with kernels.runtime.activate():
        assert run(0)[8:].equal(run(8))
    assert not experts.token_counts.any()
