"""A batch as the reference operations read it."""

from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from toolkit_kernels.interface import ForwardBatch
from toolkit_kernels.recurrent import NUM_RECURRENT_TASK_FIELDS


class QueryRange(NamedTuple):
    """One sequence's tokens in the batch."""

    start: int
    end: int
    seq_len: int  # its cached tokens plus these


class BatchTensors(Protocol):
    """The fields of a ForwardBatch on the device."""

    input_ids: Tensor
    positions: Tensor
    logits_indices: Tensor

    @property
    def query_ranges(self) -> list[QueryRange] | None:
        """None inside a CUDA graph, which cannot depend on host values."""

    def get_slot_mapping(self, group_index: int) -> Tensor:
        """[T], with -1 for a padding token."""

    def get_block_table(self, group_index: int) -> Tensor:
        """[S, W]; if `query_ranges` is None, it has a row for each token."""

    def get_recurrent_tasks(self) -> Tensor:
        """[S, fields of RecurrentTask]; if `query_ranges` is None, rows of zeros may follow."""


class EagerBatch:
    """BatchTensors with no padding. It copies the arrays, as tensors cannot share read-only memory."""

    def __init__(self, batch: ForwardBatch, device: torch.device) -> None:
        self.input_ids = torch.tensor(batch.input_ids, device=device)
        self.positions = torch.tensor(batch.positions, device=device)
        self.logits_indices = torch.tensor(batch.logits_indices, device=device)
        self._slot_mapping = torch.tensor(batch.slot_mapping, device=device)
        self._block_tables = torch.tensor(batch.block_tables, device=device)
        tasks = [] if batch.recurrent_tasks is None else batch.recurrent_tasks.tolist()
        self._recurrent_tasks = torch.tensor(tasks, dtype=torch.int32, device=device)
        self.query_ranges = [
            QueryRange(start, end, int(batch.positions[end - 1]) + 1)
            for start, end in pairwise(batch.query_start_loc.tolist())
        ]

    def get_slot_mapping(self, group_index: int) -> Tensor:
        return self._slot_mapping[group_index]

    def get_block_table(self, group_index: int) -> Tensor:
        return self._block_tables[group_index]

    def get_recurrent_tasks(self) -> Tensor:
        return self._recurrent_tasks.view(len(self.query_ranges), NUM_RECURRENT_TASK_FIELDS)
