"""LLVM IR helpers shared by the GEMM microkernel and the vector type."""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from toolkit_kernels.cpu.formats import BF16, FP16, FP32, INT8, INT16, INTEGER_DTYPES

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()
STORAGE_TYPES = {FP32: F32, BF16: I16, FP16: ir.HalfType(), INT8: I8, INT16: I16}


def get_matching_type(value: ir.Value, element: ir.Type) -> ir.Type:
    """The scalar or vector type with the shape of `value` and the given element type."""
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


def make_constant(value_type: ir.Type, value: float) -> ir.Constant:
    return ir.Constant(
        value_type, [value] * value_type.count if isinstance(value_type, ir.VectorType) else value
    )


def splat(builder: ir.IRBuilder, scalar: ir.Value, num_lanes: int) -> ir.Value:
    undefined = ir.Constant(ir.VectorType(scalar.type, num_lanes), ir.Undefined)
    first_lane = builder.insert_element(undefined, scalar, I32(0))
    return builder.shuffle_vector(first_lane, undefined, ir.Constant(ir.VectorType(I32, num_lanes), None))


def call_intrinsic(builder: ir.IRBuilder, name: str, return_type: ir.Type, *arguments: Any) -> ir.Value:
    signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def fma(builder: ir.IRBuilder, a: ir.Value, b: ir.Value, c: ir.Value) -> ir.Value:
    return call_intrinsic(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)


def prefetch(builder: ir.IRBuilder, line: ir.Value) -> None:
    read_access, l2_locality, data_cache = I32(0), I32(2), I32(1)
    call_intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), line, read_access, l2_locality, data_cache)


def make_range(start: int, count: int) -> ir.Constant:
    return ir.Constant(ir.VectorType(I32, count), list(range(start, start + count)))


def look_up_bytes(builder: ir.IRBuilder, table: Sequence[int], indices: ir.Value) -> ir.Value:
    """LLVM has no portable byte shuffle with variable indices. It merges the halves again for AVX-512."""
    count = indices.type.count
    is_x86 = builder.module.triple.startswith("x86_64")
    if count > (32 if is_x86 else 16):
        halves = (
            look_up_bytes(
                builder, table, builder.shuffle_vector(indices, indices, make_range(start, count // 2))
            )
            for start in (0, count // 2)
        )
        return builder.shuffle_vector(*halves, make_range(0, count))
    x86_name = "llvm.x86.avx2.pshuf.b" if count == 32 else "llvm.x86.ssse3.pshuf.b.128"
    table_vector = ir.Constant(indices.type, [*table] * (count // 16))
    return call_intrinsic(
        builder, x86_name if is_x86 else "llvm.aarch64.neon.tbl1.v16i8", indices.type, table_vector, indices
    )


def upcast(builder: ir.IRBuilder, dtype_code: int, stored: ir.Value) -> ir.Value:
    """Convert from `dtype_code` to fp32."""
    float_type, int_type = get_matching_type(stored, F32), get_matching_type(stored, I32)
    if dtype_code == BF16:
        return builder.bitcast(
            builder.shl(builder.zext(stored, int_type), make_constant(int_type, 16)), float_type
        )
    if dtype_code in INTEGER_DTYPES:
        return builder.sitofp(stored, float_type)
    return builder.fpext(stored, float_type) if dtype_code == FP16 else stored


def downcast(builder: ir.IRBuilder, dtype_code: int, floats: ir.Value) -> ir.Value:
    """Convert from fp32 to a floating-point `dtype_code`, rounding to nearest even."""
    if dtype_code != BF16:
        return (
            builder.fptrunc(floats, get_matching_type(floats, STORAGE_TYPES[dtype_code]))
            if dtype_code == FP16
            else floats
        )
    int_type = get_matching_type(floats, I32)
    bits = builder.bitcast(floats, int_type)
    lowest_kept_bit = builder.and_(
        builder.lshr(bits, make_constant(int_type, 16)), make_constant(int_type, 1)
    )
    rounded = builder.add(bits, builder.add(lowest_kept_bit, make_constant(int_type, 0x7FFF)))
    return builder.trunc(builder.lshr(rounded, make_constant(int_type, 16)), get_matching_type(floats, I16))
