"""Running a model in steps over paged KV caches, as the engine does."""

from dataclasses import fields

import numpy as np
import torch

from toolkit.models import get_kv_cache_groups
from toolkit_kernels.interface import BLOCK_SIZE, BatchLimits, ForwardBatch

OPERATIONS = (
    "embed",
    "fused_add_rms_norm",
    "linear",
    "apply_rope_and_store_kv",
    "paged_attention",
    "silu_and_mul",
    "compute_logits",
)


def remove_operations(backend_class, *names):
    """A copy of a backend's class that does not define these methods."""
    assert set(names) <= set(vars(backend_class))
    members = {name: value for name, value in vars(backend_class).items() if name not in names}
    del members["__abstractmethods__"], members["_abc_impl"]
    return type(backend_class)(backend_class.__name__, backend_class.__bases__, members)


def fill_with_nan(cache):
    if isinstance(cache, torch.Tensor):
        cache.fill_(torch.nan)
    else:
        cache.buffer[:] = 0xFF


class PagedRunner:
    """Block 0 holds NaN, as does every unwritten slot. Groups differ in their block ids and pool sizes."""

    def __init__(self, model, sequences, max_num_tokens):
        self.sequences, self.groups = sequences, get_kv_cache_groups(model.config)
        self.num_computed = [0] * len(sequences)
        self.num_freed_entries = 0
        width = -(-max(map(len, sequences)) // BLOCK_SIZE)
        num_used = len(sequences) * width
        pool_sizes = [1 + num_used * (1 + index) for index in range(len(self.groups))]
        block_ids = [
            np.random.default_rng(size).permutation(range(size - num_used, size)) for size in pool_sizes
        ]
        self.block_tables = np.int32(block_ids).reshape(len(self.groups), len(sequences), width)
        self.caches = model.allocate_kv_caches(pool_sizes)
        self.recurrent_state = model.allocate_recurrent_state(len(sequences) + 1)
        self.state_positions = np.zeros(len(sequences), np.int32)
        for cache in self.recurrent_state.caches.values() if self.recurrent_state else ():
            fill_with_nan(cache.states)
            fill_with_nan(cache.inputs)
        for group_caches in self.caches:
            for cache in group_caches:
                fill_with_nan(cache)
        limits = BatchLimits(
            max_num_tokens,
            len(sequences),
            max_num_tokens,
            width,
            len(self.groups),
            bool(self.recurrent_state),
        )
        self.forward = model.kernels.capture_forward(lambda batch: model.forward(batch, self.caches), limits)

    def build_batch(self, token_counts):
        """The next tokens of each sequence, in read-only arrays."""
        for table, group in zip(self.block_tables, self.groups, strict=True):
            if window := group.spec.sliding_window:
                for row, start in zip(table, self.num_computed, strict=True):
                    row[: max(0, start + 1 - window) // BLOCK_SIZE] = 0
        self.num_freed_entries = (self.block_tables == 0).sum()
        sequence_indices = np.arange(len(token_counts)).repeat(token_counts)
        starts, self.num_computed = self.num_computed, np.add(self.num_computed, token_counts)
        positions = np.concatenate(list(map(np.arange, starts, self.num_computed)))
        arrays = (
            [
                self.sequences[sequence_index][position]
                for sequence_index, position in zip(sequence_indices, positions, strict=True)
            ],
            positions,
            self.block_tables[:, sequence_indices, positions // BLOCK_SIZE] * BLOCK_SIZE
            + positions % BLOCK_SIZE,
            np.cumsum([0, *token_counts]),
            self.block_tables[:, :, : positions.max() // BLOCK_SIZE + 1],
            np.arange(len(positions)),
        )
        if self.recurrent_state:
            # The state lags by up to two tokens, which the next step replays.
            counts, slots = np.int32(token_counts), np.arange(len(token_counts), 0, -1)
            committed = np.maximum(self.state_positions, self.num_computed - 2)
            columns = counts, arrays[3][:-1], starts, slots, self.state_positions, committed
            arrays, self.state_positions = (*arrays, np.stack(columns, axis=1)), committed
        batch = ForwardBatch(*(np.array(array, np.int32, order="C") for array in arrays))
        for field in fields(batch)[: len(arrays)]:
            getattr(batch, field.name).flags.writeable = False
        return batch

    def run_steps(self, steps):
        """Each sequence's logits, concatenated. A step is a token count for each sequence."""
        chunks = [
            self.forward(self.build_batch(counts)).float().cpu().clone().split(counts) for counts in steps
        ]
        return torch.cat(
            [chunk for sequence_chunks in zip(*chunks, strict=True) for chunk in sequence_chunks]
        )
