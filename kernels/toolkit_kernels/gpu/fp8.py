"""FP8 weights, and the quantization of their inputs. `matmul_kernel.py` multiplies them."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.dot import IS_INTERPRETED
from toolkit_kernels.gpu.e4m3 import FP8_DTYPE, FP8_MAX, MIN_NATIVE_FP8_CAPABILITY, decode_fp8, encode_fp8
from toolkit_kernels.gpu.pdl import wait_for_previous_kernel
from toolkit_kernels.interface import Weight
from toolkit_kernels.reference.operations import FP8_BLOCK

UNPACK_ROWS = 2048  # bounds the memory of the fp32 temporaries
MIN_GROUP_MAXIMUM = tl.constexpr(1e-10)  # keeps the scale of a group of zeros positive


@dataclass
class Fp8Weight:
    qweight: Tensor  # [N, K] as int8, since Triton has no e4m3 type before sm_89
    scales: Tensor  # [ceil(N / scale_block_n), ceil(K / scale_block_k)]
    scale_block_n: int
    scale_block_k: int
    bias: Tensor | None
    input_scale: float | None

    @classmethod
    def pack(cls, weight: Weight, bias: Tensor | None, device: torch.device) -> Self:
        """Per-row block scales would add 3% to the bytes read, so a block of equal rows stores one."""
        scales = weight.scales
        assert scales is not None
        has_k_blocks = scales.shape[1] > 1
        expanded_scales = scales[::FP8_BLOCK].repeat_interleave(FP8_BLOCK, 0)[: len(scales)]
        scale_block_n = FP8_BLOCK if has_k_blocks and expanded_scales.equal(scales) else 1
        return cls(
            qweight=weight.values.view(torch.int8).contiguous().to(device),
            scales=scales[::scale_block_n].contiguous().to(device),
            scale_block_n=scale_block_n,
            scale_block_k=FP8_BLOCK if has_k_blocks else 2**30,
            bias=bias,
            input_scale=weight.input_scale,
        )

    def unpack(self, dtype: torch.dtype) -> Weight:
        """The dequantized weight, computed on the device with static shapes."""
        rows, columns = (torch.arange(size, device=self.qweight.device) for size in self.qweight.shape)
        row_scales = self.scales[rows // self.scale_block_n]
        chunks = [
            (values.view(FP8_DTYPE).float() * scales[:, columns // self.scale_block_k]).to(dtype)
            for values, scales in zip(
                self.qweight.split(UNPACK_ROWS), row_scales.split(UNPACK_ROWS), strict=True
            )
        ]
        return Weight(torch.cat(chunks), self.bias)


@triton.jit
def quantize_groups(x: tl.tensor, input_scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The e4m3 values and the scale of each row of x [tokens, 128]. Without `input_scale`, it is dynamic."""
    x = x.to(tl.float32)
    if input_scale is None:
        scales = tl.maximum(tl.max(tl.abs(x), 1), MIN_GROUP_MAXIMUM) * (1 / FP8_MAX)
    else:
        scales = tl.zeros([x.shape[0]], tl.float32) + input_scale
    x *= (1 / scales)[:, None]
    # Both saturate. The interpreter's own cast mishandles ties, carries and subnormals.
    return encode_fp8(x).to(tl.float8e4nv, bitcast=True) if IS_INTERPRETED else x.to(tl.float8e4nv), scales


@triton.jit
def load_weight_scales(
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    start_k: tl.tensor,
    K: tl.tensor,
    SCALE_BLOCK_N: tl.constexpr,
    SCALE_BLOCK_K: tl.constexpr,
) -> tl.tensor:
    return tl.load(scales_ptr + rows // SCALE_BLOCK_N * tl.cdiv(K, SCALE_BLOCK_K) + start_k // SCALE_BLOCK_K)


@triton.jit(do_not_specialize=["M"])
def fp8_quantize_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    input_scale: tl.tensor,
    M: tl.tensor,
    K: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(USE_PDL)
    offs_k = tl.program_id(0) * BLOCK_K + tl.arange(0, BLOCK_K)
    offs_m = tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)
    offsets = offs_m[:, None].to(tl.int64) * K + offs_k[None, :]
    mask = (offs_m < M)[:, None] & (offs_k < K)[None, :]
    values, scales = quantize_groups(tl.load(x_ptr + offsets, mask=mask, other=0.0), input_scale)
    tl.store(out_ptr + offsets, values, mask=mask)
    tl.store(scales_ptr + tl.program_id(0) * M + offs_m, scales, mask=offs_m < M)


