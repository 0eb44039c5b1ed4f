"""Kernels that compute exact logits: all of them, or only the panels that a sample depends on."""

from typing import NamedTuple

import numpy as np

from toolkit_kernels.cpu.compiler import inline
from toolkit_kernels.cpu.formats import PANEL_WIDTH, MatrixView, get_row_address
from toolkit_kernels.cpu.intrinsics import as_float32_ptr, as_uint8_ptr, as_uint32_ptr
from toolkit_kernels.cpu.matrix import LinearArgs, multiply_panel
from toolkit_kernels.cpu.selection import find_top_k_threshold
from toolkit_kernels.cpu.vectors import LANES, Vector, horizontal_max, load, maximum, splat, store, tanh

assert PANEL_WIDTH == 32 == 2 * LANES  # a word of a bitmask covers one panel


class LogitsArgs(NamedTuple):
    linear: LinearArgs
    soft_cap: float  # 0 if there is none
    is_exact: MatrixView  # a byte for each row and panel; where it is 0, the logits are upper bounds


@inline
def apply_soft_cap(x: Vector, soft_cap: float) -> Vector:
    return tanh(x * (1 / soft_cap)) * soft_cap


@inline
def _compute_panel(args: LogitsArgs, row_start: int, row_end: int, panel_index: int) -> None:
    linear = args.linear
    multiply_panel(linear, linear.layout.address, linear.bias.address, row_start, row_end, panel_index)
    if args.soft_cap:
        for row in range(row_start, row_end):
            logits = get_row_address(linear.out, row)
            for i in range(panel_index * PANEL_WIDTH, (panel_index + 1) * PANEL_WIDTH, LANES):
                store(logits, i, apply_soft_cap(load(logits, i), args.soft_cap))


def compute_logits(
    args_ptr: list[LogitsArgs], row_start: int, row_end: int, panel_index: int, scratch: int
) -> None:
    _compute_panel(args_ptr[0], row_start, row_end, panel_index)


@inline
def compute_allowed_logits(args: LogitsArgs, row: int, bitmask: int) -> None:
    """Compute the panels that have a token of `bitmask`, and fill the others with -inf."""
    logits = get_row_address(args.linear.out, row)
    for panel_index in range(args.is_exact.width):
        if as_uint32_ptr(bitmask)[panel_index]:
            _compute_panel(args, row, row + 1, panel_index)
        else:
            store(logits, panel_index * PANEL_WIDTH, splat(-np.inf))
            store(logits, panel_index * PANEL_WIDTH + LANES, splat(-np.inf))


@inline
def reduce_panels(x: int, vocab_size: int, maxima: int) -> None:
    """Write the maximum of each panel of `x`. Both rows are padded to a multiple of LANES with -inf."""
    num_panels = (vocab_size + PANEL_WIDTH - 1) // PANEL_WIDTH
    store(maxima, num_panels, splat(-np.inf))
    for panel_index in range(num_panels):
        i = panel_index * PANEL_WIDTH
        values = maximum(load(x, i), load(x, i + LANES)) if i + LANES < vocab_size else load(x, i)
        as_float32_ptr(maxima)[panel_index] = horizontal_max(values)


@inline
def refine_panel(args: LogitsArgs, row: int, panel_index: int) -> bool:
    """Replace a panel's upper bounds with its logits. Returns False if that was already done."""
    is_exact = as_uint8_ptr(get_row_address(args.is_exact, row))
    if is_exact[panel_index]:
        return False
    _compute_panel(args, row, row + 1, panel_index)
    is_exact[panel_index] = 1
    return True


@inline
def refine_panels_at_least(args: LogitsArgs, row: int, maxima: int, threshold: float) -> bool:
    """Refine the panels whose entry in `maxima` is at least `threshold`. Returns whether any changed."""
    has_changed = False
    for panel_index in range(args.is_exact.width):
        if as_float32_ptr(maxima)[panel_index] >= threshold:
            has_changed |= refine_panel(args, row, panel_index)
    return has_changed


@inline
def refine_top_panels(
    args: LogitsArgs, row: int, maxima: int, max_logit: float, count: int, values: int, weights: int
) -> None:
    """Refine the `count` panels with the largest `maxima`. `values` and `weights` are scratch rows."""
    threshold = find_top_k_threshold(maxima, args.is_exact.width, max_logit, count, values, weights)
    refine_panels_at_least(args, row, maxima, threshold)
