"""Numba compilation, its disk cache, and argument marshalling.

Each kernel is a separate C function, and kernels call each other through function pointers. So each is
compiled once, and only the GEMM microkernel is recompiled for another dtype.
"""

import ctypes
import hashlib
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, NamedTuple, get_origin, get_type_hints

import numba
from numba import types
from numba.core import caching, compiler_lock, event, registry, runtime

# An address in Python, and a pointer that can be indexed in compiled code.
Int32Ptr = Annotated[Any, types.CPointer(types.int32)]
Int64Ptr = Annotated[Any, types.CPointer(types.int64)]
Float32Ptr = Annotated[Any, types.CPointer(types.float32)]

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_INLINE: dict[str, Any] = {"forceinline": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}

# Decorator for a helper that is inlined into each kernel that calls it.
inline: Callable[[Callable[..., Any]], Any] = numba.njit(**_INLINE, **_OPTIONS)


def get_numba_type(annotation: Any) -> types.Type:
    """Arguments are ints, floats, pointers and named tuples of these. `list[X]` is a pointer to X."""
    if get_origin(annotation) is Annotated:
        return annotation.__metadata__[0]
    if get_origin(annotation) is list:
        return types.CPointer(get_numba_type(annotation.__args__[0]))
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    fields = get_type_hints(annotation, include_extras=True).values()
    return types.BaseTuple.from_types([get_numba_type(field) for field in fields], annotation)


def to_bytes(value: Any) -> bytes:
    """Serialize a named tuple in the layout that compiled code reads: eight bytes for each field."""
    if isinstance(value, tuple):
        return b"".join(map(to_bytes, value))
    return struct.pack("d" if isinstance(value, float) else "q", value)


class CompiledKernel(NamedTuple):
    address: int
    owner: object  # keeps the machine code alive


@cache
def compile_kernel(function: Any, variant: str = "") -> CompiledKernel:
    """Compile a Numba `cfunc`, or load it from the cache. Its annotations give the signature."""
    hints = get_type_hints(function, include_extras=True)
    signature = types.void(*(get_numba_type(hint) for name, hint in hints.items() if name != "return"))
    # Numba invalidates its cache only when the function's own file changes. It names cache files after the
    # function, so the name includes a hash of all sources.
    renamed = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    renamed.__qualname__ = f"{function.__name__}_{variant}_{_hash_sources()}"
    # This shortcut is not public API. If it fails, `cfunc` reads the same cache.
    with suppress(AttributeError, TypeError, RuntimeError, OSError):
        if kernel := _load_cached_kernel(renamed, signature):
            return kernel
    cfunc: Any
    with event.install_listener("numba:run_pass", _CompilationNotifier()):
        try:
            cfunc = numba.cfunc(signature, cache=True, **_OPTIONS)(renamed)
        except (RuntimeError, OSError):  # no cache directory is writable, or the disk is full
            cfunc = numba.cfunc(signature, **_OPTIONS)(renamed)
    return CompiledKernel(cfunc.address, cfunc)


def call_kernel(function: Any, arguments: tuple[Any, ...], *integers: int) -> None:
    """Run a kernel on this thread, without the GIL. Its first parameter points to `arguments`."""
    signature = ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_int64] * len(integers))
    signature(compile_kernel(function).address)(to_bytes(arguments), *integers)


@compiler_lock.global_compiler_lock
def _load_cached_kernel(function: FunctionType, signature: Any) -> CompiledKernel | None:
    result = caching.FunctionCache(function).load_overload(signature, _LoadingContext())
    if result is None:
        return None
    address = result.library.get_pointer_to_function(result.fndesc.llvm_cfunc_wrapper_name)
    return CompiledKernel(address, result)


class _LoadingContext:
    """Numba's CPU target context, for loading machine code only.

    Before each cache lookup Numba calls `refresh`, which imports its implementations of Python and NumPy.
    That takes 0.2 s, or more if SciPy is installed, and only the compiler needs them.
    """

    def refresh(self) -> None:
        runtime.rtsys.initialize(registry.cpu_target.target_context)  # symbols that machine code may link to

    def __getattr__(self, name: str) -> Any:
        return getattr(registry.cpu_target.target_context, name)


@cache
def _hash_sources() -> str:
    """Constants from other packages reach the kernels only as arguments, or are asserted to be equal."""
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:12]


class _CompilationNotifier(event.Listener):
    """Prints a notice at the first compiler pass, which runs only after a cache miss."""

    has_notified = False

    def on_start(self, _: event.Event) -> None:
        if not _CompilationNotifier.has_notified:
            _CompilationNotifier.has_notified = True
            print("Compiling the CPU kernels; later runs load them from a cache.", file=sys.stderr)

    def on_end(self, _: event.Event) -> None:
        pass
