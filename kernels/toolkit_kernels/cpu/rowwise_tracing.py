"""Appends the kernels of `rowwise.py` to a trace. `dtype_code` is that of the result."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from toolkit_kernels.activation import GatedActivation
from toolkit_kernels.cpu import rowwise
from toolkit_kernels.cpu.formats import FP32, MatrixView, get_row_stride
from toolkit_kernels.cpu.trace import DynamicRowCount, TracedActivations
from toolkit_kernels.cpu.vectors import LANES

ROWS_PER_TASK = 4
_NO_MATRIX = MatrixView(0, 0, 0, FP32)
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)  # (1 + tanh(x)) / 2 is sigmoid(2 * x)


def add_fused_add_rms_norm(
    update: TracedActivations | None, residual: TracedActivations, weight: Tensor, eps: float, dtype_code: int
) -> TracedActivations:
    trace, width = residual.trace, residual.view.width
    out = trace.allocate_activations(residual.count, width, dtype_code)
    arguments = rowwise.FusedAddRMSNormArgs(
        _NO_MATRIX if update is None else update.require_fp32(width),
        residual.require_fp32(),
        trace.get_fp32_address(weight, width),
        float(eps),
        out.view,
    )
    return _add_kernel(rowwise.fused_add_rms_norm, arguments, out, "add_norm")


def add_silu_and_mul(gate_up: TracedActivations, dtype_code: int) -> TracedActivations:
    out = gate_up.trace.allocate_activations(gate_up.count, gate_up.view.width // 2, dtype_code)
    arguments = rowwise.SiluAndMulArgs(gate_up.require_fp32(), out.view)
    return _add_kernel(rowwise.silu_and_mul, arguments, out, "swiglu")


def add_gated_activation(
    gate: TracedActivations,
    up: TracedActivations,
    activation: GatedActivation,
    width: int,
    up_offset: int,
    dtype_code: int,
) -> TracedActivations:
    if width > gate.view.width or not 0 <= up_offset <= up.view.width - width:
        raise ValueError(
            f"width={width} and up_offset={up_offset} exceed widths {gate.view.width} and {up.view.width}."
        )
    gate, up = convert_to_fp32(gate), convert_to_fp32(up)
    out = gate.trace.allocate_activations(gate.count, width, dtype_code)
    slope, cubic, limit, up_bias = {
        "silu": (1, 0, math.inf, 0),
        "sigmoid": (1, 0, math.inf, 0),
        "gelu_tanh": (_GELU_SLOPE, 0.044715 * _GELU_SLOPE, math.inf, 0),
        "clamped_silu": (activation.alpha, 0, activation.limit, 1),
    }[activation.name]
    arguments = rowwise.GatedActivationArgs(
        gate=gate.view,
        up=up.view._replace(address=up.view.address + 4 * up_offset),
        slope=float(slope),
        cubic=float(cubic),
        limit=float(limit),
        up_bias=float(up_bias),
        multiplies_gate=activation.name != "sigmoid",
        out=out.view,
    )
    return _add_kernel(rowwise.gated_activation, arguments, out)


def add_rms_norm_add(
    x: TracedActivations,
    weight: Tensor | None = None,
    eps: float = 0,
    addend: TracedActivations | None = None,
    factor: float = 1,
) -> TracedActivations:
    """Without `weight`, this is (x + addend) * factor."""
    trace, width = x.trace, x.view.width
    norm_width = width if weight is None else len(weight)
    if width % norm_width:
        raise ValueError(f"The norm's width {norm_width} does not divide the input width {width}.")
    x, addend = convert_to_fp32(x), None if addend is None else convert_to_fp32(addend)
    out = trace.allocate_activations(x.count, width, FP32)
    arguments = rowwise.RMSNormAddArgs(
        x=x.view,
        weight=0 if weight is None else trace.get_fp32_address(weight, norm_width),
        norm_width=norm_width,
        eps=float(eps),
        addend=_NO_MATRIX if addend is None else addend.require_fp32(width),
        factor=float(factor),
        out=out.view,
    )
    return _add_kernel(rowwise.rms_norm_add, arguments, out)


def add_gather(
    x: TracedActivations, row_indices: int, count: DynamicRowCount, dtype_code: int
) -> TracedActivations:
    if x.view.dtype_code != dtype_code:
        x = convert_to_fp32(x)
    out = x.trace.allocate_activations(count, x.view.width, dtype_code)
    return _add_kernel(rowwise.gather, rowwise.GatherArgs(x.view, row_indices, out.view), out)


def convert_to_fp32(x: TracedActivations) -> TracedActivations:
    if x.view.dtype_code == FP32:
        return x
    out = x.trace.allocate_activations(x.count, x.view.width, FP32)
    return _add_kernel(rowwise.upcast, rowwise.UpcastArgs(x.view, out.view), out)


def _add_kernel(
    kernel: Callable[..., None], arguments: tuple[Any, ...], out: TracedActivations, name: str = ""
) -> TracedActivations:
    scratch_bytes = get_row_stride(out.view.width + LANES, FP32)
    out.trace.program.add_operation(
        kernel, arguments, out.count.current, ROWS_PER_TASK, 1, scratch_bytes, name
    )
    return out