def fp8_quantize(x: Tensor, input_scale: float | None, pdl_options: dict[str, bool]) -> tuple[Tensor, Tensor]:
    """Maps [num_tokens, K] to e4m3 values of that shape, and their scales [ceil(K / 128), num_tokens]."""
    (num_tokens, in_features), block_m = x.shape, 32
    out = torch.empty_like(x, dtype=FP8_DTYPE)
    scales = x.new_empty(triton.cdiv(in_features, FP8_BLOCK), num_tokens, dtype=torch.float32)
    fp8_quantize_kernel[len(scales), triton.cdiv(num_tokens, block_m)](
        x,
        out,
        scales,
        input_scale,
        num_tokens,
        in_features,
        BLOCK_M=block_m,
        BLOCK_K=FP8_BLOCK,
        enable_fp_fusion=True,
        **pdl_options,
    )
    return out, scales


def quantize_reference(x: Tensor, input_scale: float | None) -> Tensor:
    """In PyTorch, the fp32 values that `fp8_quantize` represents."""
    groups = F.pad(x.float(), (0, -x.shape[1] % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
    limit = FP8_MAX.value
    scales = input_scale or groups.abs().amax(2, keepdim=True).clamp(min=MIN_GROUP_MAXIMUM.value) / limit
    values = (groups * (1 / scales)).clamp(-limit, limit).to(FP8_DTYPE)
    return (values.float() * scales).flatten(1)[:, : x.shape[1]]


def scaled_mm(x: Tensor, weight: Fp8Weight, pdl_options: dict[str, bool]) -> Tensor:
    """The FP8 matmul of cuBLAS. Its support for scales depends on the GPU and on PyTorch's build."""
    num_tokens = len(x)
    if weight.scale_block_k == FP8_BLOCK and num_tokens % 4:  # block scales need a multiple of 4 rows
        x = F.pad(x, (0, 0, 0, -num_tokens % 4))
    values, scales = fp8_quantize(x, weight.input_scale, pdl_options)
    # With one weight scale for each row, it takes one activation scale for each token.
    x_scales = scales.T if weight.scale_block_k == FP8_BLOCK else scales[0, :, None]
    qweight = weight.qweight.view(FP8_DTYPE)
    out = torch._scaled_mm(values, qweight.T, x_scales, weight.scales.T, out_dtype=x.dtype)[:num_tokens]
    return out if weight.bias is None else out.add_(weight.bias)


@triton.jit
def fp8_dequantize_kernel(
    qweight_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    SCALE_BLOCK_N: tl.constexpr,
    SCALE_BLOCK_K: tl.constexpr,
    HAS_NATIVE_FP8: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    start_k, offs_n = tl.program_id(0) * BLOCK_K, tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_k = start_k + tl.arange(0, BLOCK_K)
    offsets = offs_n[:, None].to(tl.int64) * K + offs_k[None, :]
    mask = (offs_n < N)[:, None] & (offs_k < K)[None, :]
    scales = load_weight_scales(
        scales_ptr, tl.minimum(offs_n, N - 1), start_k, K, SCALE_BLOCK_N, SCALE_BLOCK_K
    )
    out_ptrs = out_ptr + offsets
    qweight = tl.load(qweight_ptr + offsets, mask=mask, other=0)
    tl.store(out_ptrs, decode_fp8(qweight, HAS_NATIVE_FP8).to(tl.float32) * scales[:, None], mask=mask)


def fp8_dequantize(weight: Fp8Weight, dtype: torch.dtype, device: Device) -> Tensor:
    """The weight in `dtype`, with the same rounding as in `matmul_kernel`."""
    (out_features, in_features), block_n = weight.qweight.shape, 32
    out = torch.empty_like(weight.qweight, dtype=dtype)
    fp8_dequantize_kernel[triton.cdiv(in_features, FP8_BLOCK), triton.cdiv(out_features, block_n)](
        weight.qweight,
        weight.scales,
        out,
        out_features,
        in_features,
        SCALE_BLOCK_N=weight.scale_block_n,
        SCALE_BLOCK_K=weight.scale_block_k,
        HAS_NATIVE_FP8=device.capability >= MIN_NATIVE_FP8_CAPABILITY,
        BLOCK_N=block_n,
        BLOCK_K=FP8_BLOCK,
        enable_fp_fusion=True,
    )
    return out
