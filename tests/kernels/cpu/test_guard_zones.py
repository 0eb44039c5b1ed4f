"""Compiled code has no bounds checks, so these tests put a guard page next to each buffer."""

import ctypes
import mmap
from dataclasses import fields, replace
from itertools import product

import numpy as np
import torch

from tests.kernels.cpu.operation_cases import CASES, SEQ_LEN, CaseRunner
from tests.kernels.cpu.toy import (
    BLOCKS_PER_SEQ,
    NUM_SEQS,
    TOY_CONFIGS,
    ToyModel,
    make_greedy_metadata,
    make_random_metadata,
    run_python,
)
from toolkit_kernels.cpu import NumbaKernels, backend, host, lm_head
from toolkit_kernels.cpu.formats import round_up
from toolkit_kernels.cpu.memory import get_address
from toolkit_kernels.interface import BLOCK_SIZE
from toolkit_kernels.sampling import SamplingMetadata


class GuardPageAllocator:
    def __init__(self, side):
        self.side = side

    def allocate(self, size):
        page, aligned_size = mmap.PAGESIZE, round_up(size, mmap.PAGESIZE)
        region = np.frombuffer(mmap.mmap(-1, aligned_size + 2 * page), np.uint8)
        for guard in (get_address(region), get_address(region) + page + aligned_size):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
        start = page if self.side == "before" else page + aligned_size - size
        return region[start : start + size]

    def copy(self, array):
        guarded = self.allocate(array.nbytes).view(array.dtype).reshape(array.shape)
        guarded[:] = array
        return guarded

    def copy_tensor(self, source):
        return torch.from_numpy(self.copy(source.numpy()))


def run_with_guard_pages():
    backend.MIN_INT12_WEIGHTS = 9000  # so that the toy models have matrices of both layouts
    lm_head.MIN_SKETCH_WEIGHTS = lm_head.MIN_SKETCH_FEATURES = lm_head.NUM_SAMPLES_BEFORE_SKETCH = 0
    lm_head.MAX_LAZY_FRACTION = 100
    settings = [(dtype, {}) for dtype in (torch.bfloat16, torch.float16, torch.float32)]
    settings += [(torch.bfloat16, {"tile": tile}) for tile in ("emulated", *host.get_native_isas()[1:])]
    settings += [(torch.bfloat16, {"quantization": "int8"})]
    for side, (dtype, options) in product(("before", "after"), settings):
        kernels = NumbaKernels(dtype, 1, **options)  # with one thread, scratch is a whole buffer
        allocator = kernels.allocator = GuardPageAllocator(side)
        for config in TOY_CONFIGS.values():
            toy = ToyModel(kernels, config, copy_tensor=allocator.copy_tensor)
            toy.block_table[0, :2] = 0, NUM_SEQS * BLOCKS_PER_SEQ - 1
            toy.block_table[0, 2:] = np.arange(1, BLOCKS_PER_SEQ - 1)
            toy.token_ids[0, :2] = 0, config.vocab_size - 1
            assert toy.run_step((0, 0, BLOCKS_PER_SEQ * BLOCK_SIZE)).isfinite().all()  # fills every buffer
            assert toy.run_step((0, 33, 34), (1, 0, 5), (2, 0, 1), (3, 0, 2)).isfinite().all()
            batch = replace(toy.build_batch((0, 0, 600), (1, 0, 5)), logits_indices=np.int32([0, 599, 604]))
            assert toy.replay(batch).isfinite().all()
            for bitmask_index in (-1, 2):  # from the sketch, and from the allowed panels
                metadata = make_greedy_metadata(config.vocab_size, lm_head.MAX_LAZY_ROWS)
                metadata.bitmask_indices[:] = bitmask_index
                metadata.grammar_bitmask = allocator.copy(metadata.grammar_bitmask)
                logits = toy.replay.run_layers(toy.build_batch((0, 0, lm_head.MAX_LAZY_ROWS)))
                assert (logits.sample(metadata).token_ids >= 0).all()
        for case in CASES.values() if dtype != torch.float16 and "tile" not in options else ():
            runner = CaseRunner(kernels, case, allocator.copy_tensor)
            assert runner.run_step((2, 0, SEQ_LEN)).isfinite().all()
            assert runner.run_step((0, 0, 1), (1, 0, 5)).isfinite().all()
            assert runner.run_step((0, 1, 2)).isfinite().all()
        for vocab_size in (1, 17, 64, 131):
            metadata = make_random_metadata(60, 3, vocab_size)
            metadata = SamplingMetadata(
                *(allocator.copy(getattr(metadata, field.name)) for field in fields(SamplingMetadata))
            )
            assert (
                kernels.sample(allocator.copy_tensor(torch.zeros(3, vocab_size)), metadata).result().token_ids
                >= 0
            ).any()


def test_no_kernel_accesses_memory_out_of_bounds():
    # In a subprocess, so that a segmentation fault fails only this test.
    run_python("from tests.kernels.cpu.test_guard_zones import run_with_guard_pages as run; run()")
