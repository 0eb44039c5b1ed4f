"""Compares a Triton backend's results with the PyTorch reference, for the tuner and the start-up check."""

import torch
from torch import Tensor

from toolkit_kernels.gpu.fp8 import Fp8Weight, quantize_reference
from toolkit_kernels.gpu.linear_operations import LinearOperations
from toolkit_kernels.gpu.matmul import PackedWeight
from toolkit_kernels.reference import TorchKernels, operations

# Rounding gives about 0.01 in bf16, and a wrong kernel about 1. Adjacent FP8 values differ by up to 0.125.
TOLERANCE, FP8_TOLERANCE = 0.05, 0.15


class ReferenceView(TorchKernels):
    """The reference operations, on the weights and the KV caches of a Triton backend."""

    def __init__(self, kernels: LinearOperations) -> None:
        super().__init__(kernels.dtype, kernels.device)
        self._kernels = kernels

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        if isinstance(weight, Fp8Weight) and self._kernels.quantizes_input(weight):
            x = quantize_reference(x, weight.input_scale).to(x.dtype)
        return operations.linear(x, self._kernels.unpack_weight(weight))

    def read_kv_cache(self, cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        return self._kernels.read_kv_cache(cache, slots)

    def write_kv_cache(self, cache: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
        self._kernels.write_kv_cache(cache, slots, keys, values)


def compute_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative error of a row, in the L2 or the maximum norm.

    It ignores elements whose `expected` is not finite, and is infinite if only `actual` is not.
    """
    min_scale = torch.finfo(torch.float16 if expected.dtype == torch.float16 else torch.float32).tiny
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    is_finite = expected.isfinite()
    difference, expected = (actual - expected).where(is_finite, 0), expected.where(is_finite, 0)
    errors = [
        difference.norm(order, dim=1) / expected.norm(order, dim=1).clamp(min=min_scale)
        for order in (2, torch.inf)
    ]
    return float(torch.cat(errors).nan_to_num(torch.inf, torch.inf).max())
