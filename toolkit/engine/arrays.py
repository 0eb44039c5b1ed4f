"""Python lists as int32 arrays, on the step's hot path."""

import struct

import numpy as np

from toolkit_kernels.arrays import Ints


def to_int32_array(values: list[int]) -> Ints:
    """A read-only array. Several times as fast as `np.array`."""
    return np.frombuffer(struct.pack(f"{len(values)}i", *values), np.int32)
