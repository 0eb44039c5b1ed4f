"""The kernel benchmark's cases at real sizes, and the errors for a GPU that cannot be used."""

from subprocess import CalledProcessError

import pytest
import torch

from tests.kernels.gpu.fake_cuda import install_fake_gpu
from tests.kernels.gpu.shared import TOLERANCE, create_kernels, requires_gpu
from toolkit.bench import kernel_cases as cases
from toolkit.bench import kernels as bench
from toolkit_kernels.gpu import device

QWEN3_8B_WEIGHT_SHAPES = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)]


@pytest.mark.gpu
@requires_gpu
@pytest.mark.parametrize("case", list(bench.iter_cases(bench.FULL)), ids=lambda case: case.name)
def test_kernel_matches_reference_at_real_size(case):
    """Races need a fully occupied GPU, which the other tests' few programs never produce."""
    assert (
        case.compute_error(create_kernels(torch.bfloat16)) < case.tolerance_factor * TOLERANCE[torch.bfloat16]
    )


@pytest.mark.gpu
@requires_gpu
@pytest.mark.parametrize("num_tokens", [128, 256, 512])
@pytest.mark.parametrize("shape", QWEN3_8B_WEIGHT_SHAPES, ids=str)
def test_fp8_linear_is_correct_and_repeatable_on_wide_tiles(num_tokens, shape):
    """These tiles feed `wgmma` from registers, where a missing wait gives results that vary between runs."""
    kernels, case = create_kernels(torch.bfloat16), cases.make_fp8_linear_case(num_tokens, *shape)
    assert case.compute_error(kernels) < TOLERANCE[torch.bfloat16]
    run = case.prepare(kernels)
    first = run()
    assert torch.stack([(run() == first).all() for _ in range(200)]).all()


@pytest.mark.parametrize(
    ("properties", "message"),
    [
        ({"is_available": False}, "TRITON_INTERPRET=1"),
        ({"name": "Tesla T4", "major": 7, "minor": 5}, "Tesla T4 has 7.5"),
        ({"driver_error": RuntimeError("Failed to find C compiler.")}, "launcher: Failed to find C compiler"),
        ({"driver_error": CalledProcessError(1, ["gcc"])}, "Python's headers .* the compiler failed$"),
    ],
)
def test_unusable_gpu_raises_runtime_error(monkeypatch, properties, message):
    monkeypatch.setattr(device, "INTERPRETED", False)
    install_fake_gpu(monkeypatch, **properties)
    with pytest.raises(RuntimeError, match=message):
        create_kernels()
