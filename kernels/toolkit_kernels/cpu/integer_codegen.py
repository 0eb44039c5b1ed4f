"""Register tiles of the GEMM microkernel that multiply int16 and accumulate in int32."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from toolkit_kernels.cpu import emit
from toolkit_kernels.cpu.emit import F32, I16, I32, I64, STORAGE_TYPES
from toolkit_kernels.cpu.formats import (
    PANEL_WIDTH,
    QUANT_GROUP_SIZE,
)
from toolkit_kernels.cpu.microkernel_codegen import TileEmitter


class QuantGroup(NamedTuple):
    number: ir.Value
    begin: ir.Value  # in pairs of k
    end: ir.Value


@contextmanager
def emit_group_loop(builder: ir.IRBuilder, k: ir.Value) -> Iterator[QuantGroup]:
    num_pairs = builder.lshr(
        builder.add(k, I64(1)), I64(1)
    )  # for odd k, the last weight is paired with a zero
    num_groups = builder.udiv(builder.add(k, I64(QUANT_GROUP_SIZE - 1)), I64(QUANT_GROUP_SIZE))
    with cgutils.for_range(builder, num_groups) as loop:
        begin = builder.mul(loop.index, I64(QUANT_GROUP_SIZE // 2))
        end = builder.add(begin, I64(QUANT_GROUP_SIZE // 2))
        yield QuantGroup(
            loop.index, begin, emit.call_intrinsic(builder, "llvm.umin.i64", I64, end, num_pairs)
        )


class IntegerTileEmitter(TileEmitter):
    """Operands from `quantization.py`. Each group is accumulated exactly in int32, and then scaled."""

    num_temporaries = 1

    def emit_tile(self) -> None:
        with emit_group_loop(self.builder, self.args.k) as group:
            self._emit_group(group)

    def _emit_group(self, group: QuantGroup) -> None:
        builder = self.builder
        accumulators = {
            index: cgutils.alloca_once_value(builder, self.int32_vector(None))
            for index in self.accumulator_indices
        }
        with self._emit_k_loop(group.begin, group.end) as pair:
            self._accumulate(
                accumulators, partial(self._load_a_pair, pair), partial(self._load_b_pairs, pair)
            )
        for index in self.accumulator_indices:
            scales = builder.fmul(
                self._load_row_scale(index[0], group.number), self._load_column_scales(index[1])
            )
            dot_products = builder.sitofp(builder.load(accumulators[index]), self.float_vector)
            self._add_scaled_to_c(index, dot_products, scales, group.number)

    def _load_column_scales(self, vector: int) -> ir.Value:
        return self._load(self._get_vector_ptr(vector, 4), self.float_vector, -4 * self.config.strip_width)

    def _load_row_scale(self, row: int, group: ir.Value) -> ir.Value:
        """The scale of a group of A, in every lane."""
        builder = self.builder
        padded_k = builder.and_(builder.add(self.args.k, I64(PANEL_WIDTH - 1)), I64(-PANEL_WIDTH))
        offsets = builder.mul(padded_k, I64(2)), builder.mul(group, I64(4))
        return emit.splat(builder, self._load(self.a_row_ptrs[row], F32, *offsets), self.num_lanes)

    def _emit_multiply_add(self, x: ir.Value, weights: ir.Value, accumulator: ir.Value) -> ir.Value:
        """Target-independent IR, in the pattern that LLVM matches to x86's VPMADDWD."""
        builder, product_type = self.builder, ir.VectorType(I32, 2 * self.num_lanes)
        products = builder.mul(
            builder.sext(self._bitcast_to_int16(x), product_type),
            builder.sext(self._bitcast_to_int16(weights), product_type),
        )
        return builder.add(
            accumulator, builder.add(self._deinterleave(products, 0), self._deinterleave(products, 1))
        )

    def _load_b_pairs(self, pair: ir.Value, vector: int) -> ir.Value:
        builder, count = self.builder, 2 * self.num_lanes
        # Only packed weights are quantized, so the row length is strip_width.
        offset = builder.mul(pair, I64(2 * self.config.strip_width * self.item_size))
        stored = self._load(
            self.b_vector_ptrs[vector], ir.VectorType(STORAGE_TYPES[self.dtype_code], count), offset
        )
        return builder.bitcast(builder.sext(stored, ir.VectorType(I16, count)), self.int32_vector)

    def _bitcast_to_int16(self, pairs: ir.Value) -> ir.Value:
        return self.builder.bitcast(pairs, ir.VectorType(I16, 2 * self.num_lanes))

    def _deinterleave(self, elements: ir.Value, pair_offset: int) -> ir.Value:
        shuffle_mask = ir.Constant(self.int32_vector, list(range(pair_offset, 2 * self.num_lanes, 2)))
        return self.builder.shuffle_vector(elements, elements, shuffle_mask)


class NeonIntegerTileEmitter(IntegerTileEmitter):
    num_temporaries = 6

    def _emit_multiply_add(self, x: ir.Value, weights: ir.Value, accumulator: ir.Value) -> ir.Value:
        """The same sum, in the pattern that LLVM matches to two Arm SMLAL instructions."""
        builder = self.builder
        for pair_offset in (0, 1):
            halves = (
                self._deinterleave(self._bitcast_to_int16(pairs), pair_offset) for pairs in (x, weights)
            )
            accumulator = builder.add(
                accumulator, builder.mul(*(builder.sext(half, self.int32_vector) for half in halves))
            )
        return accumulator
