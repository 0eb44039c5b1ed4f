"""A lossless 12-bit code for the int16 weights of `quantization.py`, so that a step reads a quarter less.

Such a weight has the 8 significant bits of a bf16. It is stored as an unsigned byte, the mantissa, and a
4-bit index into MULTIPLIERS. A panel has three streams, each with 32 bytes for a pair of k: the mantissas of
each strip of 16 columns, and the indices of both. Byte 4 * c + 2 * (k % 2) + h is for column 8 * h + c of a
strip, and strip s has bits 4 * s and up of an index byte. A strip's 16 scales precede its mantissas.
"""

from typing import NamedTuple

import numpy as np

from toolkit_kernels.cpu.compiler import inline
from toolkit_kernels.cpu.intrinsics import as_uint8_ptr, as_uint16_ptr, as_uint32_ptr

STRIP_WIDTH, NUM_STREAMS, PAIR_BYTES = 16, 3, 32
# A multiplier is an int8, which cannot hold +128.
MAX_EXPONENT = 6
MAX_MAGNITUDE = 255 << MAX_EXPONENT
MULTIPLIERS = tuple(sign << min(exponent, MAX_EXPONENT) for sign in (1, -1) for exponent in range(8))


def _build_code_table() -> np.ndarray:
    """`index << 8 | mantissa` for each int16, by its bits."""
    values = np.arange(1 << 16, dtype=np.uint16).view(np.int16).astype(np.int32)
    magnitudes = np.minimum(np.abs(values), MAX_MAGNITUDE)
    exponents = np.maximum(np.frexp(magnitudes)[1] - 8, 0)
    return ((8 * (values < 0) + exponents) << 8 | magnitudes >> exponents).astype(np.uint16)


# Not built lazily: of two threads that raced to build it, one would keep the address of a freed table.
CODE_TABLE = _build_code_table()


class EncodeArgs(NamedTuple):
    values: int  # the address of int16 [num_panels * PANEL_WIDTH, 2 * num_pairs]
    num_pairs: int
    code_table: int
    panels: int  # the address of the first panel's first mantissa
    stride: int
    strip_stride: int


@inline
def _encode_pair(args: EncodeArgs, channel: int, pair: int) -> int:
    values, table = (
        as_uint16_ptr(args.values + 4 * (channel * args.num_pairs + pair)),
        as_uint16_ptr(args.code_table),
    )
    return table[values[0]] | table[values[1]] << 16


def encode_panels(args_ptr: list[EncodeArgs], panel_start: int, panel_end: int) -> None:
    args = args_ptr[0]
    for panel in range(panel_start, panel_end):
        address = args.panels + panel * args.stride
        index_words = as_uint32_ptr(address + 2 * args.strip_stride)
        for column in range(STRIP_WIDTH // 2):
            for pair in range(args.num_pairs):
                word, indices = pair * PAIR_BYTES // 4 + column, 0
                for strip in range(2):
                    channel = (2 * panel + strip) * STRIP_WIDTH + column
                    low, high = _encode_pair(args, channel, pair), _encode_pair(args, channel + 8, pair)
                    mantissa_words = as_uint32_ptr(address + strip * args.strip_stride)
                    mantissa_words[word] = low & 0x00FF00FF | (high & 0x00FF00FF) << 8
                    indices |= (low >> 8 & 0x000F000F | high & 0x0F000F00) << 4 * strip
                index_words[word] = indices


@inline
def decode_weight(panel: int, strip_stride: int, column: int, k: int) -> int:
    """The weight at `column` of a panel, whose first mantissa is at address `panel`."""
    strip = column // STRIP_WIDTH
    offset = k // 2 * PAIR_BYTES + column % 8 * 4 + k % 2 * 2 + column // 8 % 2
    index = np.int64(as_uint8_ptr(panel + 2 * strip_stride)[offset]) >> 4 * strip & 15
    mantissa: int = as_uint8_ptr(panel + strip * strip_stride)[offset]
    return mantissa * MULTIPLIERS[index]
