"""Each operation in plain PyTorch: the definition that the Triton and Numba kernels are tested against."""

from toolkit_kernels.reference.backend import TorchKernels

__all__ = ["TorchKernels"]
