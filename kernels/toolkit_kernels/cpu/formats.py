"""Dtype codes, and the memory layouts of activation rows and packed panels."""

from typing import NamedTuple

import torch

from toolkit_kernels.cpu.compiler import inline

# The two MXFP4 codes have the same layout. They multiply fp32 and int16 activations.
FP32, BF16, FP16, INT8, INT16, MXFP4_FLOAT, MXFP4_INTEGER, INT12 = range(8)
# By dtype code.
DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.int16, *[torch.uint8] * 3)
MXFP4_DTYPES = (MXFP4_FLOAT, MXFP4_INTEGER)
INTEGER_DTYPES = (INT8, INT16)
SCALED_DTYPES = (*INTEGER_DTYPES, INT12)  # a strip starts with its columns' scales
# Packed in the VNNI layout: each column stores elements k and k + 1 adjacently, for even k.
VNNI_DTYPES = (BF16, *INTEGER_DTYPES)

PANEL_WIDTH = 32  # columns in a panel
CACHE_LINE_BYTES = 64
QUANT_GROUP_SIZE = 512  # elements of an int16 row that share a scale
MXFP4_BLOCK_BYTES = 17  # 32 values of 4 bits, and their scale


class MatrixView(NamedTuple):
    """A row-major matrix in memory."""

    address: int
    stride: int  # bytes from one row to the next
    width: int
    dtype_code: int


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def pad_to_odd_cache_lines(num_bytes: int) -> int:
    """Round up to an odd number of cache lines, so that this stride maps to different cache sets."""
    return round_up(num_bytes, CACHE_LINE_BYTES) | CACHE_LINE_BYTES


def get_row_stride(width: int, dtype_code: int) -> int:
    """Bytes in a row: `width` padded to a multiple of PANEL_WIDTH, then the scales of an int16 row."""
    scales = 4 * -(-width // QUANT_GROUP_SIZE) if dtype_code == INT16 else 0
    return pad_to_odd_cache_lines(round_up(width, PANEL_WIDTH) * DTYPES[dtype_code].itemsize + scales)


@inline
def get_row_address(view: MatrixView, index: int) -> int:
    return view.address + index * view.stride


@inline
def get_item_size(dtype_code: int) -> int:
    return 4 if dtype_code == FP32 else 1 if dtype_code == INT8 else 2


@inline
def get_strip_stride_bytes(dtype_code: int, strip_width: int) -> int:
    """The stride between strips of a panel that stores all its columns contiguously for each k."""
    return strip_width * get_item_size(dtype_code) * (2 if dtype_code in VNNI_DTYPES else 1)


@inline
def get_panel_index(dtype_code: int, k: int, column: int, num_columns: int) -> int:
    """The index of element (k, column) in a panel, in the row-major or the VNNI layout."""
    if dtype_code in VNNI_DTYPES:
        return (k & ~1) * num_columns + 2 * column + (k & 1)
    return k * num_columns + column
