"""The number of OpenMP threads that PyTorch's operations use, for one calling thread."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Unlike `torch.set_num_threads`, this affects only the calling thread. A build without OpenMP lacks it.
_set_num_threads = getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None)


@contextmanager
def limit_openmp_threads(num_threads: int) -> Iterator[None]:
    if _set_num_threads is None:
        yield
        return
    previous_num_threads = torch.get_num_threads()  # a thread's first call also applies PyTorch's default
    try:
        _set_num_threads(num_threads)
        yield
    finally:
        _set_num_threads(previous_num_threads)
