"""Register tiles of the GEMM microkernel that decode MXFP4 weights in registers, and exactly.

A byte shuffle maps each 4-bit code to twice its value, an integer, in the top byte of an int16 or int32 lane.
Each block of 32 values is accumulated separately, and then scaled. `matrix.py` packs the layout.
"""

from abc import abstractmethod
from functools import partial
from typing import ClassVar

from llvmlite import ir
from numba.core import cgutils

from toolkit_kernels.cpu import emit
from toolkit_kernels.cpu.emit import F32, I8, I32, I64
from toolkit_kernels.cpu.formats import CACHE_LINE_BYTES, MXFP4_BLOCK_BYTES, QUANT_GROUP_SIZE
from toolkit_kernels.cpu.integer_codegen import IntegerTileEmitter, NeonIntegerTileEmitter
from toolkit_kernels.cpu.microkernel_codegen import TileEmitter, disable_unrolling

_DOUBLED_VALUES = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]  # by E2M1 code
_VALUES_PER_WORD, _WORDS_PER_BLOCK = 8, 4
_BLOCK_SIZE = _VALUES_PER_WORD * _WORDS_PER_BLOCK


class Mxfp4TileEmitter(TileEmitter):
    num_temporaries = 3
    values_per_step: ClassVar[int]  # of k, in one multiply-add

    def emit_tile(self) -> None:
        builder, strip_width = self.builder, self.config.strip_width
        block_bytes, word_row_bytes = MXFP4_BLOCK_BYTES * strip_width, 4 * strip_width
        prefetch_ptrs = self._get_strip_ptrs(self.args.prefetch_address, self.args.strip_stride)
        with cgutils.for_range(builder, builder.udiv(self.args.k, I64(_BLOCK_SIZE))) as block:
            block_offset = builder.mul(block.index, I64(block_bytes))
            for prefetch_ptr in prefetch_ptrs:
                for line in range(0, block_bytes, CACHE_LINE_BYTES):
                    emit.prefetch(builder, self._offset_ptr(prefetch_ptr, I8, block_offset, line))
            accumulators = {
                index: cgutils.alloca_once_value(builder, self._make_zero())
                for index in self.accumulator_indices
            }
            # A loop for each shift. In one unrolled loop, LLVM reassociates the sums and spills their terms.
            for k in range(0, _VALUES_PER_WORD, self.values_per_step):
                with cgutils.for_range(builder, I64(_WORDS_PER_BLOCK)) as word:
                    word_index = builder.add(builder.mul(block.index, I64(_WORDS_PER_BLOCK)), word.index)
                    offset = builder.add(block_offset, builder.mul(word.index, I64(word_row_bytes)))
                    self._accumulate(
                        accumulators, partial(self._load_a, word_index, k), partial(self._load_b, offset, k)
                    )
                    body = builder.block
                disable_unrolling(body.terminator)
            scales_offset = builder.add(block_offset, I64(_WORDS_PER_BLOCK * word_row_bytes))
            column_scales = [self._load_scales(scales_offset, vector) for vector in range(self.num_vectors)]
            for index in self.accumulator_indices:
                products, row_scale = self._finish_block(
                    builder.load(accumulators[index]), index[0], block.index
                )
                self._add_scaled_to_c(
                    index, products, builder.fmul(row_scale, column_scales[index[1]]), block.index
                )

    @abstractmethod
    def _make_zero(self) -> ir.Value: ...

    @abstractmethod
    def _load_a(self, word_index: ir.Value, k: int, row: int) -> ir.Value:
        """The input for element `k` of a word."""

    @abstractmethod
    def _load_b(self, offset: ir.Value, k: int, vector: int) -> ir.Value:
        """Element `k` of the words at `offset` in their strip."""

    @abstractmethod
    def _finish_block(self, accumulator: ir.Value, row: int, block: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The accumulator in fp32, and its scale apart from the weights' block scale."""

    def _load_scales(self, offset: ir.Value, vector: int) -> ir.Value:
        """An E8M0 scale has the bias of an fp32 exponent."""
        exponents = self._load(self._get_vector_ptr(vector, 1), ir.VectorType(I8, self.num_lanes), offset)
        bits = self.builder.shl(
            self.builder.zext(exponents, self.int32_vector), emit.make_constant(self.int32_vector, 23)
        )
        return self.builder.bitcast(bits, self.float_vector)

    def _decode(self, offset: ir.Value, left_shift: int, mask: int, vector: int) -> ir.Value:
        """Look up the codes that `left_shift` moves under `mask`. Other bytes are code 0, or zero."""
        builder = self.builder
        words = self._load(self._get_vector_ptr(vector, 4), self.int32_vector, offset)
        shift = builder.shl if left_shift >= 0 else builder.lshr
        shifted = shift(words, emit.make_constant(self.int32_vector, abs(left_shift)))
        codes = builder.and_(shifted, emit.make_constant(self.int32_vector, mask))
        codes = builder.bitcast(codes, ir.VectorType(I8, 4 * self.num_lanes))
        return builder.bitcast(emit.look_up_bytes(builder, _DOUBLED_VALUES, codes), self.int32_vector)


class Mxfp4FloatTileEmitter(Mxfp4TileEmitter):
    values_per_step = 1

    def _make_zero(self) -> ir.Value:
        return self.float_vector(None)

    def _load_a(self, word_index: ir.Value, k: int, row: int) -> ir.Value:
        word_offset = self.builder.mul(word_index, I64(4 * _VALUES_PER_WORD))
        return self._load(self.a_row_ptrs[row], F32, word_offset, 4 * k)

    def _load_b(self, offset: ir.Value, k: int, vector: int) -> ir.Value:
        first_bit = 4 * (k // 2) + 16 * (k % 2)
        return self.builder.sitofp(
            self._decode(offset, 24 - first_bit, 0x0F000000, vector), self.float_vector
        )

    def _emit_multiply_add(self, x: ir.Value, weights: ir.Value, accumulator: ir.Value) -> ir.Value:
        return emit.fma(self.builder, x, weights, accumulator)

    def _finish_block(self, accumulator: ir.Value, row: int, block: ir.Value) -> tuple[ir.Value, ir.Value]:
        return accumulator, emit.make_constant(self.float_vector, 2.0**-25)


class Mxfp4IntegerTileEmitter(Mxfp4TileEmitter, IntegerTileEmitter):
    """A block's weights have a norm of at most 17,378, below MAX_WEIGHT_NORM, so int32 cannot overflow."""

    values_per_step = 2

    def _make_zero(self) -> ir.Value:
        return self.int32_vector(None)

    def _load_a(self, word_index: ir.Value, k: int, row: int) -> ir.Value:
        word_offset = self.builder.mul(word_index, I64(2 * _VALUES_PER_WORD))
        return self._load(self.a_row_ptrs[row], I32, word_offset, 2 * k)

    def _load_b(self, offset: ir.Value, k: int, vector: int) -> ir.Value:
        return self._decode(offset, 8 - 4 * (k // 2), 0x0F000F00, vector)

    def _finish_block(self, accumulator: ir.Value, row: int, block: ir.Value) -> tuple[ir.Value, ir.Value]:
        builder = self.builder
        row_scale = self._load_row_scale(row, builder.udiv(block, I64(QUANT_GROUP_SIZE // _BLOCK_SIZE)))
        scale = builder.fmul(row_scale, emit.make_constant(self.float_vector, 2.0**-9))
        return builder.sitofp(accumulator, self.float_vector), scale


class NeonMxfp4IntegerTileEmitter(Mxfp4IntegerTileEmitter, NeonIntegerTileEmitter):
    num_temporaries = NeonIntegerTileEmitter.num_temporaries + 2
