"""The GEMM microkernel for the 12-bit weights of `int12.py`. Its results equal those of int16 weights.

The first register tile decodes the weights in registers. If more tiles follow, it also stores the decoded
quantization group on the stack, where they read it from the L1 cache.
"""

from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils

from toolkit_kernels.cpu import emit
from toolkit_kernels.cpu.emit import I8, I16, I32, I64
from toolkit_kernels.cpu.formats import CACHE_LINE_BYTES, INT16, PANEL_WIDTH, QUANT_GROUP_SIZE
from toolkit_kernels.cpu.int12 import MULTIPLIERS, NUM_STREAMS, PAIR_BYTES, STRIP_WIDTH
from toolkit_kernels.cpu.integer_codegen import IntegerTileEmitter, QuantGroup, emit_group_loop
from toolkit_kernels.cpu.isa import MicrokernelConfig
from toolkit_kernels.cpu.microkernel_codegen import (
    GemmArgs,
    OutputTile,
    PrefetchPlan,
    count_row_tiles,
    emit_row_cases,
    emit_row_tiles,
)

MAX_SINGLE_TILE_ROWS = 5
_FIRST_TILE_ROWS = 4  # if more tiles follow
_DECODING_REGISTERS = 7  # three constants, the multipliers, two weight vectors and an input
_BYTE_DOT = "llvm.x86.avx2.pmadd.ub.sw"
_BYTES, _WORDS = ir.VectorType(I8, PAIR_BYTES), ir.VectorType(I16, PAIR_BYTES // 2)


def emit_int12_microkernel(builder: ir.IRBuilder, config: MicrokernelConfig, args: GemmArgs) -> None:
    # The tiles prefetch as many bytes as the weights take, which would skip a line for each panel's scales.
    for stream in range(NUM_STREAMS):
        address = builder.add(args.prefetch_address, builder.mul(I64(stream), args.strip_stride))
        emit.prefetch(builder, builder.inttoptr(builder.sub(address, I64(CACHE_LINE_BYTES)), I8.as_pointer()))
    with (
        emit_group_loop(builder, args.k) as group,
        builder.if_else(builder.icmp_signed("<=", args.m, I64(MAX_SINGLE_TILE_ROWS))) as (few, many),
    ):
        with few:
            _emit_single_tile(builder, config, args, group)
        with many:
            _emit_tiles(builder, config, args, group)


def _get_tile_width(config: MicrokernelConfig, num_rows: int) -> int:
    num_registers = num_rows * PANEL_WIDTH // config.num_lanes + _DECODING_REGISTERS
    return PANEL_WIDTH if num_registers <= config.num_registers else STRIP_WIDTH


def _get_column_bytes(config: MicrokernelConfig) -> int:
    """For one vector's columns of a decoded group. The extra cache line maps vectors to different sets."""
    return 2 * config.num_lanes * QUANT_GROUP_SIZE + CACHE_LINE_BYTES


def _emit_single_tile(
    builder: ir.IRBuilder, config: MicrokernelConfig, args: GemmArgs, group: QuantGroup
) -> None:
    prefetch = PrefetchPlan(args.strip_stride, I64(PAIR_BYTES // 2))
    for num_rows in emit_row_cases(builder, args.m, MAX_SINGLE_TILE_ROWS):
        width = _get_tile_width(config, num_rows)
        for column in range(0, PANEL_WIDTH, width):
            tile = OutputTile(I64(0), I64(0), num_rows, I64(column), width)
            DecodingTileEmitter(builder, INT16, config, args, tile, prefetch, group, None).emit_tile()


def _emit_tiles(builder: ir.IRBuilder, config: MicrokernelConfig, args: GemmArgs, group: QuantGroup) -> None:
    width = _get_tile_width(config, config.max_rows)
    num_later_rows = builder.sub(args.m, I64(_FIRST_TILE_ROWS))
    num_later_tiles = count_row_tiles(builder, num_later_rows, config.max_rows)
    step = builder.udiv(
        builder.add(num_later_tiles, I64(PAIR_BYTES // 2)), builder.add(num_later_tiles, I64(1))
    )
    prefetch = PrefetchPlan(args.strip_stride, step)
    # Aligned by address, since an aligned alloca would reserve a register for the frame pointer.
    buffer = cgutils.alloca_once(
        builder, ir.ArrayType(I8, width // config.num_lanes * _get_column_bytes(config) + CACHE_LINE_BYTES)
    )
    address = builder.and_(
        builder.add(builder.ptrtoint(buffer, I64), I64(CACHE_LINE_BYTES - 1)), I64(-CACHE_LINE_BYTES)
    )
    decoded = builder.sub(address, builder.mul(group.begin, I64(4 * config.num_lanes)))
    with cgutils.for_range(builder, I64(PANEL_WIDTH // width)) as column_loop:
        column = builder.mul(column_loop.index, I64(width))
        tile = OutputTile(I64(0), I64(0), _FIRST_TILE_ROWS, column, width)
        DecodingTileEmitter(builder, INT16, config, args, tile, prefetch, group, decoded).emit_tile()
        for index, row, num_rows in emit_row_tiles(builder, num_later_rows, config.max_rows):
            row_start = builder.add(row, I64(_FIRST_TILE_ROWS))
            tile = OutputTile(builder.add(index, I64(1)), row_start, num_rows, column, width)
            Int12TileEmitter(builder, INT16, config, args, tile, prefetch, group, decoded).emit_tile()


@dataclass
class Int12TileEmitter(IntegerTileEmitter):
    """Multiplies one quantization group of decoded weights, and prefetches the encoded streams."""

    group: QuantGroup
    decoded_address: ir.Value | None  # where the decoded weights for k = 0 would be

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.decoded_address is not None:
            decoded_ptr = self._make_opaque(self._offset_ptr(self.decoded_address, I8))
            offsets = (vector * _get_column_bytes(self.config) for vector in range(self.num_vectors))
            self.b_vector_ptrs = [self._offset_ptr(decoded_ptr, I8, offset) for offset in offsets]

    def emit_tile(self) -> None:
        self._emit_group(self.group)

    def _load_column_scales(self, vector: int) -> ir.Value:
        strip, column = divmod(vector * self.num_lanes, STRIP_WIDTH)
        strip_ptr = self._get_stream_ptrs(self.args.b)[strip]
        return self._load(strip_ptr, self.float_vector, 4 * (column - STRIP_WIDTH))

    def _get_prefetch_streams(self, begin: ir.Value) -> tuple[ir.Value, list[tuple[ir.Value, int]]]:
        """A tile prefetches its strips' mantissas, and the same fraction of the indices."""
        builder, num_pairs = self.builder, self.builder.sub(self.group.end, begin)
        address = builder.add(self.args.prefetch_address, builder.mul(begin, I64(PAIR_BYTES)))
        *mantissa_ptrs, index_ptr = self._get_stream_ptrs(address)
        index_offset = builder.mul(builder.mul(self._get_strip_index(0), num_pairs), I64(PAIR_BYTES // 2))
        streams = [(pointer, 2) for pointer in mantissa_ptrs]
        streams.append((self._offset_ptr(index_ptr, I8, index_offset), len(mantissa_ptrs)))
        first_offset = builder.mul(builder.mul(self.tile.row_tile_index, num_pairs), self.prefetch.step)
        return first_offset, [(self._make_opaque(pointer), rate) for pointer, rate in streams]

    def _get_stream_ptrs(self, address: ir.Value) -> list[ir.Value]:
        """For the mantissas of each strip of this tile, and then for the indices."""
        streams = [*map(self._get_strip_index, range(self.tile.width // STRIP_WIDTH)), I64(2)]
        return [self._offset_ptr(address, I8, self.builder.mul(i, self.args.strip_stride)) for i in streams]

    def _get_strip_index(self, strip_in_tile: int) -> ir.Value:
        first_strip = self.builder.udiv(self.tile.column_start, I64(STRIP_WIDTH))
        return self.builder.add(first_strip, I64(strip_in_tile))


class DecodingTileEmitter(Int12TileEmitter):
    """Decodes the weights in registers, and stores them if there is a `decoded_address`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.stream_ptrs = [self._make_opaque(pointer) for pointer in self._get_stream_ptrs(self.args.b)]
        self._weights: list[ir.Value] = []

    def _load_b_pairs(self, pair: ir.Value, vector: int) -> ir.Value:
        """Called once for each vector, in order."""
        if vector == len(self._weights):
            self._weights += self._decode_strip(pair, vector * self.num_lanes // STRIP_WIDTH)
        weights = self._weights[vector]
        if self.decoded_address is not None:
            offset = self.builder.mul(pair, I64(4 * self.num_lanes))
            self.builder.store(weights, self._offset_ptr(self.b_vector_ptrs[vector], weights.type, offset), 1)
        return weights

    def _decode_strip(self, pair: ir.Value, strip_in_tile: int) -> list[ir.Value]:
        builder = self.builder
        offset = builder.mul(pair, I64(PAIR_BYTES))
        mantissas, indices = (self._load(self.stream_ptrs[i], _WORDS, offset) for i in (strip_in_tile, -1))
        shift = builder.trunc(builder.mul(self._get_strip_index(strip_in_tile), I64(4)), I16)
        indices = builder.lshr(indices, emit.splat(builder, shift, _WORDS.count))
        indices = builder.and_(indices, emit.make_constant(_WORDS, 0x0F0F))
        multipliers = emit.look_up_bytes(builder, MULTIPLIERS, builder.bitcast(indices, _BYTES))
        # VPMADDUBSW adds the products of two adjacent bytes. That sum of two weights cannot saturate.
        low_mantissas = builder.and_(mantissas, emit.make_constant(_WORDS, 0x00FF))
        low, total = (
            emit.call_intrinsic(builder, _BYTE_DOT, _WORDS, builder.bitcast(words, _BYTES), multipliers)
            for words in (low_mantissas, mantissas)
        )
        pairs = ir.VectorType(I32, STRIP_WIDTH // 2)
        halves = [builder.bitcast(weights, pairs) for weights in (low, builder.sub(total, low))]
        if self.num_lanes < STRIP_WIDTH:
            return halves
        return [builder.shuffle_vector(*halves, emit.make_range(0, STRIP_WIDTH))]
