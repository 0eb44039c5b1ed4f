"""The matmul kernel, for 16-bit and FP8 weights, with RMSNorm before it and SwiGLU or a residual add after.

An argument that is None removes its feature at compile time. `matmul.py` launches it.
"""

import triton
import triton.language as tl

from toolkit_kernels.gpu.dot import IS_INTERPRETED, dot, dot_from_registers
from toolkit_kernels.gpu.e4m3 import decode_fp8
from toolkit_kernels.gpu.fp8 import load_weight_scales, quantize_groups
from toolkit_kernels.gpu.pdl import wait_for_previous_kernel
from toolkit_kernels.gpu.swiglu import swiglu

PREFETCHED_LINES = tl.constexpr(4)  # of 128 bytes, at the start of each weight row's K range


@triton.jit
def _prefetch_weights(row_ptrs: tl.tensor, start_k: tl.tensor, K: tl.tensor) -> None:
    """Start moving the first tiles into L2 while the previous kernel finishes."""
    line_size: tl.constexpr = 1024 // row_ptrs.dtype.element_ty.primitive_bitwidth
    offs_k = tl.minimum(start_k + tl.arange(0, PREFETCHED_LINES) * line_size, K - 1)
    addresses = (row_ptrs[:, None] + offs_k[None, :]).to(tl.int64)
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [addresses], tl.int32, False, 1
    )


@triton.jit
def _sum_squares(
    sum_squares_ptr: tl.tensor, num_parts: tl.tensor, offs_m: tl.tensor, M: tl.tensor
) -> tl.tensor:
    """Adds the parts [num_parts, M] of each token's sum of squares."""
    total = tl.zeros([128, offs_m.shape[0]], tl.float32)
    for start in range(0, num_parts, 128):
        parts = start + tl.arange(0, 128)[:, None]
        mask = (parts < num_parts) & (offs_m < M)[None, :]
        total += tl.load(sum_squares_ptr + parts * M + offs_m[None, :], mask=mask, other=0.0)
    return tl.sum(total, 0)


