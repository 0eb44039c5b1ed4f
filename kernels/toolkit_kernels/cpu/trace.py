"""A traced forward pass: its activations, the batch that it reads, and the segments that run it."""

import sys
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from toolkit_kernels.cpu.formats import (
    DTYPES,
    FP32,
    INT16,
    PANEL_WIDTH,
    QUANT_GROUP_SIZE,
    MatrixView,
    get_row_stride,
    round_up,
)
from toolkit_kernels.cpu.memory import ArenaAllocator, ByteArray
from toolkit_kernels.cpu.pool import ThreadPool
from toolkit_kernels.cpu.program import Program, Span
from toolkit_kernels.interface import BLOCK_SIZE, BatchLimits, ForwardBatch
from toolkit_kernels.recurrent import NUM_RECURRENT_TASK_FIELDS, RecurrentTask

_FieldKey = tuple[str, int | None]  # a field of ForwardBatch, and its KV cache group if it has one


@dataclass(frozen=True)
class DynamicRowCount:
    """A number of rows that each batch sets."""

    current: np.ndarray  # one int64
    max_count: int


@dataclass(eq=False)
class TracedActivations:
    trace: "ForwardTrace"
    buffer: ByteArray
    view: MatrixView
    count: DynamicRowCount

    def __post_init__(self) -> None:
        self._bytes = torch.from_numpy(self.buffer).view(-1, self.view.stride)
        self._elements = self._bytes.view(DTYPES[self.view.dtype_code])[:, : self.view.width]

    def require_fp32(self, width: int | None = None) -> MatrixView:
        """`embed`, `linear` and RoPE produce fp32. Only a linear layer accepts the other dtypes."""
        if self.view.dtype_code != FP32 or width not in (None, self.view.width):
            raise ValueError(
                f"Expected fp32 activations of width {width or self.view.width}, got {self.view}."
            )
        return self.view

    def view_rows(self, num_rows: int) -> Tensor:
        """The first rows as they are stored, sharing their memory."""
        return self._elements[:num_rows]

    def read_rows(self) -> Tensor:
        """The current batch's rows in fp32. They share the buffer's memory if it is fp32."""
        num_rows, width = int(self.count.current[0]), self.view.width
        rows = self.view_rows(num_rows).float()
        if self.view.dtype_code != INT16:
            return rows
        scales = self._bytes[:num_rows, 2 * round_up(width, PANEL_WIDTH) :].view(torch.float32)
        return rows * scales[:, torch.arange(width) // QUANT_GROUP_SIZE]


@dataclass(frozen=True)
class ReferenceSegment:
    """A PyTorch function that runs between two native segments."""

    function: Callable[..., Tensor]
    inputs: Sequence[TracedActivations]
    output: TracedActivations

    def run(self, spans: list[Span] | None) -> None:
        start = time.monotonic()
        result = self.function(*(x.read_rows() for x in self.inputs))
        self.output.read_rows().copy_(result)
        if spans is not None:
            name = getattr(getattr(self.function, "func", self.function), "__name__", "function")
            spans.append(Span(f"reference {name}", start, time.monotonic() - start, len(result)))


@dataclass(frozen=True)
class CacheWrite:
    """A point in a program after an operation that writes the KV cache or a recurrent state."""

    program: Program
    num_operations: int
    live_rows: list[ByteArray]  # [tokens, bytes] of each activation that a later operation may read


def check_range(name: str, indices: np.ndarray, end: int, start: int = 0) -> None:
    """Raise IndexError for an index outside [start, end). Compiled code has no bounds checks."""
    # On small arrays, `min` and `max` are several times slower than `argmin` and `argmax`.
    if indices.size and not start <= indices.flat[indices.argmin()] <= indices.flat[indices.argmax()] < end:
        raise IndexError(
            f"{name} has range [{indices.min()}, {indices.max()}], outside [{start}, {end - 1}]."
        )


class ForwardTrace:
    """This backend's DeviceBatch. Each field of a ForwardBatch has a fixed buffer, which `load` fills."""

    def __init__(self, pool: ThreadPool, allocator: ArenaAllocator, limits: BatchLimits) -> None:
        self.pool, self.allocator = pool, allocator
        self.program = Program(pool, allocator)  # the native segment being traced
        self._segments: list[Program | ReferenceSegment] = [self.program]
        self._num_groups = limits.num_kv_cache_groups
        self.batch = _make_empty_batch(self._num_groups)
        self.num_tokens = DynamicRowCount(np.zeros(1, np.int64), limits.max_num_batched_tokens)
        self.num_logits = DynamicRowCount(np.zeros(1, np.int64), max(1, limits.max_num_logits))
        self.num_seqs = DynamicRowCount(np.zeros(1, np.int64), limits.max_num_seqs)
        self.block_table_width = np.zeros(1, np.int64)
        sizes: dict[_FieldKey, int] = {
            ("input_ids", None): limits.max_num_batched_tokens,
            ("positions", None): limits.max_num_batched_tokens,
            ("sequence_indices", None): limits.max_num_batched_tokens,
            ("query_start_loc", None): limits.max_num_seqs + 1,
            ("logits_indices", None): limits.max_num_logits,
        }
        if limits.has_recurrent_state:
            sizes["recurrent_tasks", None] = limits.max_num_seqs * NUM_RECURRENT_TASK_FIELDS
        for group_index in range(self._num_groups):
            sizes["slot_mapping", group_index] = limits.max_num_batched_tokens
            sizes["block_tables", group_index] = limits.max_num_seqs * limits.max_blocks_per_seq
        self._fields = {key: allocator.allocate(4 * size).view(np.int32) for key, size in sizes.items()}
        self._upper_bounds: dict[_FieldKey, int] = {}
        self._num_recurrent_slots = sys.maxsize
        self._free_buffers: defaultdict[int, list[ByteArray]] = defaultdict(list)
        self._live_activations: weakref.WeakSet[TracedActivations] = weakref.WeakSet()
        self._last_write: CacheWrite | None = None
        self._pruning_point: CacheWrite | None = None

    def get_field_address(self, name: str, group_index: int | None = None, below: int | None = None) -> int:
        """With `below`, `load` checks the field's values against that bound."""
        key = name, group_index
        if group_index is not None and not 0 <= group_index < self._num_groups:
            raise ValueError(f"group_index is {group_index}, but num_kv_cache_groups is {self._num_groups}.")
        if below is not None:
            self._upper_bounds[key] = min(below, self._upper_bounds.get(key, below))
        return self.program.keep_alive(self._fields[key])

    def get_recurrent_tasks_address(self, num_slots: int) -> int:
        if ("recurrent_tasks", None) not in self._fields:
            raise ValueError("The model has a recurrent layer, but has_recurrent_state is False.")
        self._num_recurrent_slots = min(num_slots, self._num_recurrent_slots)
        return self.get_field_address("recurrent_tasks")

    def get_fp32_address(self, tensor: Tensor, width: int) -> int:
        if tensor.shape[-1] != width:
            raise ValueError(f"Expected a tensor of width {width}, got shape {tuple(tensor.shape)}.")
        return self.program.keep_alive(tensor.detach().float().contiguous().numpy())

    def allocate_table(self, num_rows: int, width: int = 1) -> int:
        """The address of a new buffer of 32-bit elements, which lives as long as the trace."""
        return self.program.keep_alive(self.allocator.allocate(4 * num_rows * width))

    def allocate_activations(self, count: DynamicRowCount, width: int, dtype_code: int) -> TracedActivations:
        """Once the model drops the result, no later operation can read it, so its buffer is reused."""
        stride = get_row_stride(width, dtype_code)
        free_buffers = self._free_buffers[count.max_count * stride]
        buffer = free_buffers.pop() if free_buffers else self.allocator.allocate(count.max_count * stride)
        view = MatrixView(self.program.keep_alive(buffer), stride, width, dtype_code)
        activations = TracedActivations(self, buffer, view, count)
        weakref.finalize(activations, free_buffers.append, buffer)
        self._live_activations.add(activations)
        return activations

    def mark_cache_write(self) -> None:
        """Record that the last operation has an effect for every token, with logits or not."""
        live_rows = [
            x.buffer.reshape(-1, x.view.stride) for x in self._live_activations if x.count is self.num_tokens
        ]
        self._last_write = CacheWrite(self.program, len(self.program), live_rows)

    def enable_row_pruning(self) -> None:
        """At the LM head: operations since the last cache write will skip the tokens without logits."""
        self._pruning_point = self._last_write

    def add_reference(
        self, function: Callable[..., Tensor], inputs: Sequence[TracedActivations]
    ) -> TracedActivations:
        """End the native segment with a PyTorch function, and start a new one."""
        width = function(*(x.read_rows() for x in inputs)).shape[1]  # the batch is empty while tracing
        output = self.allocate_activations(inputs[0].count if inputs else self.num_tokens, width, FP32)
        self.program = Program(self.pool, self.allocator)
        # The segment holds copies, since a reference to the originals would prevent reusing their buffers.
        segment = ReferenceSegment(function, [replace(x) for x in inputs], replace(output))
        self._segments += segment, self.program
        return output

    def load(self, batch: ForwardBatch) -> None:
        num_tokens, starts = len(batch.input_ids), batch.query_start_loc
        num_groups, num_seqs, table_width = batch.block_tables.shape
        if num_groups != self._num_groups:
            raise ValueError(
                f"block_tables has {num_groups} groups, but num_kv_cache_groups is {self._num_groups}."
            )
        sequence_indices = np.arange(num_seqs).repeat(starts[1:] - starts[:-1])
        if (
            not num_tokens == len(sequence_indices) == len(batch.positions)
            or batch.slot_mapping.shape != (num_groups, num_tokens)
            or starts[0]
        ):
            raise ValueError("input_ids, positions, slot_mapping and query_start_loc differ in length.")
        for key, buffer in self._fields.items():
            name, group_index = key
            values = sequence_indices if name == "sequence_indices" else getattr(batch, name)
            if name == "recurrent_tasks":
                values = self._check_recurrent_tasks(values, num_seqs, num_tokens).ravel()
            elif group_index is not None:
                values = values[group_index].ravel()
            if len(values) > len(buffer):
                raise ValueError(f"The batch has {len(values)} {name}, but the limit is {len(buffer)}.")
            if key in self._upper_bounds:
                check_range(name, values, self._upper_bounds[key])
            buffer[: len(values)] = values
        check_range("logits_indices", batch.logits_indices, num_tokens)
        if (batch.logits_indices[1:] < batch.logits_indices[:-1]).any():
            raise ValueError("logits_indices must be ascending.")
        check_range("positions", batch.positions, table_width * BLOCK_SIZE)
        self.num_tokens.current[0], self.num_logits.current[0] = num_tokens, len(batch.logits_indices)
        self.num_seqs.current[0], self.block_table_width[0] = num_seqs, table_width
        self.batch = batch

    def _check_recurrent_tasks(self, tasks: np.ndarray | None, num_seqs: int, num_tokens: int) -> np.ndarray:
        if tasks is None or tasks.shape != (num_seqs, NUM_RECURRENT_TASK_FIELDS):
            raise ValueError(f"recurrent_tasks must have a RecurrentTask for each of {num_seqs} sequences.")
        columns = dict(zip(RecurrentTask._fields, tasks.T.astype(np.int64), strict=True))
        check_range("recurrent_tasks", tasks, 2**31)
        check_range("slot", columns["slot"], self._num_recurrent_slots)
        check_range(
            "first_token + num_tokens", columns["first_token"] + columns["num_tokens"], num_tokens + 1
        )
        return tasks

    def run(self, spans: list[Span] | None) -> None:
        """With no reference operation this is one native call, or two if some tokens need no logits."""
        point, num_tokens = self._pruning_point, len(self.batch.input_ids)
        # A later reference operation may read any token's row, or the batch itself.
        if point is None or point.program is not self.program or len(self.batch.logits_indices) >= num_tokens:
            for segment in self._segments:
                segment.run(spans)
            return
        for segment in self._segments[:-1]:
            segment.run(spans)
        self.program.run(spans, end=point.num_operations)
        self._keep_logits_rows(point.live_rows)
        self.program.run(spans, start=point.num_operations)

    def _keep_logits_rows(self, live_rows: list[ByteArray]) -> None:
        """Reduce the loaded batch to the tokens that need logits."""
        indices, starts = self.batch.logits_indices, self.batch.query_start_loc
        fields = [self._fields[name, None] for name in ("input_ids", "positions", "sequence_indices")]
        arrays: list[np.ndarray] = [*live_rows, *fields]
        for rows in arrays:
            rows[: len(indices)] = rows[indices]
        self._fields["query_start_loc", None][: len(starts)] = indices.searchsorted(starts)
        self._fields["logits_indices", None][: len(indices)] = np.arange(len(indices))
        self.num_tokens.current[0] = len(indices)


def _make_empty_batch(num_groups: int) -> ForwardBatch:
    empty = np.zeros(0, np.int32)
    return ForwardBatch(
        input_ids=empty,
        positions=empty,
        slot_mapping=empty.reshape(num_groups, 0),
        query_start_loc=np.zeros(1, np.int32),
        block_tables=empty.reshape(num_groups, 0, 0),
        logits_indices=empty,
    )
