"""Operations that the CPU backend lacks run their PyTorch reference between native segments."""

from unittest.mock import Mock

import pytest
import torch

from tests.kernels.cpu.test_forward import RMS_TOLERANCES, compute_logits, fill_with_nan, get_reference_logits
from tests.kernels.cpu.toy import FLOAT_ISA, TOY_CONFIGS, ToyModel
from tests.models.paged_runner import OPERATIONS, PagedRunner, remove_operations
from toolkit.models import load_model
from toolkit.models.synthetic import SMALL, random_checkpoint
from toolkit_kernels.cpu import NumbaKernels
from toolkit_kernels.interface import Weight

# Together these cover every layout of activations, weights and KV cache.
SETTINGS = [
    (torch.float32, FLOAT_ISA),
    (torch.float16, FLOAT_ISA),
    (torch.bfloat16, "avx2int16"),
    (torch.bfloat16, "emulated"),
]


@pytest.mark.parametrize("names", [*([name] for name in OPERATIONS), OPERATIONS], ids="+".join)
@pytest.mark.parametrize(("dtype", "tile"), SETTINGS, ids=str)
@pytest.mark.parametrize("config_name", ["window", "wide"])
def test_logits_match_without_native_operations(names, dtype, tile, config_name):
    kernels = remove_operations(NumbaKernels, *names)(dtype, 1, tile=tile)
    errors = compute_logits(kernels, config_name, prepare_cache=fill_with_nan) - get_reference_logits(
        config_name
    )
    assert errors.square().mean().sqrt() < RMS_TOLERANCES[dtype]
    assert errors.abs().max() < 20 * RMS_TOLERANCES[dtype]


@pytest.mark.parametrize(("names", "num_native_calls"), [([], 2), (["silu_and_mul"], 4), (OPERATIONS, 0)])
def test_native_call_count(names, num_native_calls):
    """One for each segment of the layers, and one for the LM head."""
    kernels = remove_operations(NumbaKernels, *names)(torch.float32, 1)
    toy = ToyModel(kernels, TOY_CONFIGS["aligned"])
    kernels.pool.run = Mock(wraps=kernels.pool.run)
    with kernels.profile() as spans:
        toy.run_step((0, 0, 5))
    assert kernels.pool.run.call_count == num_native_calls
    assert [span.name for span in spans].count("reference silu_and_mul") == (2 if names else 0)


def test_int8_weights_unpack_to_within_half_a_step():
    kernels, values = NumbaKernels(torch.bfloat16, 1, quantization="int8"), torch.randn(45, 301)
    errors = kernels.unpack_weight(kernels.pack_weight(Weight(values))).values - values
    assert (errors.abs() <= 0.5001 * values.abs().amax(1, keepdim=True) / 127).all()


def test_layers_call_the_fusible_operations():
    kernels, calls = NumbaKernels(torch.float32, 1), Mock()
    for name in ("rms_norm_linear", "rms_norm_linear_silu_and_mul", "linear_add_residual"):
        setattr(kernels, name, Mock(wraps=getattr(kernels, name)))
        calls.attach_mock(getattr(kernels, name), name)
    checkpoint = random_checkpoint("Qwen3-8B", **SMALL | {"num_hidden_layers": 1, "vocab_size": 50})
    PagedRunner(load_model(checkpoint, kernels, 32, progress=False), [[1]], 1)
    attention = ["rms_norm_linear", "linear_add_residual"]
    mlp = ["rms_norm_linear_silu_and_mul", "rms_norm_linear", "linear_add_residual"]
    assert [name for name, _, _ in calls.mock_calls] == attention + mlp
