"""The Triton backend, for NVIDIA GPUs. With TRITON_INTERPRET=1 it runs on CPU tensors instead."""

from toolkit_kernels.gpu.backend import TritonKernels

__all__ = ["TritonKernels"]