@triton.jit
def _dot_fp8(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if IS_INTERPRETED:
        a = decode_fp8(a.to(tl.int8, bitcast=True), False)
        b = decode_fp8(b.to(tl.int8, bitcast=True), False)
    return dot(a, b, tl.zeros([a.shape[0], b.shape[1]], tl.float32))


@triton.jit(do_not_specialize=["M", "num_splits", "num_square_parts"])
def matmul_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,  # if x is already quantized
    input_scale: tl.tensor,
    norm_weight_ptr: tl.tensor,
    sum_squares_ptr: tl.tensor,
    num_square_parts: tl.tensor,
    eps: tl.tensor,
    weight_ptr: tl.tensor,  # 16-bit or fp32; e4m3 to multiply in FP8; or its bits as int8, to dequantize it
    weight_scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_sum_squares_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    split_counters_ptr: tl.tensor,
    num_splits: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,  # the width of the output; with SwiGLU, the weight has 2 * N rows
    K: tl.tensor,
    EPILOGUE: tl.constexpr,
    SCALE_BLOCK_N: tl.constexpr,
    SCALE_BLOCK_K: tl.constexpr,
    HAS_NATIVE_FP8: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Computes weight @ x.T: only `wgmma`'s left operand can be in registers, and only its right narrow."""
    offs_m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    tile_rows = tl.arange(0, BLOCK_N)
    # Out-of-range rows load the last row, and are not stored.
    if EPILOGUE == "swiglu":
        # Eight gate rows alternate with their up rows: a tensor core gives one thread the rows r and r + 8.
        offs_n = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        gate_rows = tl.program_id(1) * (BLOCK_N // 2) + tile_rows // 16 * 8 + tile_rows % 8
        rows = tl.minimum(gate_rows, N - 1) + tile_rows // 8 % 2 * N
    else:
        offs_n = tl.program_id(1) * BLOCK_N + tile_rows
        rows = tl.minimum(offs_n, N - 1)
    split_size = tl.cdiv(K, num_splits * BLOCK_K) * BLOCK_K
    split_start = tl.program_id(2) * split_size
    row_ptrs = weight_ptr + rows.to(tl.int64) * K
    if USE_PDL and BLOCK_M <= 64 and not IS_INTERPRETED:
        _prefetch_weights(row_ptrs, split_start, K)
    wait_for_previous_kernel(USE_PDL)

    if norm_weight_ptr is not None:
        inverse_rms = tl.rsqrt(_sum_squares(sum_squares_ptr, num_square_parts, offs_m, M) / K + eps)
    offs_k = tl.arange(0, BLOCK_K)
    weight_ptrs = row_ptrs[:, None] + offs_k[None, :]
    x_ptrs = x_ptr + offs_m[:, None].to(tl.int64) * K + offs_k[None, :]
    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    split_end = tl.minimum(split_start + split_size, K)
    # With `num_stages` on the loop, the scales are also loaded ahead.
    for start_k in tl.range(split_start, split_end, BLOCK_K, num_stages=NUM_STAGES):
        start_k = tl.multiple_of(start_k, BLOCK_K)
        k_mask = offs_k < K - start_k
        weight = tl.load(weight_ptrs + start_k, mask=k_mask[None, :], other=0.0)
        x = tl.load(x_ptrs + start_k, mask=(offs_m < M)[:, None] & k_mask[None, :], other=0.0)
        if norm_weight_ptr is not None:
            norm_weight = tl.load(norm_weight_ptr + start_k + offs_k, mask=k_mask, other=0.0)
            x = (x.to(tl.float32) * inverse_rms[:, None] * norm_weight[None, :]).to(x.dtype)
        if weight_scales_ptr is not None:
            scales = load_weight_scales(weight_scales_ptr, rows, start_k, K, SCALE_BLOCK_N, SCALE_BLOCK_K)
        if weight.dtype == tl.float8e4nv:
            if x_scales_ptr is None:
                x, x_scales = quantize_groups(x, input_scale)
            else:
                x_scales = tl.load(x_scales_ptr + start_k // BLOCK_K * M + offs_m, mask=offs_m < M, other=0.0)
            # Hopper's FP8 accumulator has about 14 bits, so each group's product is added in fp32.
            acc += _dot_fp8(weight, tl.trans(x)) * (scales[:, None] * x_scales[None, :])
        elif weight.dtype == tl.int8:
            dequantized = (decode_fp8(weight, HAS_NATIVE_FP8).to(tl.float32) * scales[:, None]).to(x.dtype)
            acc = dot_from_registers(dequantized, tl.trans(x), acc)
        elif norm_weight_ptr is not None:
            acc = dot_from_registers(weight, tl.trans(x), acc)
        else:
            acc = dot(weight, tl.trans(x), acc)

    if partials_ptr is not None and num_splits > 1:
        # The last split to finish adds all of them in a fixed order, with no second launch or spin-wait.
        tile_index = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        tile_ptrs = partials_ptr + tile_index * num_splits * (BLOCK_M * BLOCK_N)
        tile_ptrs += tl.arange(0, BLOCK_M)[None, :] * BLOCK_N + tile_rows[:, None]
        token_mask = (offs_m < M)[None, :]
        tl.store(tile_ptrs + tl.program_id(2) * (BLOCK_M * BLOCK_N), acc, mask=token_mask)
        tl.debug_barrier()  # every thread's store precedes the counter's increment
        if tl.atomic_add(split_counters_ptr + tile_index, 1, sem="acq_rel") < num_splits - 1:
            return
        tl.store(split_counters_ptr + tile_index, 0)
        acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
        for split_index in tl.range(num_splits, loop_unroll_factor=2):
            split_ptrs = tile_ptrs + split_index * (BLOCK_M * BLOCK_N)
            acc += tl.load(split_ptrs, mask=token_mask, other=0.0, cache_modifier=".cg")

    if bias_ptr is not None:
        acc += tl.load(bias_ptr + rows).to(tl.float32)[:, None]
    out_ptrs = out_ptr + offs_m[None, :].to(tl.int64) * N + offs_n[:, None]
    out_mask = (offs_m < M)[None, :] & (offs_n < N)[:, None]
    if EPILOGUE == "swiglu":
        gate, up = acc.reshape(BLOCK_N // 16, 2, 8, BLOCK_M).permute(0, 2, 3, 1).split()
        out = swiglu(gate, up).reshape(BLOCK_N // 2, BLOCK_M)
    elif EPILOGUE == "add":
        out = acc + tl.load(out_ptrs, mask=out_mask, other=0.0).to(tl.float32)
    else:
        out = acc
    out = out.to(out_ptr.dtype.element_ty)
    tl.store(out_ptrs, out, mask=out_mask)
    if out_sum_squares_ptr is not None:
        rounded = tl.where(out_mask, out.to(tl.float32), 0.0)
        part_ptrs = out_sum_squares_ptr + tl.program_id(1) * M + offs_m
        tl.store(part_ptrs, tl.sum(rounded * rounded, 0), mask=offs_m < M)
