"""Selects each matmul's precision and config."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.e4m3 import MIN_NATIVE_FP8_CAPABILITY
from toolkit_kernels.gpu.fp8 import Fp8Weight
from toolkit_kernels.gpu.matmul import PackedWeight, get_weight_values
from toolkit_kernels.gpu.matmul_configs import (
    CUBLAS,
    MatmulConfig,
    MatmulProblem,
    Operation,
    Precision,
    get_default_config,
    get_token_bucket,
)
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.reference.operations import FP8_BLOCK

TuningKey = tuple[MatmulProblem, int]  # with a token bucket
WeightsByProblem = dict[MatmulProblem, list[PackedWeight]]


class MatmulSelector:
    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self._device, self._dtype = device, dtype
        self._recorded: WeightsByProblem | None = None
        self.tuned_configs: dict[TuningKey, MatmulConfig | None] = {}

    def get_precision(self, weight: PackedWeight, settings: KernelSettings) -> Precision:
        if not isinstance(weight, Fp8Weight):
            return "dense"
        is_supported = self._device.capability >= MIN_NATIVE_FP8_CAPABILITY and self._dtype != torch.float32
        return "w8a8" if is_supported and settings.fp8_activations and not settings.plain_kernels else "w8a16"

    def get_problem(
        self, operation: Operation, weight: PackedWeight, settings: KernelSettings
    ) -> MatmulProblem:
        scaling = ""
        if isinstance(weight, Fp8Weight):
            scaling = "row_group" if weight.scale_block_k == FP8_BLOCK else "row"
            scaling = "block" if weight.scale_block_n == FP8_BLOCK else scaling
            scaling += " dynamic" if weight.input_scale is None else " static"
        out_features, in_features = get_weight_values(weight).shape
        precision = self.get_precision(weight, settings)
        return MatmulProblem(
            operation, out_features, in_features, precision, scaling, weight.bias is not None
        )

    def select_config(
        self, operation: Operation, num_tokens: int, weight: PackedWeight, settings: KernelSettings
    ) -> MatmulConfig | None:
        """None stands for cuBLAS."""
        key = self.get_problem(operation, weight, settings), get_token_bucket(num_tokens)
        if self._recorded is not None:
            self._recorded[key[0]].append(weight)
        if settings.plain_kernels and not settings.batch_invariant:
            return CUBLAS
        if key in self.tuned_configs and not settings.plain_kernels:
            return self.tuned_configs[key]
        return get_default_config(*key, self._dtype, self._device, settings.batch_invariant)

    @contextmanager
    def record_problems(self) -> Iterator[WeightsByProblem]:
        """Collects the matmuls that run within the block."""
        self._recorded = defaultdict(list)
        try:
            yield self._recorded
        finally:
            self._recorded = None
