"""Packs arrays of 32-bit values into one buffer, so that one host-to-device copy transfers all of them."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from toolkit_kernels.gpu.device import Device


def align_num_words(num_words: int) -> int:
    """Round up to 16 bytes. Triton recompiles a kernel when that alignment of a pointer changes."""
    return num_words + -num_words % 4


class PackedBufferLayout:
    def __init__(self, lengths: Mapping[str, int]) -> None:
        self.slices: dict[str, slice] = {}
        self.num_words = 0
        for name, length in lengths.items():
            self.slices[name] = slice(self.num_words, self.num_words + length)
            self.num_words += align_num_words(length)

    def get_views(self, buffer: Tensor) -> dict[str, Tensor]:
        return {name: buffer[array_slice] for name, array_slice in self.slices.items()}

    def count_used_words(self, arrays: Mapping[str, np.ndarray]) -> int:
        """Short arrays are zero-padded, except the last, at whose end a copy stops."""
        last_name = next(reversed(self.slices))
        return self.slices[last_name].start + arrays[last_name].size

    def pack(self, arrays: Mapping[str, np.ndarray], host_words: np.ndarray) -> None:
        host_words[:] = 0
        for name, array_slice in self.slices.items():
            values = arrays[name].ravel()
            host_words[array_slice][: len(values)] = values.view(np.int32)

    def upload(self, device: Device, arrays: Mapping[str, np.ndarray], buffer: Tensor) -> None:
        """Start the copy."""
        host_buffer = device.allocate_pinned_buffer(self.count_used_words(arrays))
        self.pack(arrays, host_buffer.numpy())
        buffer[: len(host_buffer)].copy_(host_buffer, non_blocking=True)
