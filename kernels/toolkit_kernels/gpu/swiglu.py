"""The SwiGLU activation: silu(gate) * up."""

import triton
import triton.language as tl
from torch import Tensor

from toolkit_kernels.gpu.pdl import wait_for_previous_kernel

BLOCK_SIZE = 1024  # four warps, at 16 bytes for each thread


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate / (1 + tl.exp(-gate)) * up


@triton.jit
def silu_and_mul_kernel(
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    NUM_COLS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    col_offsets = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = col_offsets < NUM_COLS
    gate_ptrs = gate_up_ptr + row * 2 * NUM_COLS + col_offsets
    gate = tl.load(gate_ptrs, mask=mask).to(tl.float32)
    up = tl.load(gate_ptrs + NUM_COLS, mask=mask).to(tl.float32)
    tl.store(out_ptr + row * NUM_COLS + col_offsets, swiglu(gate, up), mask=mask)


def silu_and_mul(gate_up: Tensor, pdl_options: dict[str, bool]) -> Tensor:
    """Maps [num_tokens, 2 * intermediate_size] to [num_tokens, intermediate_size]."""
    num_tokens, intermediate_size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, intermediate_size)
    grid = num_tokens, triton.cdiv(intermediate_size, BLOCK_SIZE)
    silu_and_mul_kernel[grid](
        gate_up, out, intermediate_size, BLOCK_SIZE, enable_fp_fusion=True, **pdl_options
    )
    return out
