"""Gated activations, and other elementwise operations."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from toolkit_kernels.activation import GatedActivation
from toolkit_kernels.gpu.pdl import wait_for_previous_kernel

BLOCK_SIZE = 1024  # four warps, at 16 bytes for each thread
GELU_FACTOR = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Its absolute error is that of fp32 near 1."""
    return 2 * sigmoid(2 * x) - 1


@triton.jit
def activate(
    gate: tl.tensor, up: tl.tensor, NAME: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """A GatedActivation of fp32 values."""
    if NAME == "silu":
        gate *= sigmoid(gate)
    elif NAME == "gelu_tanh":
        gate *= sigmoid((gate + 0.044715 * gate * gate * gate) * GELU_FACTOR)
    elif NAME == "sigmoid":
        gate = sigmoid(gate)
    else:
        tl.static_assert(NAME == "clamped_silu")
        gate, up = tl.minimum(gate, LIMIT), tl.minimum(tl.maximum(up, -LIMIT), LIMIT) + 1
        gate *= sigmoid(ALPHA * gate)
    return gate * up


def get_activation_constants(activation: GatedActivation) -> dict[str, str | float]:
    return {"ACTIVATION": activation.name, "ALPHA": activation.alpha, "LIMIT": activation.limit}


@triton.jit
def gated_activation_kernel(
    gate_ptr: tl.tensor,
    up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    up_offset: tl.tensor,
    GATE_STRIDE: tl.constexpr,
    UP_STRIDE: tl.constexpr,
    NUM_COLS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(USE_PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    mask = columns < NUM_COLS
    gate = tl.load(gate_ptr + row * GATE_STRIDE + columns, mask=mask).to(tl.float32)
    up = tl.load(up_ptr + row * UP_STRIDE + up_offset + columns, mask=mask).to(tl.float32)
    tl.store(out_ptr + row * NUM_COLS + columns, activate(gate, up, ACTIVATION, ALPHA, LIMIT), mask=mask)


def gated_activation(
    gate: Tensor,
    up: Tensor,
    activation: GatedActivation,
    width: int,
    up_offset: int,
    pdl_options: dict[str, bool],
) -> Tensor:
    out = gate.new_empty(len(gate), width)
    gated_activation_kernel[len(gate), triton.cdiv(width, BLOCK_SIZE)](
        gate,
        up,
        out,
        up_offset,
        GATE_STRIDE=gate.stride(0),
        UP_STRIDE=up.stride(0),
        NUM_COLS=width,
        BLOCK_SIZE=BLOCK_SIZE,
        enable_fp_fusion=True,
        **get_activation_constants(activation),
        **pdl_options,
    )
    return out


@triton.jit
def rms_norm_add_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    addend_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    factor: tl.tensor,
    NUM_COLS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK_SIZE)
    offsets, mask = tl.program_id(0).to(tl.int64) * NUM_COLS + columns, columns < NUM_COLS
    weight = tl.load(weight_ptr + columns, mask=mask)
    wait_for_previous_kernel(USE_PDL)
    x = tl.load(x_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    x = x * tl.rsqrt(tl.sum(x * x) / NUM_COLS + eps) * weight
    if addend_ptr is not None:
        x += tl.load(addend_ptr + offsets, mask=mask).to(tl.float32)
    tl.store(out_ptr + offsets, x * factor, mask=mask)


def rms_norm_add(
    x: Tensor, weight: Tensor, eps: float, addend: Tensor | None, factor: float, pdl_options: dict[str, bool]
) -> Tensor:
    """A program normalizes each run of len(weight) columns."""
    out, block_size = torch.empty_like(x), triton.next_power_of_2(len(weight))
    rms_norm_add_kernel[(x.numel() // len(weight),)](
        x,
        weight,
        addend,
        out,
        float(eps),
        float(factor),
        NUM_COLS=len(weight),
        BLOCK_SIZE=block_size,
        num_warps=min(16, triton.cdiv(block_size, 256)),
        enable_fp_fusion=True,
        **pdl_options,
    )
    return out


@triton.jit
def soft_cap_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    soft_cap: tl.tensor,
    NUM_COLS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(USE_PDL)
    columns = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    offsets, mask = tl.program_id(0).to(tl.int64) * NUM_COLS + columns, columns < NUM_COLS
    x = tl.load(x_ptr + offsets, mask=mask).to(tl.float32)
    tl.store(out_ptr + offsets, soft_cap * tanh(x / soft_cap), mask=mask)


def apply_soft_cap(logits: Tensor, soft_cap: float, pdl_options: dict[str, bool]) -> Tensor:
    """The result is fp32: near the cap, 16 bits would round different logits to one value."""
    out = torch.empty_like(logits, dtype=torch.float32)
    soft_cap_kernel[len(logits), triton.cdiv(logits.shape[1], BLOCK_SIZE)](
        logits, out, float(soft_cap), logits.shape[1], BLOCK_SIZE, enable_fp_fusion=True, **pdl_options
    )
    return out
