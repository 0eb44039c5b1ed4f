"""Fused residual add and RMSNorm. Each program keeps one row in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from toolkit_kernels.gpu.pdl import wait_for_previous_kernel


@triton.jit
def fused_add_rms_norm_kernel(
    update_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    NUM_COLS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Without `weight_ptr`, it stores only the row's sum of squares."""
    col_offsets = tl.arange(0, BLOCK_SIZE)
    mask = col_offsets < NUM_COLS
    offsets = tl.program_id(0).to(tl.int64) * NUM_COLS + col_offsets
    wait_for_previous_kernel(USE_PDL)
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + col_offsets, mask=mask)
    x = tl.load(residual_ptr + offsets, mask=mask, other=0.0)
    if update_ptr is not None:
        # Normalize the rounded sum, which is what the next layer reads.
        x = (x.to(tl.float32) + tl.load(update_ptr + offsets, mask=mask, other=0.0).to(tl.float32)).to(
            x.dtype
        )
        tl.store(residual_ptr + offsets, x, mask=mask)
    x = x.to(tl.float32)
    sum_squares = tl.sum(x * x)
    if weight_ptr is None:
        tl.store(out_ptr + tl.program_id(0), sum_squares)
    else:
        tl.store(out_ptr + offsets, x * tl.rsqrt(sum_squares / NUM_COLS + eps) * weight, mask=mask)


def fused_add_rms_norm(
    update: Tensor | None, residual: Tensor, weight: Tensor | None, eps: float, pdl_options: dict[str, bool]
) -> Tensor:
    """`update`, `residual` and the result are [num_tokens, hidden_size]. `weight` is [hidden_size].

    Without `weight`, the result is the sums of squares [1, num_tokens], for a matmul that applies the norm.
    """
    num_tokens, hidden_size = residual.shape
    block_size = triton.next_power_of_2(hidden_size)
    if weight is None:
        out = residual.new_empty(1, num_tokens, dtype=torch.float32)
    else:
        out = torch.empty_like(residual)
    num_warps = min(16, triton.cdiv(block_size, 256))  # 16 bytes for each thread, up to 16 warps
    fused_add_rms_norm_kernel[(num_tokens,)](
        update,
        residual,
        weight,
        out,
        eps,
        hidden_size,
        block_size,
        num_warps=num_warps,
        enable_fp_fusion=True,
        **pdl_options,
    )
    return out
