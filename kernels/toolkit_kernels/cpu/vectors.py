"""A 16-lane SIMD vector as a Numba type, with the usual operators. Scalars broadcast.

LLVM splits a vector over as many registers as the CPU needs. Reductions therefore run in source order, which
an auto-vectorizer does not guarantee. Indices count elements, and addresses count bytes.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from toolkit_kernels.cpu import emit
from toolkit_kernels.cpu.compiler import inline
from toolkit_kernels.cpu.emit import F32, I1, I16, I32, I64, STORAGE_TYPES
from toolkit_kernels.cpu.formats import BF16, DTYPES, FP16, FP32, INT8, INT16
from toolkit_kernels.cpu.intrinsics import define_intrinsic

LANES = 16
Vector = Any  # in annotations


class VectorType(types.Type):
    def __init__(self, element: types.Type) -> None:
        self.element = element
        super().__init__(f"vector_{element}")


F32x16 = VectorType(types.float32)
U32x16 = VectorType(types.uint32)
Mask16 = VectorType(types.boolean)
_LLVM_TYPES = {
    F32x16: ir.VectorType(F32, LANES),
    U32x16: ir.VectorType(I32, LANES),
    Mask16: ir.VectorType(I1, LANES),
}
_INT = types.int64


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, _LLVM_TYPES[vector])


def _define_operator(function: Any, emit_ir: Callable[..., Value], result: VectorType | None = None) -> None:
    """Overload a binary operator for a vector and either a vector of the same type or a scalar."""

    def typer(a: Any, b: Any) -> Any:
        is_supported = isinstance(a, VectorType) and (a == b or isinstance(b, types.Number))
        return (result or a) if is_supported else None

    def lower(context: Any, builder: IRBuilder, signature: Any, arguments: Any) -> Value:
        (a, b), (a_type, b_type) = arguments, signature.args
        if b_type != a_type:
            b = emit.splat(builder, context.cast(builder, b, b_type, a_type.element), LANES)
        return emit_ir(builder, a, b)

    type_callable(function)(lambda _: typer)
    lower_builtin(function, VectorType, VectorType)(lower)
    lower_builtin(function, VectorType, types.Number)(lower)


def _emit_max(builder: IRBuilder, a: Value, b: Value) -> Value:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


_define_operator(
    operator.add, lambda builder, a, b: (builder.fadd if a.type.element == F32 else builder.add)(a, b)
)
_define_operator(
    operator.mul, lambda builder, a, b: (builder.fmul if a.type.element == F32 else builder.mul)(a, b)
)
_define_operator(operator.sub, IRBuilder.fsub)
_define_operator(operator.truediv, IRBuilder.fdiv)
_define_operator(operator.xor, IRBuilder.xor)
_define_operator(operator.and_, IRBuilder.and_)
_define_operator(operator.lshift, IRBuilder.shl)
_define_operator(operator.rshift, IRBuilder.lshr)
_define_operator(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), Mask16)
_define_operator(operator.ge, lambda builder, a, b: builder.fcmp_ordered(">=", a, b), Mask16)
_define_operator(operator.ne, lambda builder, a, b: builder.fcmp_unordered("!=", a, b), Mask16)

splat = define_intrinsic(F32x16, types.float32)(lambda builder, scalar: emit.splat(builder, scalar, LANES))
# Returns the second operand if either is NaN.
maximum = define_intrinsic(F32x16, F32x16, F32x16)(_emit_max)
minimum = define_intrinsic(F32x16, F32x16, F32x16)(
    lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), a, b)
)
fma = define_intrinsic(F32x16, F32x16, F32x16, F32x16)(emit.fma)
where = define_intrinsic(F32x16, Mask16, F32x16, F32x16)(lambda builder, *operands: builder.select(*operands))
extract_lane = define_intrinsic(types.float32, F32x16, _INT)(
    lambda builder, x, i: builder.extract_element(x, i)
)
# Reads the lanes as signed.
to_float32 = define_intrinsic(F32x16, U32x16)(lambda builder, x: builder.sitofp(x, _LLVM_TYPES[F32x16]))
bitcast_to_uint32 = define_intrinsic(U32x16, F32x16)(
    lambda builder, x: builder.bitcast(x, _LLVM_TYPES[U32x16])
)
bitcast_to_float32 = define_intrinsic(F32x16, U32x16)(
    lambda builder, x: builder.bitcast(x, _LLVM_TYPES[F32x16])
)
# Lane i is bit i.
mask_to_bits = define_intrinsic(_INT, Mask16)(lambda builder, x: builder.zext(builder.bitcast(x, I16), I64))
bits_to_mask = define_intrinsic(Mask16, _INT)(
    lambda builder, x: builder.bitcast(builder.trunc(x, I16), _LLVM_TYPES[Mask16])
)
count_trailing_zeros = define_intrinsic(_INT, _INT)(lambda builder, x: builder.cttz(x, I1(0)))
popcount = define_intrinsic(_INT, _INT)(lambda builder, x: builder.ctpop(x))


@define_intrinsic(U32x16, types.uint32)
def iota(builder: IRBuilder, first: Value) -> Value:
    return builder.add(
        emit.splat(builder, first, LANES), ir.Constant(_LLVM_TYPES[U32x16], list(range(LANES)))
    )


def _define_reduction(combine: Callable[..., Value]) -> Any:
    def emit_ir(builder: IRBuilder, x: Value) -> Value:
        while (half := x.type.count // 2) > 0:
            shuffle_masks = (
                ir.Constant(ir.VectorType(I32, half), list(range(i, i + half))) for i in (0, half)
            )
            x = combine(
                builder, *(builder.shuffle_vector(x, x, shuffle_mask) for shuffle_mask in shuffle_masks)
            )
        return builder.extract_element(x, I32(0))

    return define_intrinsic(types.float32, F32x16)(emit_ir)


horizontal_sum = _define_reduction(IRBuilder.fadd)
horizontal_max = _define_reduction(_emit_max)


def _emit_vector_ptr(builder: IRBuilder, dtype_code: int, address: Value, index: Value) -> Value:
    """An unaligned pointer to the vector that starts at element `index`."""
    first = builder.gep(builder.inttoptr(address, STORAGE_TYPES[dtype_code].as_pointer()), [index])
    return builder.bitcast(first, ir.VectorType(STORAGE_TYPES[dtype_code], LANES).as_pointer())


def _emit_dtype_branches(
    builder: IRBuilder, dtype_code: Value, dtype_codes: tuple[int, ...]
) -> Iterator[int]:
    """Emit a branch for each value that `dtype_code` may have at run time."""
    for case in dtype_codes:
        with builder.if_then(builder.icmp_signed("==", dtype_code, I64(case))):
            yield case


@define_intrinsic(F32x16, _INT, _INT)
def load(builder: IRBuilder, address: Value, index: Value) -> Value:
    return builder.load(_emit_vector_ptr(builder, FP32, address, index), align=1)


@define_intrinsic(types.void, _INT, _INT, F32x16)
def store(builder: IRBuilder, address: Value, index: Value, x: Value) -> None:
    builder.store(x, _emit_vector_ptr(builder, FP32, address, index), align=1)


@define_intrinsic(F32x16, _INT, _INT, _INT)
def load_partial(builder: IRBuilder, address: Value, index: Value, end: Value) -> Value:
    """Masked load: elements from `end` on are not read, and their lanes are zero."""
    source, count = _emit_vector_ptr(builder, FP32, address, index), builder.sub(end, index)
    tail_buffer = cgutils.alloca_once(builder, _LLVM_TYPES[F32x16])
    is_tail = builder.icmp_signed("<", count, I64(LANES))
    with builder.if_then(is_tail, likely=False):
        builder.store(_LLVM_TYPES[F32x16](None), tail_buffer)
        cgutils.raw_memcpy(builder, tail_buffer, source, count, 4)
    return builder.load(builder.select(is_tail, tail_buffer, source), align=1)


@define_intrinsic(types.void, _INT, _INT, _INT, _INT, F32x16)
def store_partial(
    builder: IRBuilder, dtype_code: Value, address: Value, index: Value, end: Value, x: Value
) -> None:
    """Masked store, rounded to `dtype_code`: elements from `end` on are not written."""
    count = builder.sub(end, index)
    for case in _emit_dtype_branches(builder, dtype_code, (FP32, BF16, FP16)):
        target, stored = _emit_vector_ptr(builder, case, address, index), emit.downcast(builder, case, x)
        is_tail = builder.icmp_signed("<", count, I64(LANES))
        with builder.if_else(is_tail, likely=False) as (tail_branch, full_branch):
            with tail_branch:
                tail_buffer = cgutils.alloca_once_value(builder, stored)
                cgutils.raw_memcpy(builder, target, tail_buffer, count, DTYPES[case].itemsize)
            with full_branch:
                builder.store(stored, target, align=1)


@define_intrinsic(types.void, _INT, _INT, F32x16)
def store_int16(builder: IRBuilder, address: Value, index: Value, x: Value) -> None:
    """Round and store values that fit int16. Adding 1.5 * 2**23 puts the integer in the low bits."""
    bits = builder.bitcast(builder.fadd(x, emit.make_constant(x.type, 1.5 * 2**23)), _LLVM_TYPES[U32x16])
    target = _emit_vector_ptr(builder, INT16, address, index)
    builder.store(builder.trunc(bits, emit.get_matching_type(x, I16)), target, align=1)


@define_intrinsic(types.float32, _INT, _INT, _INT)
def load_scalar(builder: IRBuilder, dtype_code: Value, address: Value, index: Value) -> Value:
    scalar = cgutils.alloca_once(builder, F32)
    for case in _emit_dtype_branches(builder, dtype_code, (FP32, BF16, FP16, INT8, INT16)):
        source = builder.gep(builder.inttoptr(address, STORAGE_TYPES[case].as_pointer()), [index])
        builder.store(emit.upcast(builder, case, builder.load(source)), scalar)
    return builder.load(scalar)


# Adding it leaves the rounded integer, plus fp32's exponent bias, in the low mantissa bits.
_ROUNDING_BIAS = 1.5 * 2**23 + 127


@inline
def exp(x: Vector) -> Vector:
    """Accurate to about 2e-7 for x <= 88. Returns 0 for x < -64, since denormals are slow."""
    shifted = fma(x, splat(1.442695041), splat(_ROUNDING_BIAS))
    exponent = shifted - _ROUNDING_BIAS
    remainder = fma(exponent, splat(-0.693359375), x)  # ln 2 in two parts, so that this product is exact
    remainder = fma(exponent, splat(2.12194440e-4), remainder)
    polynomial = fma(splat(1.38368283e-3), remainder, splat(8.37481115e-3))
    polynomial = fma(polynomial, remainder, splat(4.16682251e-2))
    polynomial = fma(polynomial, remainder, splat(1.66664198e-1))
    polynomial = fma(polynomial, remainder, splat(4.99999911e-1))
    polynomial = fma(polynomial, remainder, splat(1))
    polynomial = fma(polynomial, remainder, splat(1))
    return where(x < -64, splat(0), polynomial * bitcast_to_float32(bitcast_to_uint32(shifted) << 23))


@inline
def sigmoid(x: Vector) -> Vector:
    # Clamp so that exp does not overflow; sigmoid(-80) is about 2e-35.
    return splat(1) / (exp(maximum(splat(-80), x) * -1) + 1)


@inline
def tanh(x: Vector) -> Vector:
    """Its absolute error is about 2e-7."""
    return sigmoid(x * 2) * 2 - 1
