"""The Triton backend's weights, linear layers and norms.

In a small batch, the matmul that adds to the residual stream also stores its sums of squares, and the next
matmul normalizes its input with them. So a norm needs no launch of its own.
"""

from functools import cached_property

import torch.nn.functional as F
from torch import Tensor

from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.device_batch import DeviceBatch
from toolkit_kernels.gpu.fp8 import Fp8Weight, fp8_dequantize, scaled_mm
from toolkit_kernels.gpu.matmul import Epilogue, FusedNorm, MatmulLauncher, PackedWeight, get_weight_values
from toolkit_kernels.gpu.matmul_configs import CUBLAS, MatmulConfig, Operation
from toolkit_kernels.gpu.matmul_selection import MatmulSelector
from toolkit_kernels.gpu.norm import fused_add_rms_norm
from toolkit_kernels.gpu.pdl import get_pdl_options
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.gpu.swiglu import silu_and_mul
from toolkit_kernels.interface import ResidualStream, Weight
from toolkit_kernels.reference.fallback import ReferenceFallback


class LinearOperations(ReferenceFallback[Tensor, PackedWeight, Tensor, DeviceBatch]):
    runtime: Device
    settings: KernelSettings
    _sum_squares_cache: tuple[Tensor, Tensor] | None = None  # a residual, and its current sums of squares

    @cached_property
    def matmul_launcher(self) -> MatmulLauncher:
        return MatmulLauncher(self.runtime)

    @cached_property
    def matmul_selector(self) -> MatmulSelector:
        return MatmulSelector(self.runtime, self.dtype)

    def pack_weight(self, weight: Weight) -> PackedWeight:
        bias = None if weight.bias is None else weight.bias.to(self.device, self.dtype)
        if weight.scales is not None:
            return Fp8Weight.pack(weight, bias, self.device)
        return Weight(weight.values.to(self.device, self.dtype).contiguous(), bias)

    def get_packed_bytes(self, weight: Weight) -> int:
        if weight.scales is not None:
            return weight.values.numel() + weight.scales.nbytes  # an upper bound: rows may share scales
        return weight.values.numel() * self.dtype.itemsize

    def unpack_weight(self, weight: PackedWeight) -> Weight:
        return weight.unpack(self.dtype) if isinstance(weight, Fp8Weight) else weight

    def embed(self, batch: DeviceBatch, weight: PackedWeight) -> Tensor:
        return self.unpack_weight(weight).values.index_select(0, batch.input_ids)

    def fused_add_rms_norm(
        self, update: Tensor | None, residual: Tensor, weight: Tensor, eps: float
    ) -> Tensor:
        if update is not None:
            self._sum_squares_cache = None
        return fused_add_rms_norm(update, residual, weight, eps, self._get_pdl_options())

    def silu_and_mul(self, gate_up: Tensor) -> Tensor:
        return silu_and_mul(gate_up, self._get_pdl_options())

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor:
        return self._multiply(x, weight, self._select_config("linear", x, weight))

    def rms_norm_linear(
        self, residual_stream: ResidualStream[Tensor], norm_weight: Tensor, eps: float, weight: PackedWeight
    ) -> Tensor:
        config = self._select_config("rms_norm_linear", residual_stream.residual, weight)
        x, norm = self._prepare_input(residual_stream, norm_weight, eps, config)
        return self._multiply(x, weight, config, "store", norm)

    def rms_norm_linear_silu_and_mul(
        self, residual_stream: ResidualStream[Tensor], norm_weight: Tensor, eps: float, weight: PackedWeight
    ) -> Tensor:
        config = self._select_config("rms_norm_linear_silu_and_mul", residual_stream.residual, weight)
        x, norm = self._prepare_input(residual_stream, norm_weight, eps, config)
        if config is None:
            return self.silu_and_mul(self._multiply(x, weight, CUBLAS))
        return self._multiply(x, weight, config, "swiglu", norm)

    def linear_add_residual(
        self, x: Tensor, weight: PackedWeight, residual_stream: ResidualStream[Tensor]
    ) -> None:
        config, residual = self._select_config("linear_add_residual", x, weight), residual_stream.residual
        if config is None:
            self.add_residual(self._multiply(x, weight, CUBLAS), residual_stream)
            return
        sum_squares = self.matmul_launcher.launch(
            x,
            weight,
            residual,
            config,
            self._get_pdl_options(),
            quantize_input=self.quantizes_input(weight),
            epilogue="add",
            store_sum_squares=self._fuses_norm(config),
        )
        self._sum_squares_cache = None if sum_squares is None else (residual, sum_squares)

    def quantizes_input(self, weight: PackedWeight) -> bool:
        return self.matmul_selector.get_precision(weight, self.settings) == "w8a8"

    def get_sum_squares(self, residual_stream: ResidualStream[Tensor]) -> Tensor:
        """Apply the stream's pending update, and return `FusedNorm.sum_squares`."""
        residual, update = residual_stream.residual, residual_stream.pending_update
        if (
            update is not None
            or self._sum_squares_cache is None
            or self._sum_squares_cache[0] is not residual
        ):
            sum_squares = fused_add_rms_norm(update, residual, None, 0.0, self._get_pdl_options())
            self._sum_squares_cache, residual_stream.pending_update = (residual, sum_squares), None
        return self._sum_squares_cache[1]

    def _get_pdl_options(self) -> dict[str, bool]:
        return get_pdl_options(self.runtime, self.settings)

    def _select_config(self, operation: Operation, x: Tensor, weight: PackedWeight) -> MatmulConfig | None:
        return self.matmul_selector.select_config(operation, len(x), weight, self.settings)

    def _fuses_norm(self, config: MatmulConfig | None) -> bool:
        """The fused norm adds the squares in another order than the norm's own kernel."""
        return config is not None and config.fuses_input and not self.settings.batch_invariant

    def _prepare_input(
        self,
        residual_stream: ResidualStream[Tensor],
        norm_weight: Tensor,
        eps: float,
        config: MatmulConfig | None,
    ) -> tuple[Tensor, FusedNorm | None]:
        """A matmul's input, and the norm if the matmul has to apply it."""
        if self._fuses_norm(config):
            return residual_stream.residual, FusedNorm(
                norm_weight, self.get_sum_squares(residual_stream), eps
            )
        return self.rms_norm(residual_stream, norm_weight, eps), None

    def _multiply(
        self,
        x: Tensor,
        weight: PackedWeight,
        config: MatmulConfig | None,
        epilogue: Epilogue = "store",
        norm: FusedNorm | None = None,
    ) -> Tensor:
        quantize_input, pdl_options = self.quantizes_input(weight), self._get_pdl_options()
        if config is not None:
            out = x.new_empty(len(x), len(get_weight_values(weight)) // (2 if epilogue == "swiglu" else 1))
            self.matmul_launcher.launch(
                x,
                weight,
                out,
                config,
                pdl_options,
                quantize_input=quantize_input,
                epilogue=epilogue,
                norm=norm,
            )
            return out
        if not isinstance(weight, Fp8Weight):
            return F.linear(x, weight.values, weight.bias)
        if quantize_input:
            return scaled_mm(x, weight, pdl_options)
        return F.linear(x, fp8_dequantize(weight, x.dtype, self.runtime), weight.bias)
