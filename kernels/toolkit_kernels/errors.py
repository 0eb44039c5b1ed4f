"""The errors of the kernel backends."""


class KernelCheckError(RuntimeError):
    """A kernel gives wrong results on this device, and no fallback is correct."""
