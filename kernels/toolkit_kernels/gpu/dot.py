"""Wrappers of `tl.dot` that work on every GPU and in the interpreter."""

import triton
import triton.language as tl

from toolkit_kernels.gpu.device import INTERPRETED

IS_INTERPRETED = tl.constexpr(INTERPRETED)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """acc + a @ b. fp32 operands keep their precision, where Triton's default would round them to tf32."""
    if IS_INTERPRETED:
        # The interpreter multiplies the bit patterns of bf16 values. And unlike on a GPU, the rounding of
        # NumPy's fp32 product depends on a row's index in the tile.
        a, b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        acc += tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64).to(tl.float32)
    else:
        acc = tl.dot(a, b, acc, input_precision="ieee")
    return acc


@triton.jit
def dot_from_registers(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """`dot` for a loop that computes `a` in registers. It waits until the product is complete.

    On Hopper, Triton leaves a loop's last `wgmma` pending into the next iteration, which overwrites the
    registers that it still reads. Reading the accumulator through a no-op forces the wait.
    """
    acc = dot(a, b, acc)
    if not IS_INTERPRETED:
        acc = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [acc], tl.float32, False, 1)
    return acc
