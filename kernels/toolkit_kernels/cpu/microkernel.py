"""The GEMM microkernel: M rows times one packed panel, with the accumulators in registers.

Each output is one chain of multiply-adds in order of k. The tiling of rows therefore cannot change any bit of
the result, which makes logits batch-invariant.
"""

from functools import cache
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from toolkit_kernels.cpu.compiler import compile_kernel
from toolkit_kernels.cpu.emit import I64
from toolkit_kernels.cpu.float_codegen import BF16DotTileEmitter, EmulatedBF16DotTileEmitter, FloatTileEmitter
from toolkit_kernels.cpu.formats import BF16, INT12, INTEGER_DTYPES, MXFP4_FLOAT, MXFP4_INTEGER, PANEL_WIDTH
from toolkit_kernels.cpu.int12_codegen import emit_int12_microkernel
from toolkit_kernels.cpu.integer_codegen import IntegerTileEmitter, NeonIntegerTileEmitter
from toolkit_kernels.cpu.intrinsics import intrinsic
from toolkit_kernels.cpu.isa import MICROKERNEL_CONFIGS, get_activation_dtype_code, get_microkernel_config
from toolkit_kernels.cpu.microkernel_codegen import (
    GemmArgs,
    OutputTile,
    TileEmitter,
    count_row_tiles,
    emit_row_tiles,
    plan_prefetch,
)
from toolkit_kernels.cpu.mxfp4_codegen import (
    Mxfp4FloatTileEmitter,
    Mxfp4IntegerTileEmitter,
    NeonMxfp4IntegerTileEmitter,
)


class GemmMicrokernel(NamedTuple):
    function: int  # the address of the compiled `gemm`
    dtype_code: int  # of the panel
    activation_dtype_code: int
    strip_width: int


@cache
def get_microkernel(isa: str, dtype_code: int) -> GemmMicrokernel:
    def gemm(
        a: int, a_stride: int, m: int, b: int, strip_stride: int, b_columns: int, k: int, c_in: int,
        c_in_stride: int, c: int, c_stride: int, prefetch_address: int,
    ) -> None:  # fmt: skip
        gemm_args = (
            a, a_stride, m, b, strip_stride, b_columns, k, c_in, c_in_stride, c, c_stride, prefetch_address,
        )  # fmt: skip
        _gemm_intrinsic(isa, dtype_code, gemm_args)

    function = compile_kernel(gemm, f"{isa}_{dtype_code}").address
    return GemmMicrokernel(
        function, dtype_code, get_activation_dtype_code(isa, dtype_code), MICROKERNEL_CONFIGS[isa].strip_width
    )


@intrinsic(prefer_literal=True)
def _gemm_intrinsic(_: Any, isa: Any, dtype_code: Any, operands: Any) -> Any:
    def lower(context: Any, builder: ir.IRBuilder, _: Any, arguments: Any) -> Any:
        args = GemmArgs(*cgutils.unpack_tuple(builder, arguments[2]))
        emit_microkernel(builder, isa.literal_value, dtype_code.literal_value, args)
        return context.get_dummy_value()

    return types.void(isa, dtype_code, operands), lower


def emit_microkernel(builder: ir.IRBuilder, isa: str, dtype_code: int, args: GemmArgs) -> None:
    """Emit the microkernel as LLVM IR for the module's target, so that it can be cross-compiled."""
    config = get_microkernel_config(isa, dtype_code)
    if dtype_code == INT12:
        emit_int12_microkernel(builder, config, args)
        return
    emitter_class = _select_emitter(isa, dtype_code)
    with builder.if_then(builder.icmp_signed(">", args.m, I64(0))):
        num_row_tiles = count_row_tiles(builder, args.m, config.max_rows)
        prefetch = plan_prefetch(builder, dtype_code, config.strip_width, args, num_row_tiles)
        for index, row_start, num_rows in emit_row_tiles(builder, args.m, config.max_rows):
            # Registers hold each row's accumulators and broadcast input, one weight vector, and a mask to
            # upcast bf16.
            required_registers = (
                num_rows * (PANEL_WIDTH // config.num_lanes + 1)
                + 1
                + (dtype_code == BF16)
                + emitter_class.num_temporaries
            )
            width = PANEL_WIDTH if required_registers <= config.num_registers else PANEL_WIDTH // 2
            with cgutils.for_range(builder, I64(PANEL_WIDTH // width)) as column_loop:
                tile = OutputTile(
                    index, row_start, num_rows, builder.mul(column_loop.index, I64(width)), width
                )
                emitter_class(builder, dtype_code, config, args, tile, prefetch).emit_tile()


def _select_emitter(isa: str, dtype_code: int) -> type[TileEmitter]:
    if dtype_code == MXFP4_FLOAT:
        return Mxfp4FloatTileEmitter
    if dtype_code == MXFP4_INTEGER:
        return NeonMxfp4IntegerTileEmitter if isa == "neon" else Mxfp4IntegerTileEmitter
    if dtype_code in INTEGER_DTYPES:
        return NeonIntegerTileEmitter if isa == "neon" else IntegerTileEmitter
    if get_microkernel_config(isa, dtype_code).use_bf16_dot:
        return EmulatedBF16DotTileEmitter if isa == "emulated" else BF16DotTileEmitter
    return FloatTileEmitter
