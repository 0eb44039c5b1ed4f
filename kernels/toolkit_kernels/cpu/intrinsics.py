"""Intrinsics that Numba lacks: pointer casts, indirect calls and atomics."""

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types

from toolkit_kernels.cpu import emit
from toolkit_kernels.cpu.emit import I32, I64

intrinsic: Any = extending.intrinsic  # type checkers would expect callers to pass Numba's typing context


def declare_libc_function(name: str, *parameters: types.Type) -> Any:
    return types.ExternalFunction(name, types.int32(*parameters))


def define_intrinsic(return_type: types.Type, *parameters: types.Type) -> Callable[[Callable[..., Any]], Any]:
    """Decorator that makes `emit_ir(builder, *arguments)` callable from compiled code."""

    def decorate(emit_ir: Callable[..., Any]) -> Any:
        def lower(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> Any:
            argument_types = signature.args[0]
            arguments = [
                context.cast(builder, builder.extract_value(packed[0], i), argument_types[i], parameter_type)
                for i, parameter_type in enumerate(parameters)
            ]
            value = emit_ir(builder, *arguments)
            return context.get_dummy_value() if return_type == types.void else value

        def typer(_: Any, *arguments: Any) -> Any:
            if len(arguments) != len(parameters):
                return None
            return return_type(types.StarArgTuple.from_types(arguments)), lower

        typer.__name__ = emit_ir.__name__
        return intrinsic(typer)

    return decorate


def _define_pointer_cast(element: types.Type, llvm_type: ir.Type) -> Any:
    return define_intrinsic(types.CPointer(element), types.int64)(
        lambda builder, address: builder.inttoptr(address, llvm_type.as_pointer())
    )


as_float32_ptr = _define_pointer_cast(types.float32, emit.F32)
as_uint32_ptr = _define_pointer_cast(types.uint32, I32)
as_uint16_ptr = _define_pointer_cast(types.uint16, emit.I16)
as_uint8_ptr = _define_pointer_cast(types.uint8, emit.I8)


@intrinsic
def call_function_ptr(_: Any, address: Any, *arguments: Any) -> Any:
    """Call the C function at `address` with int64 arguments."""

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, llvm_arguments: Any) -> Any:
        values = [
            context.cast(builder, builder.extract_value(llvm_arguments[1], i), argument, types.int64)
            for i, argument in enumerate(signature.args[1])
        ]
        function_type = ir.FunctionType(ir.VoidType(), [I64] * len(values))
        builder.call(builder.inttoptr(llvm_arguments[0], function_type.as_pointer()), values)
        return context.get_dummy_value()

    return types.void(types.int64, types.StarArgTuple.from_types(arguments)), lower


@define_intrinsic(types.int64, types.int64)
def atomic_load(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.inttoptr(address, I64.as_pointer()), "acquire", 8)


@define_intrinsic(types.void, types.int64, types.int64)
def atomic_store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, builder.inttoptr(address, I64.as_pointer()), "release", 8)


@define_intrinsic(types.int64, types.int64, types.int64)
def atomic_add(builder: ir.IRBuilder, address: ir.Value, amount: ir.Value) -> ir.Value:
    """Returns the previous value."""
    return builder.atomic_rmw("add", builder.inttoptr(address, I64.as_pointer()), amount, "acq_rel")


@intrinsic
def pause(_: Any) -> Any:
    """Emit the CPU's spin-loop hint."""

    def lower(context: Any, builder: ir.IRBuilder, *_: Any) -> Any:
        if platform.machine() == "x86_64":
            emit.call_intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())
        else:
            emit.call_intrinsic(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))
        return context.get_dummy_value()

    return types.void(), lower
