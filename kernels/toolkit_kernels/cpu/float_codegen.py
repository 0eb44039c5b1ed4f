"""Register tiles of the GEMM microkernel that accumulate in fp32."""

from functools import partial

from llvmlite import ir
from numba.core import cgutils

from toolkit_kernels.cpu import emit
from toolkit_kernels.cpu.emit import F32, I1, I64, STORAGE_TYPES
from toolkit_kernels.cpu.formats import (
    BF16,
)
from toolkit_kernels.cpu.microkernel_codegen import Accumulators, TileEmitter


class FloatTileEmitter(TileEmitter):
    """fp32 activations, with weights upcast to fp32."""

    def emit_tile(self) -> None:
        builder, args = self.builder, self.args
        initial_values = {
            index: self._load_c(args.c_in, args.c_in_stride, index) for index in self.accumulator_indices
        }
        accumulators = {
            index: cgutils.alloca_once_value(builder, value) for index, value in initial_values.items()
        }
        num_pairs = builder.lshr(args.k, I64(1))
        with self._emit_k_loop(I64(0), num_pairs) as pair:
            self._accumulate_pair(accumulators, pair, is_full_pair=True)
        with builder.if_then(builder.trunc(args.k, I1)):
            self._accumulate_pair(accumulators, num_pairs, is_full_pair=False)
        for index in self.accumulator_indices:
            self._store_c(index, builder.load(accumulators[index]))

    def _accumulate_pair(self, accumulators: Accumulators, pair: ir.Value, is_full_pair: bool) -> None:
        """Accumulate both values of k in `pair`, or only the first if not `is_full_pair`."""
        for pair_offset in range(1 + is_full_pair):
            self._emit_load_barrier()
            self._accumulate(
                accumulators,
                partial(self._load_a_scalar, pair, pair_offset),
                partial(self._load_b_vector, pair, pair_offset),
            )

    def _emit_multiply_add(self, x: ir.Value, weights: ir.Value, accumulator: ir.Value) -> ir.Value:
        return emit.fma(self.builder, x, weights, accumulator)

    def _load_a_scalar(self, pair: ir.Value, pair_offset: int, row: int) -> ir.Value:
        return self._load(self.a_row_ptrs[row], F32, self.builder.mul(pair, I64(8)), 4 * pair_offset)

    def _load_b_vector(self, pair: ir.Value, pair_offset: int, vector: int) -> ir.Value:
        builder = self.builder
        if self.dtype_code == BF16:
            return self._upcast_bf16(self._load_b_pairs(pair, vector), pair_offset)
        offset = builder.mul(
            builder.add(builder.mul(pair, I64(2)), I64(pair_offset)),
            builder.mul(self.args.b_columns, I64(self.item_size)),
        )
        stored = ir.VectorType(STORAGE_TYPES[self.dtype_code], self.num_lanes)
        return emit.upcast(builder, self.dtype_code, self._load(self.b_vector_ptrs[vector], stored, offset))

    def _load_b_pairs(self, pair: ir.Value, vector: int) -> ir.Value:
        offset = self.builder.mul(pair, self.builder.mul(self.args.b_columns, I64(4)))
        return self._load(self.b_vector_ptrs[vector], self.int32_vector, offset)

    def _upcast_bf16(self, pairs: ir.Value, pair_offset: int) -> ir.Value:
        """One bf16 of each pair, as fp32."""
        builder = self.builder
        if pair_offset:
            return builder.bitcast(
                builder.and_(pairs, emit.make_constant(self.int32_vector, -0x10000)), self.float_vector
            )
        return builder.bitcast(
            builder.shl(pairs, emit.make_constant(self.int32_vector, 16)), self.float_vector
        )


class BF16DotTileEmitter(FloatTileEmitter):
    """bf16 activations and weights, with two values of k in each VDPBF16PS."""

    def _accumulate_pair(self, accumulators: Accumulators, pair: ir.Value, is_full_pair: bool) -> None:
        builder = self.builder

        def mask_odd_k(words: ir.Value) -> ir.Value:
            return words if is_full_pair else builder.and_(words, emit.make_constant(words.type, 0xFFFF))

        self._accumulate(
            accumulators,
            lambda row: mask_odd_k(self._load_a_pair(pair, row)),
            lambda vector: mask_odd_k(self._load_b_pairs(pair, vector)),
        )

    def _emit_multiply_add(self, x: ir.Value, weights: ir.Value, accumulator: ir.Value) -> ir.Value:
        pairs = (self.builder.bitcast(words, _BF16_VECTOR) for words in (weights, x))
        return emit.call_intrinsic(
            self.builder, "llvm.x86.avx512bf16.dpbf16ps.512", self.float_vector, accumulator, *pairs
        )


class EmulatedBF16DotTileEmitter(BF16DotTileEmitter):
    def _emit_multiply_add(self, x: ir.Value, weights: ir.Value, accumulator: ir.Value) -> ir.Value:
        """VDPBF16PS: two fused multiply-adds, the odd element first, with denormals flushed to zero."""
        for pair_offset in (1, 0):
            left, right = (
                self._flush_denormals(self._upcast_bf16(pairs, pair_offset)) for pairs in (x, weights)
            )
            accumulator = emit.fma(self.builder, left, right, self._flush_denormals(accumulator))
        return self._flush_denormals(accumulator)

    def _flush_denormals(self, x: ir.Value) -> ir.Value:
        builder = self.builder
        magnitude = emit.call_intrinsic(builder, "llvm.fabs.v16f32", self.float_vector, x)
        is_denormal = builder.fcmp_ordered("<", magnitude, emit.make_constant(self.float_vector, 2.0**-126))
        return builder.select(is_denormal, self.float_vector(None), x)


class _BFloat(ir.Type):
    """LLVM's bfloat type, which llvmlite does not expose."""

    def _to_string(self) -> str:
        return "bfloat"


_BF16_VECTOR = ir.VectorType(_BFloat(), 32)
