"""The grouped matmul of a mixture of experts. It reads only the experts that have tokens.

Quantized weights are dequantized in registers, and activations stay 16-bit. K is never split, so a result
depends only on its own token and on the tile's shape.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from toolkit_kernels.activation import GatedActivation
from toolkit_kernels.experts import MXFP4_BLOCK
from toolkit_kernels.gpu.activation import activate, get_activation_constants
from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.dot import dot, dot_from_registers
from toolkit_kernels.gpu.e4m3 import MIN_NATIVE_FP8_CAPABILITY, decode_fp8
from toolkit_kernels.gpu.expert_routing import Assignments
from toolkit_kernels.gpu.expert_weights import MXFP4_TILE, PackedExpertMatrices
from toolkit_kernels.gpu.pdl import get_pdl_options, wait_for_previous_kernel
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.gpu.work_items import find_work_item
from toolkit_kernels.reference.operations import FP8_BLOCK

SCALE_COLUMNS, TILE_BYTES = tl.constexpr(MXFP4_BLOCK), tl.constexpr(MXFP4_TILE // 2)


class ExpertConfig(NamedTuple):
    block_m: int  # tokens
    block_n: int  # output columns; a gated tile reads twice as many weight rows
    block_k: int  # divides FP8_BLOCK
    num_warps: int
    num_stages: int


def select_expert_config(
    tokens_per_expert: float,
    weight_format: str,
    dtype: torch.dtype,
    capability: int,
    settings: KernelSettings,
) -> ExpertConfig:
    """Few tokens need many narrow tiles with deep prefetching, and many need to reuse each weight tile."""
    if dtype == torch.float32:  # multiplied without tensor cores, which takes many registers
        config = ExpertConfig(16, 32, 32, 4, 2)
    elif settings.batch_invariant or settings.plain_kernels or 8 < tokens_per_expert <= 48:
        # Without `wgmma`, both halves of an MXFP4 tile's activations are in registers.
        config = ExpertConfig(32 if weight_format == "mxfp4" and capability != 90 else 64, 64, 64, 4, 4)
    elif tokens_per_expert <= 8:
        config = ExpertConfig(16, 32, 128, 2, 4)
    elif capability == 90:
        config = ExpertConfig(128, 128, 64, 8, 4)
    else:
        config = ExpertConfig(128, 64, 64, 8, 3)
    if weight_format == "mxfp4":  # an iteration has two dots, of half a tile each
        return config._replace(block_k=MXFP4_TILE // 2, num_stages=3 if config.block_m > 16 else 5)
    return config


@triton.jit
def _dequantize_mxfp4(codes: tl.tensor, scale_words: tl.tensor) -> tl.tensor:
    """`codes` [rows, 64] has E2M1 values in its top 4 bits, and `scale_words` two scales in its low bytes."""
    # Shifted into fp32's bit fields, an E2M1 value is divided by 2**126, the subnormal 0.5 included.
    values = ((codes >> 6) & -0x7E400000).to(tl.float32, bitcast=True) * 2.0**126
    shifts = tl.arange(0, TILE_BYTES)[None, :] // SCALE_COLUMNS * 8
    return values * (((scale_words[:, None] >> shifts) & 0xFF) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _multiply_tile(
    acc: tl.tensor,
    x: tl.tensor,
    next_x: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    rows: tl.tensor,
    step: tl.tensor,
    NUM_ROWS: tl.constexpr,
    K: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALE_BLOCK_N: tl.constexpr,
    SCALE_BLOCK_K: tl.constexpr,
    HAS_NATIVE_FP8: tl.constexpr,
) -> tl.tensor:
    """acc + weight[rows, the columns of this step] @ x. For MXFP4, `next_x` is the tile's second half."""
    BLOCK_K: tl.constexpr = x.shape[0]
    offs_k = tl.arange(0, BLOCK_K)[None, :]
    if FORMAT == "mxfp4":
        codes = tl.load(values_ptr + (step * NUM_ROWS + rows[:, None]) * TILE_BYTES + offs_k).to(tl.int32)
        scale_words = tl.load(scales_ptr + step * NUM_ROWS + rows)
        acc = dot_from_registers(_dequantize_mxfp4(codes << 28, scale_words).to(x.dtype), x, acc)
        acc = dot_from_registers(_dequantize_mxfp4(codes << 24, scale_words >> 16).to(x.dtype), next_x, acc)
    else:
        offs_k += step * BLOCK_K
        weight = tl.load(values_ptr + rows[:, None] * K + offs_k, mask=offs_k < K, other=0)
        if FORMAT == "fp8":
            scale_row = step * BLOCK_K // SCALE_BLOCK_K * tl.cdiv(NUM_ROWS, SCALE_BLOCK_N)
            scales = tl.load(scales_ptr + scale_row + rows // SCALE_BLOCK_N)
            weight = decode_fp8(weight, HAS_NATIVE_FP8).to(tl.float32) * scales[:, None]
            acc = dot_from_registers(weight.to(x.dtype), x, acc)
        else:
            acc = dot(weight, x, acc)
    return acc


@triton.jit(do_not_specialize=["num_tokens"])
def expert_matmul_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    token_counts_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_tokens: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    ASSIGNMENTS_PER_ROW: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    VALUES_STRIDE: tl.constexpr,
    SCALES_STRIDE: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALE_BLOCK_N: tl.constexpr,
    SCALE_BLOCK_K: tl.constexpr,
    HAS_NATIVE_FP8: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    USE_PDL: tl.constexpr,
    ACTIVATION: tl.constexpr = None,
    ALPHA: tl.constexpr = None,
    LIMIT: tl.constexpr = None,
) -> None:
    """Computes weight @ x.T: only `wgmma`'s left operand can be in registers, and only its right narrow."""
    NUM_ROWS: tl.constexpr = N if ACTIVATION is None else 2 * N
    STEP_SIZE: tl.constexpr = 2 * BLOCK_K if FORMAT == "mxfp4" else BLOCK_K
    wait_for_previous_kernel(USE_PDL)
    experts = tl.arange(0, BLOCK_E)
    token_counts = tl.load(token_counts_ptr + experts, mask=experts < NUM_EXPERTS, other=0)
    expert, tile = find_work_item(tl.cdiv(token_counts, BLOCK_M) * tl.cdiv(N, BLOCK_N), tl.program_id(0))
    if expert >= NUM_EXPERTS:
        return

    # Consecutive programs share a weight tile, so all but the first find it in L2.
    token_count = tl.load(token_counts_ptr + expert)
    offs_m = tile % tl.cdiv(token_count, BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    offs_n = tile // tl.cdiv(token_count, BLOCK_M) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = offs_n if N % BLOCK_N == 0 else tl.minimum(offs_n, N - 1)  # rows past N are not stored
    m_mask = offs_m < token_count
    assignments = tl.load(indices_ptr + expert * num_tokens + offs_m, mask=m_mask, other=0)
    offs_k = tl.arange(0, BLOCK_K)[:, None]
    x_ptrs = x_ptr + (assignments // ASSIGNMENTS_PER_ROW).to(tl.int64) * K + offs_k
    values_ptr += expert.to(tl.int64) * VALUES_STRIDE
    if scales_ptr is not None:
        scales_ptr += expert.to(tl.int64) * SCALES_STRIDE

    acc, up = tl.zeros([BLOCK_N, BLOCK_M], tl.float32), tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range((K + STEP_SIZE - 1) // STEP_SIZE):
        start_k = step * STEP_SIZE
        x = tl.load(x_ptrs + start_k, mask=m_mask & (offs_k < K - start_k), other=0.0)
        next_x = x
        if FORMAT == "mxfp4":
            start_k += BLOCK_K
            next_x = tl.load(x_ptrs + start_k, mask=m_mask & (offs_k < K - start_k), other=0.0)
        acc = _multiply_tile(
            acc, x, next_x, values_ptr, scales_ptr, rows, step,
            NUM_ROWS, K, FORMAT, SCALE_BLOCK_N, SCALE_BLOCK_K, HAS_NATIVE_FP8,
        )  # fmt: skip
        if ACTIVATION is not None:
            up = _multiply_tile(
                up, x, next_x, values_ptr, scales_ptr, rows + N, step,
                NUM_ROWS, K, FORMAT, SCALE_BLOCK_N, SCALE_BLOCK_K, HAS_NATIVE_FP8,
            )  # fmt: skip
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + expert * NUM_ROWS + rows).to(tl.float32)[:, None]
        if ACTIVATION is not None:
            up += tl.load(bias_ptr + expert * NUM_ROWS + rows + N).to(tl.float32)[:, None]
    if ACTIVATION is not None:
        acc = activate(acc, up, ACTIVATION, ALPHA, LIMIT)
    tl.store(
        out_ptr + assignments.to(tl.int64) * N + offs_n[:, None], acc, mask=m_mask & (offs_n < N)[:, None]
    )


def expert_matmul(
    x: Tensor,
    matrices: PackedExpertMatrices,
    assignments: Assignments,
    activation: GatedActivation | None,
    device: Device,
    settings: KernelSettings,
) -> Tensor:
    """A row for each assignment. `x` has a row for each token, or for each assignment."""
    (num_experts, num_tokens), num_assignments = assignments.indices.shape, assignments.weights.numel()
    config = select_expert_config(
        num_assignments / num_experts, matrices.format, x.dtype, device.capability, settings
    )
    out = x.new_empty(num_assignments, matrices.out_features // (2 if activation else 1))
    # Each selected expert has at most one tile that is not full.
    max_num_tiles = (
        num_assignments + min(num_experts, num_assignments) * (config.block_m - 1)
    ) // config.block_m
    scales = matrices.scales
    expert_matmul_kernel[(max_num_tiles * triton.cdiv(out.shape[1], config.block_n),)](
        x,
        matrices.values,
        scales,
        matrices.bias,
        assignments.token_counts,
        assignments.indices,
        out,
        num_tokens,
        NUM_EXPERTS=num_experts,
        ASSIGNMENTS_PER_ROW=num_assignments // len(x),
        N=out.shape[1],
        K=matrices.in_features,
        VALUES_STRIDE=matrices.values[0].numel(),
        SCALES_STRIDE=0 if scales is None else scales[0].numel(),
        FORMAT=matrices.format,
        SCALE_BLOCK_N=matrices.scale_block_n,
        SCALE_BLOCK_K=FP8_BLOCK if scales is not None and scales.shape[1] > 1 else 2**30,
        HAS_NATIVE_FP8=device.capability >= MIN_NATIVE_FP8_CAPABILITY,
        BLOCK_E=triton.next_power_of_2(num_experts),
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_K=config.block_k,
        num_warps=config.num_warps,
        num_stages=config.num_stages,
        maxnreg=255,  # without a limit, ptxas rounds the register count down and spills
        enable_fp_fusion=True,
        **(get_activation_constants(activation) if activation else {}),
        **get_pdl_options(device, settings),
    )
    return out
