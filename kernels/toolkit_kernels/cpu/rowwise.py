"""Row-wise kernels. They read fp32, and write the dtype that the next GEMM takes."""

from typing import NamedTuple

import numpy as np

from toolkit_kernels.cpu.compiler import Int32Ptr, inline
from toolkit_kernels.cpu.formats import (
    FP32,
    INT16,
    PANEL_WIDTH,
    QUANT_GROUP_SIZE,
    MatrixView,
    get_row_address,
)
from toolkit_kernels.cpu.intrinsics import as_float32_ptr, as_uint32_ptr
from toolkit_kernels.cpu.quantization import quantize_row
from toolkit_kernels.cpu.vectors import (
    LANES,
    exp,
    fma,
    horizontal_sum,
    load,
    load_partial,
    load_scalar,
    maximum,
    minimum,
    sigmoid,
    splat,
    store,
    store_partial,
)


@inline
def convert_row(source: int, width: int, dtype_code: int, target: int) -> None:
    for i in range(0, width, LANES):
        store_partial(dtype_code, target, i, width, load_partial(source, i, width))


@inline
def _store_row(source: int, out: MatrixView, index: int) -> None:
    if out.dtype_code == INT16:
        quantize_row(source, out.width, get_row_address(out, index))
    else:
        convert_row(source, out.width, out.dtype_code, get_row_address(out, index))


@inline
def rms_norm(source: int, width: int, weight: int, eps: float, target: int) -> None:
    """`target` must be padded to a multiple of LANES."""
    sum_squares = splat(0)
    for i in range(0, width, LANES):
        x = load_partial(source, i, width)
        sum_squares = fma(x, x, sum_squares)
    scale = 1 / np.sqrt(horizontal_sum(sum_squares) / width + eps)
    for i in range(0, width, LANES):
        store(target, i, load_partial(source, i, width) * scale * load_partial(weight, i, width))


class FusedAddRMSNormArgs(NamedTuple):
    update: MatrixView  # at address 0 if there is none
    residual: MatrixView
    weight: int
    eps: float
    out: MatrixView


def fused_add_rms_norm(
    args_ptr: list[FusedAddRMSNormArgs], row_start: int, row_end: int, partition: int, scratch: int
) -> None:
    args = args_ptr[0]
    for token in range(row_start, row_end):
        residual, update = get_row_address(args.residual, token), get_row_address(args.update, token)
        if args.update.address:
            for i in range(0, args.out.width, LANES):
                store(residual, i, load(residual, i) + load(update, i))
        rms_norm(residual, args.out.width, args.weight, args.eps, scratch)
        _store_row(scratch, args.out, token)


class SiluAndMulArgs(NamedTuple):
    gate_up: MatrixView
    out: MatrixView


def silu_and_mul(
    args_ptr: list[SiluAndMulArgs], row_start: int, row_end: int, partition: int, scratch: int
) -> None:
    args = args_ptr[0]
    width = args.out.width
    for token in range(row_start, row_end):
        gate_up_row = get_row_address(args.gate_up, token)
        for i in range(0, width, LANES):
            # Clamp so that exp does not overflow; silu(-80) is about -1e-33.
            gate = maximum(splat(-80), load(gate_up_row, i))
            up = load_partial(gate_up_row, width + i, 2 * width)
            store(scratch, i, gate * up / (exp(gate * -1) + 1))
        _store_row(scratch, args.out, token)


class GatedActivationArgs(NamedTuple):
    """g * sigmoid(g * (slope + cubic * g**2)) * (clamp(up, ±limit) + up_bias), g = min(gate, limit)."""

    gate: MatrixView
    up: MatrixView
    slope: float
    cubic: float
    limit: float
    up_bias: float
    multiplies_gate: int  # if 0, the leading factor g is omitted
    out: MatrixView


def gated_activation(
    args_ptr: list[GatedActivationArgs], row_start: int, row_end: int, partition: int, scratch: int
) -> None:
    args = args_ptr[0]
    width, limit = args.out.width, splat(args.limit)
    for token in range(row_start, row_end):
        for i in range(0, width, LANES):
            gate = minimum(limit, load_partial(get_row_address(args.gate, token), i, width))
            up = maximum(limit * -1, minimum(limit, load_partial(get_row_address(args.up, token), i, width)))
            product = sigmoid(gate * (gate * args.cubic * gate + args.slope)) * (up + args.up_bias)
            store(scratch, i, product * gate if args.multiplies_gate else product)
        _store_row(scratch, args.out, token)


class RMSNormAddArgs(NamedTuple):
    x: MatrixView
    weight: int  # 0 to skip the norm
    norm_width: int
    eps: float
    addend: MatrixView  # at address 0 if there is none
    factor: float
    out: MatrixView


def rms_norm_add(
    args_ptr: list[RMSNormAddArgs], row_start: int, row_end: int, partition: int, scratch: int
) -> None:
    """`scratch` holds a row and one more vector."""
    args = args_ptr[0]
    for token in range(row_start, row_end):
        source = get_row_address(args.x, token)
        if args.weight:
            for offset in range(0, 4 * args.out.width, 4 * args.norm_width):
                rms_norm(source + offset, args.norm_width, args.weight, args.eps, scratch + offset)
            source = scratch
        for i in range(0, args.out.width, LANES):
            x = load(source, i)
            if args.addend.address:
                x = x + load(get_row_address(args.addend, token), i)
            store(get_row_address(args.out, token), i, x * args.factor)


@inline
def upcast_row(x: MatrixView, index: int, target: int) -> None:
    """Convert a row that was stored for a GEMM back to fp32."""
    row, out = get_row_address(x, index), as_float32_ptr(target)
    scales = as_float32_ptr(row + 2 * ((x.width + PANEL_WIDTH - 1) & -PANEL_WIDTH))
    for i in range(x.width):
        scale = scales[i // QUANT_GROUP_SIZE] if x.dtype_code == INT16 else np.float32(1)
        out[i] = scale * load_scalar(x.dtype_code, row, i)


class UpcastArgs(NamedTuple):
    x: MatrixView
    out: MatrixView


def upcast(args_ptr: list[UpcastArgs], row_start: int, row_end: int, partition: int, scratch: int) -> None:
    args = args_ptr[0]
    for token in range(row_start, row_end):
        upcast_row(args.x, token, get_row_address(args.out, token))


class GatherArgs(NamedTuple):
    x: MatrixView
    row_indices: Int32Ptr
    out: MatrixView


def gather(args_ptr: list[GatherArgs], row_start: int, row_end: int, partition: int, scratch: int) -> None:
    """Copy the rows at `row_indices`, converting fp32 rows to the dtype of `out`."""
    args = args_ptr[0]
    for token in range(row_start, row_end):
        source = get_row_address(args.x, args.row_indices[token])
        if args.x.dtype_code == FP32:
            _store_row(source, args.out, token)
        else:
            for word in range(args.out.stride // 4):
                as_uint32_ptr(get_row_address(args.out, token))[word] = as_uint32_ptr(source)[word]
