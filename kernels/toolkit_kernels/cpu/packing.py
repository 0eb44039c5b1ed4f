"""Converts weights to the panel layout of `matrix.py`, and back."""

import numpy as np
import torch
import torch.nn.functional as F

from toolkit_kernels.cpu import int12
from toolkit_kernels.cpu.compiler import call_kernel
from toolkit_kernels.cpu.formats import (
    DTYPES,
    FP32,
    INT12,
    INTEGER_DTYPES,
    MXFP4_BLOCK_BYTES,
    MXFP4_DTYPES,
    PANEL_WIDTH,
    SCALED_DTYPES,
    VNNI_DTYPES,
    MatrixView,
    pad_to_odd_cache_lines,
    round_up,
)
from toolkit_kernels.cpu.matrix import EmbedArgs, PackedMatrix, PanelLayout, embed
from toolkit_kernels.cpu.memory import ArenaAllocator, ByteArray, get_address
from toolkit_kernels.cpu.quantization import quantize_weights
from toolkit_kernels.experts import MXFP4_BLOCK
from toolkit_kernels.interface import Weight
from toolkit_kernels.reference.operations import dequantize

_PACK_CHUNK_ELEMENTS = 1 << 18  # small enough that the temporary copies stay in the CPU cache


def _compute_layout(out_features: int, in_features: int, dtype_code: int, strip_width: int) -> PanelLayout:
    """The layout for a buffer at address 0."""
    scale_bytes = 4 * strip_width * (dtype_code in INTEGER_DTYPES)
    padded_in_features = round_up(in_features, 2 if dtype_code in VNNI_DTYPES else 1)
    stride = scale_bytes + strip_width * padded_in_features * DTYPES[dtype_code].itemsize
    if dtype_code in MXFP4_DTYPES:
        in_features *= 2
        stride = strip_width * MXFP4_BLOCK_BYTES * (in_features // MXFP4_BLOCK)
    if dtype_code == INT12:
        strip_width, scale_bytes = int12.STRIP_WIDTH, 4 * int12.STRIP_WIDTH
        stride = scale_bytes + int12.PAIR_BYTES * -(-in_features // 2)
    strip_stride = pad_to_odd_cache_lines(stride * -(-out_features // PANEL_WIDTH))
    return PanelLayout(scale_bytes, stride, strip_stride, strip_width, in_features, dtype_code)


def get_packed_bytes(weight: Weight, dtype_code: int, strip_width: int) -> int:
    out_features, in_features = weight.values.shape
    return get_matrix_bytes(out_features, in_features, dtype_code, strip_width, weight.bias is not None)


def get_matrix_bytes(
    out_features: int, in_features: int, dtype_code: int, strip_width: int, has_bias: bool = False
) -> int:
    layout = _compute_layout(out_features, in_features, dtype_code, strip_width)
    num_biases = round_up(out_features if has_bias else 1, PANEL_WIDTH)
    return _count_streams(layout) * layout.strip_stride + 4 * num_biases


def _count_streams(layout: PanelLayout) -> int:
    return int12.NUM_STREAMS if layout.dtype_code == INT12 else PANEL_WIDTH // layout.strip_width


def allocate_matrix(
    out_features: int,
    in_features: int,
    dtype_code: int,
    strip_width: int,
    allocator: ArenaAllocator,
    bias_values: torch.Tensor | None = None,
) -> PackedMatrix:
    """Its weights are zero."""
    layout = _compute_layout(out_features, in_features, dtype_code, strip_width)
    num_panels = -(-out_features // PANEL_WIDTH)
    streams = allocator.allocate(_count_streams(layout) * layout.strip_stride)
    bias = allocator.allocate(4 * PANEL_WIDTH * (1 if bias_values is None else num_panels))
    if bias_values is not None:
        bias.view(np.float32)[:out_features] = bias_values.detach().float().numpy()
    return PackedMatrix(
        streams.reshape(-1, layout.strip_stride),
        layout._replace(address=get_address(streams) + layout.address),
        np.broadcast_to(bias.reshape(-1, 4 * PANEL_WIDTH), (num_panels, 4 * PANEL_WIDTH)),
        out_features,
    )


def pack_weight(weight: Weight, dtype_code: int, strip_width: int, allocator: ArenaAllocator) -> PackedMatrix:
    """For an MXFP4 `dtype_code`, `weight` has the values and scales of one expert of `ExpertMatrices`."""
    out_features, in_features = weight.values.shape
    matrix = allocate_matrix(out_features, in_features, dtype_code, strip_width, allocator, weight.bias)
    streams, layout, num_panels = matrix.streams, matrix.layout, len(matrix.bias)
    strips = streams[:, : num_panels * layout.stride].reshape(len(streams), num_panels, -1).swapaxes(0, 1)
    panels_per_chunk = max(1, _PACK_CHUNK_ELEMENTS // (PANEL_WIDTH * layout.in_features))
    for first_panel in range(0, num_panels, panels_per_chunk):
        rows = slice(first_panel * PANEL_WIDTH, (first_panel + panels_per_chunk) * PANEL_WIDTH)
        scales = None if weight.scales is None else weight.scales[rows]
        values, chunk_strips = (
            weight.values[rows].detach(),
            strips[first_panel : first_panel + panels_per_chunk],
        )
        if scales is not None and dtype_code in MXFP4_DTYPES:
            _pack_mxfp4_strips(chunk_strips, values, scales)
        else:
            _pack_strips(chunk_strips, dequantize(Weight(values, scales=scales)), layout)
    return matrix


def unpack_weight(matrix: PackedMatrix) -> Weight:
    """The inverse of `pack_weight`, in fp32."""
    bias = torch.from_numpy(matrix.bias.copy(order="C")).view(torch.float32).flatten()
    return Weight(unpack_channels(matrix, np.arange(matrix.out_features)), bias[: matrix.out_features])


def unpack_channels(matrix: PackedMatrix, channels: np.ndarray) -> torch.Tensor:
    """The weights of these output channels, in fp32."""
    layout, channels = matrix.layout, channels.astype(np.int32)
    values = torch.empty(len(channels), layout.in_features, dtype=torch.float32)
    out = MatrixView(values.data_ptr(), 4 * layout.in_features, layout.in_features, FP32)
    call_kernel(embed, EmbedArgs(get_address(channels), layout, out), 0, len(channels), 0, 0)
    return values


def _pack_strips(strips: ByteArray, values: torch.Tensor, layout: PanelLayout) -> None:
    """`strips` is [num_panels, streams, bytes]."""
    dtype_code, strip_width = layout.dtype_code, layout.strip_width
    is_paired = dtype_code in (*VNNI_DTYPES, INT12)
    padding = (0, values.shape[1] % 2 if is_paired else 0, 0, -len(values) % PANEL_WIDTH)
    values, shape = (
        F.pad(values, padding) if any(padding) else values,
        (len(strips), PANEL_WIDTH // strip_width),
    )
    if dtype_code in SCALED_DTYPES:
        values, scales = quantize_weights(values, dtype_code)
        strips[:, : shape[1], : 4 * strip_width] = scales.view(*shape, strip_width).view(torch.uint8).numpy()
        strips = strips[..., 4 * strip_width :]
    if dtype_code == INT12:
        values = values.to(torch.int16).contiguous()
        arguments = int12.EncodeArgs(
            values.data_ptr(), values.shape[1] // 2, get_address(int12.CODE_TABLE),
            get_address(strips), layout.stride, layout.strip_stride,
        )  # fmt: skip
        call_kernel(int12.encode_panels, arguments, 0, len(strips))
        return
    vnni_dtype = np.dtype(f"u{DTYPES[dtype_code].itemsize * (2 if dtype_code in VNNI_DTYPES else 1)}")
    elements = values.to(DTYPES[dtype_code]).contiguous().view(torch.uint8).numpy().view(vnni_dtype)
    interleaved = elements.reshape(*shape, strip_width, -1).swapaxes(2, 3)
    strips.view(vnni_dtype).reshape(*shape, -1, strip_width)[:] = interleaved


def _pack_mxfp4_strips(strips: ByteArray, values: torch.Tensor, scales: torch.Tensor) -> None:
    """For each block, a strip holds four rows of one 32-bit word per column, then a row of scales."""
    padding, shape = (0, 0, 0, -len(values) % PANEL_WIDTH), strips.shape[:2]
    strip_width, num_blocks = PANEL_WIDTH // shape[1], scales.shape[1]
    words: np.ndarray = F.pad(values, padding).contiguous().numpy().view(np.uint32)
    # Move a word's four even elements to its low half, so that one shift aligns a pair of k.
    for shift, mask in ((4, 0x00F000F0), (8, 0x0000FF00)):
        difference = (words ^ words >> shift) & mask
        words = words ^ difference ^ difference << shift
    words = np.ascontiguousarray(np.moveaxis(words.reshape(*shape, strip_width, num_blocks, -1), 2, -1))
    blocks = strips.reshape(*shape, num_blocks, -1)
    blocks[..., :-strip_width] = words.view(np.uint8).reshape(*shape, num_blocks, -1)
    blocks[..., -strip_width:] = (
        F.pad(scales, padding).numpy().reshape(*shape, strip_width, -1).swapaxes(2, 3)
    )
