"""Partitions a batch's attention into tasks of similar size, on the host.

A CUDA graph's grid is fixed, so the partition is an input of the kernel. A task is one query tile of a
sequence and one split of the keys that it attends to. Prefill has many query tiles. Decode at a small batch
size has few, so their keys are split (split-KV, as in Flash-Decoding) until every SM is occupied.

Where the splits fall changes the order of the additions. For batch invariance, keys are therefore divided
into segments at fixed positions. Each segment gives a partial output, and these are merged in order: in
registers if the tile has one task, and otherwise by a second kernel, with the same instructions.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from toolkit_kernels.arrays import Ints
from toolkit_kernels.gpu.attention_config import AttentionConfig, select_attention_config
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.interface import AttentionShape, ForwardBatch

# num_tokens, first_token, first_position, block table offset, split_index, num_splits, first partial row
NUM_TASK_FIELDS = 7
NUM_MERGE_FIELDS = 5  # token, position, first partial row, the stride of its rows, num_partials
WARPS_PER_SM = 8  # at up to 255 registers for each thread
MAX_KV_SPLITS = 32
MIN_SPLIT_SIZE = 128  # with fewer keys, merging costs more than splitting saves
SEGMENT_SIZE = 512  # a multiple of every block_n
MAX_SEGMENT_ROWS = 4096  # partial outputs of segments; a tile whose rows do not fit is not split


@dataclass(frozen=True)
class SplitKVPlanner:
    config: AttentionConfig
    max_extra_splits: int  # the number of tasks that occupies every SM; splitting adds at most this many
    segment_size: int | None = None  # only for batch invariance

    @classmethod
    def create(
        cls,
        num_tokens: int,
        shape: AttentionShape,
        dtype: torch.dtype,
        num_sms: int,
        capability: int = 90,
        settings: KernelSettings | None = None,
    ) -> Self:
        settings = settings or KernelSettings()
        config = select_attention_config(num_tokens, shape, dtype, capability, settings)
        return cls(
            config,
            max(1, WARPS_PER_SM // config.num_warps * num_sms // shape.num_kv_heads),
            SEGMENT_SIZE if settings.batch_invariant else None,
        )

    def get_max_num_tasks(self, num_tokens: int, num_seqs: int) -> int:
        return min(num_tokens, num_tokens // self.config.query_tile_size + num_seqs) + self.max_extra_splits

    @property
    def max_partial_rows(self) -> int:
        """Without segments each split task has a row for each token, and under 2 * max_extra_splits exist."""
        if self.segment_size:
            return MAX_SEGMENT_ROWS
        return 2 * self.max_extra_splits * self.config.query_tile_size

    def build_plan(self, batch: ForwardBatch) -> tuple[Ints, Ints]:
        """The tasks, longest first to balance the load, and the merges of the tokens with several splits."""
        tile_size = self.config.query_tile_size
        # One entry for each query tile.
        seq_indices, tile_offsets = expand_counts(-(-np.diff(batch.query_start_loc) // tile_size))
        first_tokens = batch.query_start_loc[seq_indices] + tile_offsets * tile_size
        num_tokens = np.minimum(batch.query_start_loc[seq_indices + 1] - first_tokens, tile_size)
        first_positions = batch.positions[first_tokens]
        kv_lengths = first_positions + num_tokens
        split_size = max(
            self.segment_size or MIN_SPLIT_SIZE, -(-int(kv_lengths.sum()) // self.max_extra_splits)
        )
        num_splits = np.minimum(-(-kv_lengths // split_size), MAX_KV_SPLITS)
        num_partials = -(-kv_lengths // self.segment_size) if self.segment_size else num_splits
        num_rows = (num_splits > 1) * num_partials * num_tokens
        end_rows = num_rows.cumsum()
        num_splits[end_rows > self.max_partial_rows] = 1
        first_rows = end_rows - num_rows

        # One entry for each task.
        order = np.argsort(-kv_lengths)
        ranks, split_indices = expand_counts(num_splits[order])
        table_offsets = seq_indices * batch.block_tables.shape[2]
        fields = [
            num_tokens,
            first_tokens,
            first_positions,
            table_offsets,
            num_splits,
            num_splits,
            first_rows,
        ]
        tasks = np.array(fields, np.int32).T[order[ranks]]
        tasks[:, 4] = split_indices

        # One entry for each token of a split tile.
        tiles, token_offsets = expand_counts((num_splits > 1) * num_tokens)
        merges = [
            first_tokens[tiles] + token_offsets,
            first_positions[tiles] + token_offsets,
            first_rows[tiles] + token_offsets,
            num_tokens[tiles],
            num_partials[tiles],
        ]
        return tasks, np.array(merges, np.int32).T


def expand_counts(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with j < counts[i]: [2, 1] gives [0, 0, 1] and [0, 1, 0]."""
    indices = np.arange(len(counts)).repeat(counts)
    return indices, np.arange(len(indices)) - (counts.cumsum() - counts)[indices]
