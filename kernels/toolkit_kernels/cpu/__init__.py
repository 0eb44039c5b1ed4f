"""The Numba backend. A forward pass is one native call, on threads that do not hold the GIL."""

from toolkit_kernels.cpu.backend import NumbaKernels

__all__ = ["NumbaKernels"]
