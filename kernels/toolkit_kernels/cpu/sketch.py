"""An int8 sketch of the LM head, which gives an upper bound on every logit from fewer bytes.

Each input feature is standardized over the vocabulary: a token's weights are w = mean + deviation * z, and
the sketch stores z as int8. With y = deviation * x, the logit is x . mean + y . z. By the Cauchy-Schwarz
inequality, rounding z changes it by at most |y| times the norm of the rounding error. Standardizing makes
that bound 2 to 17 times tighter on SmolLM2 and GPT-2, whose embeddings share a few large features.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from toolkit_kernels.cpu import packing
from toolkit_kernels.cpu.compiler import inline
from toolkit_kernels.cpu.formats import (
    FP32,
    INT8,
    PANEL_WIDTH,
    QUANT_GROUP_SIZE,
    MatrixView,
    get_row_address,
    get_row_stride,
    round_up,
)
from toolkit_kernels.cpu.intrinsics import as_float32_ptr, as_uint8_ptr, as_uint16_ptr, as_uint32_ptr
from toolkit_kernels.cpu.logits import apply_soft_cap
from toolkit_kernels.cpu.matrix import LinearArgs, PackedMatrix, PanelLayout, multiply_panel, unpack_channel
from toolkit_kernels.cpu.memory import ArenaAllocator, get_address
from toolkit_kernels.cpu.pool import ThreadPool
from toolkit_kernels.cpu.program import Program
from toolkit_kernels.cpu.quantization import EPSILON, MAX_ACTIVATION_NORM, quantize_row
from toolkit_kernels.cpu.rowwise import upcast_row
from toolkit_kernels.cpu.vectors import (
    LANES,
    fma,
    horizontal_max,
    horizontal_sum,
    load,
    load_partial,
    maximum,
    splat,
    store,
    store_int16,
)

_NUM_SAMPLED_CHANNELS = 256  # for the mean and the deviation; any values give valid bounds
_ROUNDING_BIAS = 1.5 * 2**23  # adding it rounds an fp32 to an integer
# The norm of the error of `quantize_row`, as a fraction of the row's norm.
_INPUT_ERROR = 1.01 * 0.5 * QUANT_GROUP_SIZE**0.5 / MAX_ACTIVATION_NORM
_SOFT_CAP_ERROR = 1e-5  # of the cap; the approximation of tanh is not exactly monotonic


@dataclass(frozen=True)
class Sketch:
    weight: PackedMatrix
    statistics: np.ndarray  # fp32: a row of means and a row of deviations
    errors: np.ndarray  # fp32, for each token: its bound's margin, as a fraction of |y|
    rounding_error: float  # of the fp32 arithmetic in any logit, as a fraction of |x|


def get_sketch_bytes(out_features: int, in_features: int, strip_width: int) -> int:
    weight_bytes = packing.get_matrix_bytes(out_features, in_features, INT8, strip_width)
    return weight_bytes + 4 * round_up(out_features, PANEL_WIDTH)


def build_sketch(
    weight: PackedMatrix, strip_width: int, pool: ThreadPool, allocator: ArenaAllocator
) -> Sketch:
    """From the packed weights and not the checkpoint's, since those are what the exact logits use."""
    in_features, num_panels = weight.layout.in_features, len(weight.bias)
    channels = np.arange(0, weight.out_features, -(-weight.out_features // _NUM_SAMPLED_CHANNELS))
    deviations, means = torch.std_mean(packing.unpack_channels(weight, channels), dim=0, correction=0)
    # The sample can miss the only tokens that use a feature, and their z must stay in range.
    statistics = torch.stack([means, deviations.clamp(min=deviations.mean() / 16 + 1e-15)]).numpy()
    # Twice the worst relative error of an fp32 dot product, with a few operations before and after it.
    sum_error = (in_features + 16) * 2.0**-23
    packed = packing.allocate_matrix(weight.out_features, in_features, INT8, strip_width, allocator)
    errors = allocator.allocate(4 * PANEL_WIDTH * num_panels).view(np.float32)
    norms = np.zeros(len(errors), np.float32)
    program, stride = Program(pool, allocator), get_row_stride(in_features, FP32)
    arguments = QuantizeArgs(
        source=weight.layout,
        target=packed.layout,
        means=get_address(statistics[0]),
        deviations=get_address(statistics[1]),
        errors=get_address(errors),
        norms=get_address(norms),
        relative_error=_INPUT_ERROR + sum_error,
        scratch_stride=stride,
    )
    program.add_operation(quantize_panel, arguments, np.ones(1, np.int64), 1, num_panels, 2 * stride)
    program.run()
    # The exact logit and x . mean are each a sum of `in_features` products.
    return Sketch(packed, statistics, errors, 2 * sum_error * float(norms.max()))


@inline
def _compute_dot(a: int, b: int, width: int) -> np.float32:
    total = splat(0)
    for i in range(0, width, LANES):
        total = fma(load_partial(a, i, width), load_partial(b, i, width), total)
    return horizontal_sum(total)


@inline
def _compute_norm(x: int, width: int) -> float:
    """The epsilon covers squares that underflow."""
    return np.sqrt(_compute_dot(x, x, width) + EPSILON)


class QuantizeArgs(NamedTuple):
    source: PanelLayout
    target: PanelLayout
    means: int
    deviations: int
    errors: int
    norms: int  # of each token's weights
    relative_error: float  # of the sketch's GEMM, as a fraction of the product of its operands' norms
    scratch_stride: int  # scratch holds two rows


def quantize_panel(
    args_ptr: list[QuantizeArgs], row_start: int, row_end: int, panel_index: int, scratch: int
) -> None:
    args = args_ptr[0]
    target, width = args.target, args.source.in_features
    z, integers = scratch, scratch + args.scratch_stride
    for column in range(PANEL_WIDTH):
        channel = panel_index * PANEL_WIDTH + column
        unpack_channel(args.source, channel, z)
        as_float32_ptr(args.norms)[channel] = _compute_norm(z, width)
        values, abs_max = as_float32_ptr(z), splat(EPSILON)
        for i in range(width):
            values[i] = (values[i] - as_float32_ptr(args.means)[i]) / as_float32_ptr(args.deviations)[i]
        for i in range(0, width, LANES):
            x = load_partial(z, i, width)
            abs_max = maximum(maximum(x, x * -1), abs_max)
        scale, norm = np.float32(horizontal_max(abs_max) / 127), _compute_norm(z, width)
        for i in range(0, width, LANES):
            x = load_partial(z, i, width)
            rounded = (x * (1 / scale) + _ROUNDING_BIAS) - _ROUNDING_BIAS
            store_int16(integers, i, rounded)
            store(z, i, fma(rounded, splat(-scale), x))
        error = _compute_norm(z, width)
        as_float32_ptr(args.errors)[channel] = error + args.relative_error * (norm + error)
        strip = (
            target.address + panel_index * target.stride + column // target.strip_width * target.strip_stride
        )
        strip_column = column % target.strip_width
        as_float32_ptr(strip - 4 * target.strip_width)[strip_column] = scale
        for pair in range((width + 1) // 2):
            word = as_uint32_ptr(integers)[pair]
            as_uint16_ptr(strip)[pair * target.strip_width + strip_column] = word & 0xFF | word >> 8 & 0xFF00


class BoundArgs(NamedTuple):
    x: MatrixView  # the input of the exact LM head
    linear: LinearArgs  # its input is y
    row_terms: MatrixView  # fp32: x . mean plus the rounding error, and |y|
    means: int
    deviations: int
    errors: int
    rounding_error: float
    soft_cap: float  # 0 if there is none
    is_exact: MatrixView


def prepare_rows(
    args_ptr: list[BoundArgs], row_start: int, row_end: int, partition: int, scratch: int
) -> None:
    """Compute y and `row_terms`, and mark every panel as not exact. `scratch` holds a row."""
    args = args_ptr[0]
    width = args.x.width
    for row in range(row_start, row_end):
        terms = as_float32_ptr(get_row_address(args.row_terms, row))
        upcast_row(args.x, row, scratch)
        terms[0] = _compute_dot(scratch, args.means, width) + args.rounding_error * _compute_norm(
            scratch, width
        )
        for i in range(0, width, LANES):
            store(scratch, i, load_partial(scratch, i, width) * load_partial(args.deviations, i, width))
        terms[1] = _compute_norm(scratch, width)
        quantize_row(scratch, width, get_row_address(args.linear.x, row))
        for panel_index in range(args.is_exact.width):
            as_uint8_ptr(get_row_address(args.is_exact, row))[panel_index] = 0


def compute_bounds(
    args_ptr: list[BoundArgs], row_start: int, row_end: int, panel_index: int, scratch: int
) -> None:
    args = args_ptr[0]
    linear = args.linear
    multiply_panel(linear, linear.layout.address, linear.bias.address, row_start, row_end, panel_index)
    for row in range(row_start, row_end):
        terms, out = as_float32_ptr(get_row_address(args.row_terms, row)), get_row_address(linear.out, row)
        for i in range(panel_index * PANEL_WIDTH, (panel_index + 1) * PANEL_WIDTH, LANES):
            bounds = fma(load(args.errors, i), splat(terms[1]), load(out, i)) + terms[0]
            if args.soft_cap:
                bounds = apply_soft_cap(bounds, args.soft_cap) + _SOFT_CAP_ERROR * args.soft_cap
            store(out, i, bounds)
