"""The layout of packed weights, and the linear and embedding kernels that read it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from toolkit_kernels.cpu import int12
from toolkit_kernels.cpu.compiler import Int32Ptr, inline
from toolkit_kernels.cpu.formats import (
    FP32,
    INT12,
    PANEL_WIDTH,
    QUANT_GROUP_SIZE,
    SCALED_DTYPES,
    MatrixView,
    get_panel_index,
    get_row_address,
)
from toolkit_kernels.cpu.intrinsics import as_float32_ptr, call_function_ptr
from toolkit_kernels.cpu.isa import get_microkernel_config
from toolkit_kernels.cpu.memory import ByteArray, get_address
from toolkit_kernels.cpu.microkernel import get_microkernel
from toolkit_kernels.cpu.vectors import load_scalar

# A small batch reads each panel only once, so it prefetches a short distance ahead, not a whole panel.
_SMALL_BATCH_ROWS = 6
_PREFETCH_BYTES_PER_ROW = 256
_INT12_GROUP_BYTES = int12.PAIR_BYTES * QUANT_GROUP_SIZE // 2  # in one stream
_INT12_ROWS_PER_TASK = 256  # each task decodes its panel, which costs as much as two rows
_ROW_BLOCK_BYTES = 256 << 10  # a row block is reused for every panel, so it should fit in L2


class PanelLayout(NamedTuple):
    """A panel holds PANEL_WIDTH output channels, split into strips. The last panel is zero-padded.

    Strip i of every panel is stored contiguously, as memory stream i. A core reads four sequential streams
    25% faster than two streams that jump at each panel.
    """

    address: int  # of the first element; a quantized strip's scales precede its elements
    stride: int  # bytes from one panel to the next
    strip_stride: int  # bytes from one stream to the next
    strip_width: int  # output channels in a strip
    in_features: int
    dtype_code: int


@dataclass(frozen=True)
class PackedMatrix:
    streams: ByteArray
    layout: PanelLayout
    # fp32, a row for each panel. Without a bias, all rows alias one zero row, which stays cached.
    bias: ByteArray
    out_features: int


def get_rows_per_task(isa: str, layout: PanelLayout, x: MatrixView) -> int:
    if layout.dtype_code == INT12:
        return _INT12_ROWS_PER_TASK
    max_rows = get_microkernel_config(isa, layout.dtype_code).max_rows
    return max_rows * min(max(_ROW_BLOCK_BYTES // (max_rows * x.stride), 8), 32)


class LinearArgs(NamedTuple):
    microkernel: int
    x: MatrixView
    layout: PanelLayout
    bias: MatrixView
    out: MatrixView


def build_linear_args(isa: str, x: MatrixView, weight: PackedMatrix, out: MatrixView) -> LinearArgs:
    layout = weight.layout
    if x.width != layout.in_features:
        raise ValueError(f"in_features is {layout.in_features}, but the input width is {x.width}.")
    bias = MatrixView(get_address(weight.bias), weight.bias.strides[0], PANEL_WIDTH, FP32)
    return LinearArgs(get_microkernel(isa, layout.dtype_code).function, x, layout, bias, out)


def linear(args_ptr: list[LinearArgs], row_start: int, row_end: int, panel_index: int, scratch: int) -> None:
    args = args_ptr[0]
    multiply_panel(args, args.layout.address, args.bias.address, row_start, row_end, panel_index)


@inline
def multiply_panel(
    args: LinearArgs, weight: int, bias: int, row_start: int, row_end: int, panel_index: int
) -> None:
    """Multiply a range of rows by one panel of the matrix at address `weight`."""
    layout = args.layout
    panel = weight + panel_index * layout.stride
    num_rows = row_end - row_start
    prefetch_distance = _PREFETCH_BYTES_PER_ROW * num_rows if num_rows <= _SMALL_BATCH_ROWS else layout.stride
    if layout.dtype_code == INT12:
        prefetch_distance = min(_PREFETCH_BYTES_PER_ROW * 4 * num_rows, _INT12_GROUP_BYTES)
    call_function_ptr(
        args.microkernel, get_row_address(args.x, row_start), args.x.stride, num_rows,
        panel, layout.strip_stride, layout.strip_width, layout.in_features,
        bias + panel_index * args.bias.stride, 0,
        get_row_address(args.out, row_start) + 4 * PANEL_WIDTH * panel_index, args.out.stride,
        panel + prefetch_distance,
    )  # fmt: skip


class EmbedArgs(NamedTuple):
    input_ids: Int32Ptr
    layout: PanelLayout
    out: MatrixView


def embed(args_ptr: list[EmbedArgs], row_start: int, row_end: int, partition: int, scratch: int) -> None:
    """A token's embedding is a column of a panel, so that a tied LM head needs no second copy."""
    args = args_ptr[0]
    for token in range(row_start, row_end):
        unpack_channel(args.layout, args.input_ids[token], get_row_address(args.out, token))


@inline
def unpack_channel(layout: PanelLayout, channel: int, target: int) -> None:
    """Write one output channel's weights in fp32."""
    base_address, stride, strip_stride, strip_width, in_features, dtype_code = layout
    panel, out = base_address + channel // PANEL_WIDTH * stride, as_float32_ptr(target)
    strip_address = panel + channel % PANEL_WIDTH // strip_width * strip_stride
    column = channel % strip_width
    scale = (
        as_float32_ptr(strip_address - 4 * strip_width)[column]
        if dtype_code in SCALED_DTYPES
        else np.float32(1)
    )
    if dtype_code == INT12:
        for i in range(in_features):
            out[i] = scale * np.float32(int12.decode_weight(panel, strip_stride, channel % PANEL_WIDTH, i))
    else:
        for i in range(in_features):
            index = get_panel_index(dtype_code, i, column, strip_width)
            out[i] = scale * load_scalar(dtype_code, strip_address, index)
