"""The roofline's memory bandwidth and peak FLOP/s, measured on the backend's thread pool."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from toolkit_kernels.cpu.backend import NumbaKernels
from toolkit_kernels.cpu.formats import DTYPES, PANEL_WIDTH, get_row_stride
from toolkit_kernels.cpu.intrinsics import call_function_ptr
from toolkit_kernels.cpu.isa import get_microkernel_config
from toolkit_kernels.cpu.memory import get_address
from toolkit_kernels.cpu.microkernel import GemmMicrokernel, get_microkernel
from toolkit_kernels.cpu.program import Program, Span
from toolkit_kernels.cpu.vectors import LANES, load, splat, store

_CHUNK_BYTES = 300 << 10  # read by one task
_PANEL_BYTES, _NUM_REPEATS = 16 << 10, 200  # a task's GEMM operands fit in the L1 cache


def read_bandwidth(kernels: NumbaKernels, size: int = 1 << 30) -> float:
    """Read bandwidth in bytes/s over `size` bytes, which should far exceed the CPU caches."""
    num_chunks = max(1, size // _CHUNK_BYTES)
    buffer = kernels.allocator.allocate(num_chunks * _CHUNK_BYTES)
    buffer[:] = 1  # unwritten pages would all map to the zero page
    arguments = _ReadArgs(get_address(buffer), len(buffer) // 4)
    return len(buffer) / _measure_min_seconds(kernels, _read_streams, arguments, num_chunks, 4 * LANES)


def matmul_rate(kernels: NumbaKernels) -> float:
    """The microkernel's FLOP/s, with operands in the L1 cache and no upcast."""
    dtype_code = kernels.activation_dtype_code
    num_rows, num_tasks = 2 * get_microkernel_config(kernels.tile, dtype_code).max_rows, 64 * kernels.threads
    k = _PANEL_BYTES // (PANEL_WIDTH * DTYPES[dtype_code].itemsize)
    zeros = kernels.allocator.allocate(2 * _PANEL_BYTES)  # oversized, to hold the scales
    stride = get_row_stride(k, dtype_code)
    arguments = _GemmLoopArgs(
        get_microkernel(kernels.tile, dtype_code), get_address(zeros), stride, num_rows, k
    )
    seconds = _measure_min_seconds(kernels, _run_gemm_loop, arguments, num_tasks, 4 * PANEL_WIDTH * num_rows)
    return 2 * num_rows * PANEL_WIDTH * k * _NUM_REPEATS * num_tasks / seconds


def _measure_min_seconds(
    kernels: NumbaKernels, kernel: Callable[..., None], arguments: Any, num_tasks: int, scratch_bytes: int
) -> float:
    program = Program(kernels.pool, kernels.allocator)
    program.add_operation(kernel, arguments, np.array([num_tasks], np.int64), 1, scratch_bytes=scratch_bytes)
    spans: list[Span] = []
    for _ in range(5):
        program.run(spans)
    return min(span.seconds for span in spans)


class _ReadArgs(NamedTuple):
    buffer: int
    stream_stride: int


def _read_streams(
    args_ptr: list[_ReadArgs], row_start: int, row_end: int, partition: int, scratch: int
) -> None:
    """Read four sequential streams. Fewer are slower, and more are no faster."""
    (buffer, stream_stride), accumulator = args_ptr[0], splat(0)
    a, b, c, d = buffer, buffer + stream_stride, buffer + 2 * stream_stride, buffer + 3 * stream_stride
    for i in range(row_start * _CHUNK_BYTES // 16, row_end * _CHUNK_BYTES // 16, LANES):
        accumulator = accumulator + (load(a, i) + load(b, i) + load(c, i) + load(d, i))
    store(scratch, 0, accumulator)


class _GemmLoopArgs(NamedTuple):
    microkernel: GemmMicrokernel
    zeros: int
    stride: int
    num_rows: int
    k: int


def _run_gemm_loop(
    args_ptr: list[_GemmLoopArgs], row_start: int, row_end: int, partition: int, scratch: int
) -> None:
    microkernel, zeros, stride, num_rows, k = args_ptr[0]
    # Scales precede each strip.
    panel, strip_stride = zeros + 4 * PANEL_WIDTH, _PANEL_BYTES * microkernel.strip_width // PANEL_WIDTH
    for _ in range(_NUM_REPEATS):
        call_function_ptr(
            microkernel.function, zeros, stride, num_rows, panel, strip_stride, microkernel.strip_width, k,
            zeros, 0, scratch, 4 * PANEL_WIDTH, panel,
        )  # fmt: skip
