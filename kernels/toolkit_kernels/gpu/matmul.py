"""Launches `matmul_kernel`."""

from typing import Literal, NamedTuple

import torch
import triton
from torch import Tensor

from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.e4m3 import FP8_DTYPE, MIN_NATIVE_FP8_CAPABILITY
from toolkit_kernels.gpu.fp8 import Fp8Weight, fp8_quantize
from toolkit_kernels.gpu.matmul_configs import MAX_PROGRAMS_PER_SM, MAX_SPLIT_BLOCK_M, MatmulConfig
from toolkit_kernels.gpu.matmul_kernel import matmul_kernel
from toolkit_kernels.interface import Weight

PackedWeight = Weight | Fp8Weight
Epilogue = Literal["store", "swiglu", "add"]


class FusedNorm(NamedTuple):
    """The RMSNorm of a matmul's input."""

    weight: Tensor
    sum_squares: Tensor  # [num_parts, num_tokens]; a token's parts add up to its sum of squares
    eps: float


def get_weight_values(weight: PackedWeight) -> Tensor:
    return weight.qweight if isinstance(weight, Fp8Weight) else weight.values


class MatmulLauncher:
    def __init__(self, device: Device) -> None:
        """Create it outside a graph capture."""
        self._device = device
        self.compile_only = False
        # The number of finished K splits of each output tile; zero between launches.
        self._split_counters = torch.zeros(
            MAX_PROGRAMS_PER_SM * device.num_sms, dtype=torch.int32, device=device.torch_device
        )

    def launch(
        self,
        x: Tensor,
        weight: PackedWeight,
        out: Tensor,
        config: MatmulConfig,
        pdl_options: dict[str, bool],
        *,
        quantize_input: bool,
        epilogue: Epilogue,
        norm: FusedNorm | None = None,
        store_sum_squares: bool = False,
    ) -> Tensor | None:
        """Write or add the product to `out`. With `store_sum_squares`, returns `FusedNorm.sum_squares`."""
        x, values, x_scales = x.contiguous(), get_weight_values(weight), None
        fp8_weight = weight if isinstance(weight, Fp8Weight) else None
        input_scale = fp8_weight.input_scale if fp8_weight and quantize_input else None
        if quantize_input:
            values = values.view(FP8_DTYPE)
            if not config.fuses_input:
                (x, x_scales), input_scale = fp8_quantize(x, input_scale, pdl_options), None
        (num_tokens, in_features), out_features = x.shape, out.shape[1]
        tile_width = config.block_n // 2 if epilogue == "swiglu" else config.block_n
        grid = triton.cdiv(num_tokens, config.block_m), triton.cdiv(out_features, tile_width)
        # A bucket's config also serves token counts with more tiles than there are counters.
        num_splits = config.num_splits if grid[0] * grid[1] <= len(self._split_counters) else 1
        partials = sum_squares = None
        if config.block_m <= MAX_SPLIT_BLOCK_M:
            num_partial_tiles = grid[0] * grid[1] * num_splits if num_splits > 1 else 1
            partials = out.new_empty(num_partial_tiles, config.block_m, config.block_n, dtype=torch.float32)
        if store_sum_squares:
            sum_squares = out.new_empty(grid[1], num_tokens, dtype=torch.float32)
        matmul_kernel.run(
            x,
            x_scales,
            input_scale,
            norm.weight if norm else None,
            norm.sum_squares if norm else None,
            len(norm.sum_squares) if norm else 0,
            norm.eps if norm else 0.0,
            values,
            fp8_weight.scales if fp8_weight else None,
            weight.bias,
            out,
            sum_squares,
            partials,
            self._split_counters,
            num_splits,
            num_tokens,
            out_features,
            in_features,
            EPILOGUE=epilogue,
            SCALE_BLOCK_N=fp8_weight.scale_block_n if fp8_weight else None,
            SCALE_BLOCK_K=fp8_weight.scale_block_k if fp8_weight else None,
            HAS_NATIVE_FP8=self._device.capability >= MIN_NATIVE_FP8_CAPABILITY,
            BLOCK_M=config.block_m,
            BLOCK_N=config.block_n,
            BLOCK_K=config.block_k,
            NUM_STAGES=config.num_stages,
            grid=(*grid, num_splits),
            warmup=self.compile_only,
            num_warps=config.num_warps,
            num_stages=config.num_stages,
            maxnreg=255,  # without a limit, ptxas rounds the register count down and spills
            enable_fp_fusion=True,
            **pdl_options,
        )
        return sum_squares
