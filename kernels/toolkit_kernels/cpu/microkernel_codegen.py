"""LLVM IR for one register tile of the GEMM microkernel: what every arithmetic shares."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from toolkit_kernels.cpu import emit
from toolkit_kernels.cpu.emit import F32, I8, I32, I64
from toolkit_kernels.cpu.formats import (
    CACHE_LINE_BYTES,
    DTYPES,
    VNNI_DTYPES,
)
from toolkit_kernels.cpu.isa import MicrokernelConfig

AccumulatorIndex = tuple[int, int]  # a row and a column vector of the tile
Accumulators = dict[AccumulatorIndex, ir.Value]  # allocas, which LLVM promotes to registers
OperandLoader = Callable[[int], ir.Value]  # from a row or vector index to its operand at the current k


class GemmArgs(NamedTuple):
    """Arguments of C = C_in + A @ B, with A [m, k] and B a packed panel. Strides are in bytes."""

    a: Any
    a_stride: Any
    m: Any
    b: Any  # a quantized strip's scales precede its elements
    strip_stride: Any
    b_columns: Any  # columns stored for each k
    k: Any  # elements of A and B beyond k do not affect the result
    c_in: Any
    c_in_stride: Any
    c: Any
    c_stride: Any
    prefetch_address: Any  # one panel's size is prefetched from here; any address is safe


class OutputTile(NamedTuple):
    """The block of C that one register tile computes."""

    row_tile_index: ir.Value
    row_start: ir.Value
    num_rows: int
    column_start: ir.Value
    width: int


class PrefetchPlan(NamedTuple):
    """The memory to prefetch, as one stream for each strip."""

    strip_stride: ir.Value
    step: ir.Value  # bytes of each stream for each iteration of the k loop


def count_row_tiles(builder: ir.IRBuilder, m: ir.Value, max_rows: int) -> ir.Value:
    return builder.udiv(builder.add(m, I64(max_rows - 1)), I64(max_rows))


def emit_row_cases(builder: ir.IRBuilder, num_rows: ir.Value, max_rows: int) -> Iterator[int]:
    """Emit a branch for each value of `num_rows` from 1 to `max_rows`."""
    exit_block = builder.append_basic_block("tile.done")
    switch = builder.switch(num_rows, exit_block)
    for case in range(1, max_rows + 1):
        builder.position_at_end(builder.append_basic_block(f"rows.{case}"))
        switch.add_case(num_rows.type(case), builder.block)
        yield case
        builder.branch(exit_block)
    builder.position_at_end(exit_block)


def emit_row_tiles(
    builder: ir.IRBuilder, m: ir.Value, max_rows: int
) -> Iterator[tuple[ir.Value, ir.Value, int]]:
    """Emit a loop over the tiles of m > 0 rows. Yields a tile's index, first row and each possible height.

    Rows are split evenly over the fewest register tiles (16 rows as 6 + 5 + 5), since a short tile is slow.
    """
    num_tiles, m = builder.trunc(count_row_tiles(builder, m, max_rows), I32), builder.trunc(m, I32)
    base_rows, num_extra_rows = builder.udiv(m, num_tiles), builder.urem(m, num_tiles)
    with cgutils.for_range(builder, num_tiles) as loop:
        has_extra_row = builder.icmp_unsigned("<", loop.index, num_extra_rows)
        extra_rows_before = builder.select(has_extra_row, loop.index, num_extra_rows)
        row_start = builder.zext(builder.add(builder.mul(loop.index, base_rows), extra_rows_before), I64)
        for num_rows in emit_row_cases(
            builder, builder.add(base_rows, builder.zext(has_extra_row, I32)), max_rows
        ):
            yield builder.zext(loop.index, I64), row_start, num_rows


def plan_prefetch(
    builder: ir.IRBuilder, dtype_code: int, strip_width: int, args: GemmArgs, num_row_tiles: ir.Value
) -> PrefetchPlan:
    """Spread the prefetches over all row tiles, so that memory reads overlap the whole computation."""
    strip_row_bytes = strip_width * DTYPES[dtype_code].itemsize
    strip_bytes = builder.mul(args.k, I64(strip_row_bytes))
    # Interleaved strips occupy one contiguous range, which is then prefetched as consecutive streams.
    strip_stride = emit.call_intrinsic(builder, "llvm.umax.i64", I64, args.strip_stride, strip_bytes)
    step = builder.udiv(builder.add(num_row_tiles, I64(2 * strip_row_bytes - 1)), num_row_tiles)
    return PrefetchPlan(strip_stride, step)


@dataclass
class TileEmitter(ABC):
    """Base class of the emitters: addressing, prefetching and the order of the multiply-adds."""

    builder: ir.IRBuilder
    dtype_code: int  # of the panel
    config: MicrokernelConfig
    args: GemmArgs
    tile: OutputTile
    prefetch: PrefetchPlan

    num_temporaries: ClassVar[int] = 0  # registers that a multiply-add needs besides its operands

    def __post_init__(self) -> None:
        args, self.num_lanes, self.num_rows = self.args, self.config.num_lanes, self.tile.num_rows
        self.item_size, self.num_vectors = DTYPES[self.dtype_code].itemsize, self.tile.width // self.num_lanes
        self.float_vector = ir.VectorType(F32, self.num_lanes)
        self.int32_vector = ir.VectorType(I32, self.num_lanes)
        self.accumulator_indices: list[AccumulatorIndex] = list(
            product(range(self.num_rows), range(self.num_vectors))
        )
        self.a_row_ptrs = [
            self._make_opaque(self._get_row_ptr(args.a, args.a_stride, row)) for row in range(self.num_rows)
        ]
        self.strip_ptrs = self._get_strip_ptrs(args.b, args.strip_stride)
        column_bytes = self.item_size * (1 + (self.dtype_code in VNNI_DTYPES))
        # The address of each vector's columns at k = 0.
        self.b_vector_ptrs = [
            self._get_vector_ptr(vector, column_bytes) for vector in range(self.num_vectors)
        ]

    @abstractmethod
    def emit_tile(self) -> None: ...

    def _get_strip_ptrs(self, address: ir.Value, strip_stride: ir.Value) -> list[ir.Value]:
        """A pointer for each strip of this tile."""
        builder, strip_width = self.builder, self.config.strip_width
        first_strip = builder.udiv(self.tile.column_start, I64(strip_width))
        strip_indices = (builder.add(first_strip, I64(i)) for i in range(self.tile.width // strip_width))
        return [
            self._make_opaque(self._offset_ptr(address, I8, builder.mul(index, strip_stride)))
            for index in strip_indices
        ]

    def _make_opaque(self, pointer: ir.Value) -> ir.Value:
        """An optimization barrier. Without it, LLVM recomputes the pointer in each iteration."""
        return self.builder.asm(ir.FunctionType(pointer.type, [pointer.type]), "", "=r,0", [pointer], False)

    def _get_vector_ptr(self, vector: int, column_bytes: int) -> ir.Value:
        strip_index, column = divmod(vector * self.num_lanes, self.config.strip_width)
        return self._offset_ptr(self.strip_ptrs[strip_index], I8, column * column_bytes)

    @contextmanager
    def _emit_k_loop(self, begin: ir.Value, end: ir.Value) -> Iterator[ir.Value]:
        """The inner loop. Each iteration reads B at two values of k, and prefetches a proportional amount."""
        builder = self.builder
        first_offset, streams = self._get_prefetch_streams(begin)
        prefetch_offset_ptr = cgutils.alloca_once_value(builder, first_offset)
        with cgutils.for_range(builder, end, start=begin) as loop:
            prefetch_offset = builder.load(prefetch_offset_ptr)
            builder.store(builder.add(prefetch_offset, self.prefetch.step), prefetch_offset_ptr)
            for pointer, rate in streams:
                emit.prefetch(builder, self._offset_ptr(pointer, I8, builder.mul(prefetch_offset, I64(rate))))
            yield loop.index
            body = builder.block
        disable_unrolling(body.terminator)

    def _get_prefetch_streams(self, begin: ir.Value) -> tuple[ir.Value, list[tuple[ir.Value, int]]]:
        """The offset at pair `begin`, and for each line to prefetch a pointer and a factor for the offset."""
        builder = self.builder
        strip_ptrs = self._get_strip_ptrs(self.args.prefetch_address, self.prefetch.strip_stride)
        line_offsets = range(0, 2 * self.config.strip_width * self.item_size, CACHE_LINE_BYTES)
        num_previous_pairs = builder.mul(self.tile.row_tile_index, builder.lshr(self.args.k, I64(1)))
        return (
            builder.mul(builder.add(num_previous_pairs, begin), self.prefetch.step),
            [(self._offset_ptr(pointer, I8, line), 1) for pointer, line in product(strip_ptrs, line_offsets)],
        )

    def _emit_load_barrier(self) -> None:
        """A compiler barrier: hoisting the loads of the next k would spill the accumulators."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def _accumulate(self, accumulators: Accumulators, load_a: OperandLoader, load_b: OperandLoader) -> None:
        """Accumulate the outer product of the rows' inputs and the weight vectors."""
        builder = self.builder
        inputs: dict[int, ir.Value] = {}
        weights: dict[int, ir.Value] = {}
        # The operand with fewer vectors stays in registers, and the other is loaded one at a time.
        for row, vector in sorted(
            accumulators, key=lambda index: index if self.num_rows >= self.num_vectors else index[::-1]
        ):
            if vector not in weights:
                weights[vector] = load_b(vector)
            if row not in inputs:
                inputs[row] = emit.splat(builder, load_a(row), self.num_lanes)
            accumulator = accumulators[row, vector]
            builder.store(
                self._emit_multiply_add(inputs[row], weights[vector], builder.load(accumulator)), accumulator
            )

    @abstractmethod
    def _emit_multiply_add(self, x: ir.Value, weights: ir.Value, accumulator: ir.Value) -> ir.Value: ...

    def _load_a_pair(self, pair: ir.Value, row: int) -> ir.Value:
        """Two 16-bit elements of A, as one int32."""
        return self._load(self.a_row_ptrs[row], I32, self.builder.mul(pair, I64(4)))

    def _add_scaled_to_c(
        self, index: AccumulatorIndex, products: ir.Value, scales: ir.Value, group: ir.Value
    ) -> None:
        """Groups of k are summed in C, since there are too few registers for a second set of accumulators."""
        builder, args = self.builder, self.args
        is_first = builder.icmp_signed("==", group, I64(0))
        c_in = builder.select(is_first, args.c_in, args.c)
        c_in_stride = builder.select(is_first, args.c_in_stride, args.c_stride)
        self._store_c(index, emit.fma(builder, products, scales, self._load_c(c_in, c_in_stride, index)))

    def _load_c(self, address: ir.Value, stride: ir.Value, index: AccumulatorIndex) -> ir.Value:
        return self.builder.load(self._get_c_ptr(address, stride, index), align=1)

    def _store_c(self, index: AccumulatorIndex, result: ir.Value) -> None:
        self.builder.store(result, self._get_c_ptr(self.args.c, self.args.c_stride, index), align=1)

    def _get_c_ptr(self, address: ir.Value, stride: ir.Value, index: AccumulatorIndex) -> ir.Value:
        """A pointer into an fp32 matrix of PANEL_WIDTH columns."""
        column = self.builder.mul(self.tile.column_start, I64(4))
        return self._offset_ptr(
            self._get_row_ptr(address, stride, index[0]),
            self.float_vector,
            column,
            4 * self.num_lanes * index[1],
        )

    def _get_row_ptr(self, address: ir.Value, stride: ir.Value, row: int) -> ir.Value:
        index = self.builder.add(self.tile.row_start, I64(row))
        return self._offset_ptr(address, I8, self.builder.mul(index, stride))

    def _load(self, base: ir.Value, element: ir.Type, *offsets: ir.Value | int) -> ir.Value:
        return self.builder.load(self._offset_ptr(base, element, *offsets), align=1)

    def _offset_ptr(self, base: ir.Value, element: ir.Type, *offsets: ir.Value | int) -> ir.Value:
        """A pointer, from an address or a pointer to bytes."""
        pointer = self.builder.inttoptr(base, I8.as_pointer()) if base.type == I64 else base
        for offset in offsets:
            pointer = self.builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])
        return self.builder.bitcast(pointer, element.as_pointer())


def disable_unrolling(back_edge: ir.Instruction) -> None:
    """Unrolling gives no speedup here, and spills the row pointers."""
    module = back_edge.module
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    # Loop metadata is self-referential.
    loop.operands = loop, module.add_metadata(["llvm.loop.unroll.disable"])
    back_edge.set_metadata("llvm.loop", loop)
