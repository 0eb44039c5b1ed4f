"""A ForwardBatch on the device, padded to a fixed size and at fixed addresses, as a CUDA graph needs it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from toolkit_kernels.gpu.attention_plan import NUM_MERGE_FIELDS, NUM_TASK_FIELDS, SplitKVPlanner
from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.packed_buffer import PackedBufferLayout
from toolkit_kernels.interface import BLOCK_SIZE, AttentionShape, BatchLimits, ForwardBatch
from toolkit_kernels.recurrent import NUM_RECURRENT_TASK_FIELDS


class AttentionPlan(NamedTuple):
    """The result of `SplitKVPlanner.build_plan` on the device. Layers of one AttentionShape share it."""

    planner: SplitKVPlanner
    tasks: Tensor
    num_merges: Tensor
    merges: Tensor


class DeviceBatch:
    """Padding is all zeros: token 0 at position 0, with no slot and no attention task.

    Padding rows contain undefined values. They cannot affect real rows, because only attention reads across
    rows. A new DeviceBatch is all padding, so a warm-up run does not write to the KV cache.
    """

    query_ranges = None  # see reference.batch.BatchTensors

    def __init__(
        self,
        device: Device,
        num_padded_tokens: int,
        limits: BatchLimits,
        planners: Mapping[AttentionShape, SplitKVPlanner],
        buffer: Tensor | None = None,
    ) -> None:
        """Batches run one at a time, so a smaller one may share the `buffer` of a larger one."""
        self.device, self.num_padded_tokens = device, num_padded_tokens
        self.num_groups = limits.num_kv_cache_groups
        self._max_blocks_per_seq = limits.max_blocks_per_seq
        num_seqs = min(num_padded_tokens, limits.max_num_seqs)
        lengths = {
            "input_ids": num_padded_tokens,
            "positions": num_padded_tokens,
            "logits_indices": min(num_padded_tokens, limits.max_num_logits),
        }
        lengths |= {f"slot_mapping {index}": num_padded_tokens for index in range(self.num_groups)}
        for index, planner in enumerate(planners.values()):
            max_num_tasks = planner.get_max_num_tasks(num_padded_tokens, num_seqs)
            lengths[f"tasks {index}"] = max_num_tasks * NUM_TASK_FIELDS
            lengths[f"num_merges {index}"] = 1
            lengths[f"merges {index}"] = num_padded_tokens * NUM_MERGE_FIELDS
        if limits.has_recurrent_state:
            lengths["recurrent_tasks"] = num_seqs * NUM_RECURRENT_TASK_FIELDS
            lengths["sequence_indices"] = num_padded_tokens
        # Last, and as [num_seqs, num_blocks, num_groups], so that the upload ends after the entries in use.
        lengths["block_tables"] = num_seqs * limits.max_blocks_per_seq * self.num_groups
        self.layout = PackedBufferLayout(lengths)
        if buffer is None:
            buffer = torch.zeros(self.layout.num_words, dtype=torch.int32, device=device.torch_device)
        self.buffer = buffer
        views = self.layout.get_views(buffer)
        self.input_ids, self.positions = views["input_ids"], views["positions"]
        self.logits_indices, self.block_tables = views["logits_indices"], views["block_tables"]
        # Each slot plus one, so that zero means none.
        self.shifted_slots = [views[f"slot_mapping {index}"] for index in range(self.num_groups)]
        self._recurrent_tasks = views.get("recurrent_tasks")
        self.shifted_sequence_indices = views.get("sequence_indices")  # of each token, plus one
        self.attention_plans = {
            shape: AttentionPlan(planner, *(views[f"{name} {index}"] for name in AttentionPlan._fields[1:]))
            for index, (shape, planner) in enumerate(planners.items())
        }

    def upload(self, batch: ForwardBatch) -> None:
        self.layout.upload(self.device, self.build_arrays(batch), self.buffer)

    def build_arrays(self, batch: ForwardBatch) -> dict[str, np.ndarray]:
        """The contents of each slice of `layout`."""
        if len(batch.block_tables) != self.num_groups:
            raise ValueError(
                f"block_tables has {len(batch.block_tables)} groups, "
                f"but num_kv_cache_groups is {self.num_groups}."
            )
        arrays = {
            "input_ids": batch.input_ids,
            "positions": batch.positions,
            "logits_indices": batch.logits_indices,
            "block_tables": batch.block_tables.transpose(1, 2, 0),
        }
        for index in range(self.num_groups):
            arrays[f"slot_mapping {index}"] = batch.slot_mapping[index] + 1
        for index, plan in enumerate(self.attention_plans.values()):
            tasks, merges = plan.planner.build_plan(batch)
            arrays[f"tasks {index}"], arrays[f"merges {index}"] = tasks, merges
            arrays[f"num_merges {index}"] = np.array([len(merges)], np.int32)
        if batch.recurrent_tasks is not None:
            token_counts = np.diff(batch.query_start_loc)
            arrays["recurrent_tasks"] = batch.recurrent_tasks
            arrays["sequence_indices"] = np.arange(1, len(token_counts) + 1, dtype=np.int32).repeat(
                token_counts
            )
        return arrays

    def get_recurrent_tasks(self) -> Tensor:
        if self._recurrent_tasks is None:
            raise ValueError("A recurrent layer needs BatchLimits.has_recurrent_state.")
        return self._recurrent_tasks.view(-1, NUM_RECURRENT_TASK_FIELDS)

    def check_group_index(self, group_index: int) -> None:
        if not 0 <= group_index < self.num_groups:
            raise ValueError(f"group_index is {group_index}, but num_kv_cache_groups is {self.num_groups}.")

    def get_slot_mapping(self, group_index: int) -> Tensor:
        self.check_group_index(group_index)
        return self.shifted_slots[group_index] - 1

    def get_block_table(self, group_index: int) -> Tensor:
        """A row for each token, found through its attention task. Entries past its own block are 0."""
        self.check_group_index(group_index)
        tasks = next(iter(self.attention_plans.values())).tasks.view(-1, NUM_TASK_FIELDS)
        token_counts, first_tokens, table_offsets = tasks[:, 0], tasks[:, 1], tasks[:, 3]
        token_indices = torch.arange(self.num_padded_tokens, device=tasks.device)[:, None]
        in_task = (token_indices >= first_tokens) & (token_indices < first_tokens + token_counts)
        columns = torch.arange(self._max_blocks_per_seq, device=tasks.device)
        entries = (in_task * table_offsets).amax(1, keepdim=True) + columns
        # A shared buffer holds other batches' data wherever this batch's upload did not reach.
        in_use = in_task.any(1, keepdim=True) & (columns * BLOCK_SIZE <= self.positions[:, None])
        return self.block_tables[entries * in_use * self.num_groups + group_index] * in_use
