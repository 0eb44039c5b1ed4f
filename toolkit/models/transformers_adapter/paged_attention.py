"""Attention over the paged KV cache, as a function of transformers' `AttentionInterface`.

A step's sequences are concatenated into one row of tokens. The model's own mask function, evaluated at each
sequence's positions, decides what a token attends to, so sliding windows and chunks need no code here.

Shapes: T tokens, B sequences in a group, Q queries and K keys of each, H query heads, G KV heads, R = H / G.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from toolkit.models.transformers_adapter.forward import ModelCaller, ModelOutput
from toolkit.models.transformers_adapter.kernel_attention import (
    KernelAttentionLayer,
    MaskFunction,
    find_attention_shape,
    find_sliding_window,
)
from toolkit.models.transformers_adapter.module_copy import copy_modules
from toolkit_kernels.interface import BLOCK_SIZE, ForwardBatch, SoftmaxOptions

if TYPE_CHECKING:
    from toolkit_kernels.cpu.eager_attention import EagerAttentionFactory

ATTENTION_NAME = "tokenglass_paged"
MAX_GROUPED_QUERIES = 16  # a sequence with more tokens in a step attends alone, without padding
MAX_GROUPED_KEYS = 2**15  # in one group, which bounds the memory of the gathered keys and values
_IGNORED_TENSOR_KEYWORDS = frozenset(("position_ids", "cache_position"))


@dataclass(frozen=True, eq=False)
class PagedMask:
    """Not a tensor, so a model that computes with its mask fails instead of giving a wrong result."""

    is_attended: MaskFunction


class SequenceGroup:
    """Sequences that attend in one call. Padding repeats a sequence's last token, so it reads no other's."""

    def __init__(self, batch: ForwardBatch, sequence_indices: Sequence[int], device: torch.device) -> None:
        indices = np.array(sequence_indices)
        starts, ends = batch.query_start_loc[indices, None], batch.query_start_loc[indices + 1, None]
        token_indices = starts + np.arange((ends - starts).max())
        is_real = token_indices < ends
        token_indices = np.minimum(token_indices, ends - 1)
        query_positions = batch.positions[token_indices]
        key_positions = np.arange(query_positions.max() + 1)
        block_indices, offsets = np.divmod(np.minimum(key_positions, query_positions[:, -1:]), BLOCK_SIZE)
        slots = batch.block_tables[0][indices[:, None], block_indices] * BLOCK_SIZE + offsets

        def to_tensor(array: np.ndarray) -> Tensor:
            return torch.tensor(array, dtype=torch.long, device=device)

        self.size, self.num_queries = token_indices.shape
        self.token_indices, self.slots = to_tensor(token_indices.ravel()), to_tensor(slots.ravel())
        self.real_rows = np.flatnonzero(is_real)
        self.real_token_indices = token_indices[is_real]
        self._query_positions = to_tensor(query_positions)[:, None, :, None]
        self._key_positions = to_tensor(key_positions)[None, None, None, :]
        self._biases: dict[tuple[PagedMask, int], Tensor] = {}

    def get_bias(self, mask: PagedMask, num_repeats: int, dtype: torch.dtype) -> Tensor:
        """[B, 1, R * Q, K]: 0 where a query attends to a key, else -inf. All layers of a step share it."""
        if (mask, num_repeats) not in self._biases:
            queries, keys = self._query_positions, self._key_positions
            zero = torch.zeros_like(keys[..., :1])
            is_attended = mask.is_attended(zero, zero, queries, keys) & (keys <= queries)
            bias = torch.where(is_attended, 0.0, -torch.inf).to(dtype)
            self._biases[mask, num_repeats] = bias.repeat(1, 1, num_repeats, 1)
        return self._biases[mask, num_repeats]


class TorchAttentionLayer(NamedTuple):
    """The KV cache of a layer that attends in PyTorch. Each tensor is [slots, G, head dimension]."""

    keys: Tensor
    values: Tensor

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        with torch.inference_mode():
            for tensor in self:
                blocks = tensor.unflatten(0, (-1, BLOCK_SIZE))
                blocks[list(targets)] = blocks[list(sources)]


@dataclass
class PagedKVCache:
    """The first forward pass adds a layer for each call of attention: on `kernel_factory`, if it can be."""

    num_blocks: int
    kernel_factory: "EagerAttentionFactory | None" = None
    layers: list[KernelAttentionLayer | TorchAttentionLayer] = field(default_factory=list)
    bytes_per_token: int = 0

    def add_layer(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: PagedMask, softmax: SoftmaxOptions
    ) -> None:
        self.bytes_per_token += keys[0].nbytes + values[0].nbytes
        if (
            (factory := self.kernel_factory)
            and (shape := find_attention_shape(queries, keys, values))
            and (window := find_sliding_window(mask.is_attended, factory.max_positions))
        ):
            self.layers.append(KernelAttentionLayer(factory, self.num_blocks, shape, window, softmax))
        else:
            tensors = (x.new_empty(self.num_blocks * BLOCK_SIZE, *x.shape[1:]) for x in (keys, values))
            self.layers.append(TorchAttentionLayer(*tensors))

    def copy_blocks(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        for layer in self.layers:
            layer.copy_blocks(sources, targets)


class AttentionStep:
    """The attention of one forward pass."""

    def __init__(self, batch: ForwardBatch, cache: PagedKVCache, device: torch.device) -> None:
        self._batch, self._cache, self._device, self._num_calls = batch, cache, device, 0
        if cache.kernel_factory:
            cache.kernel_factory.load_batch(batch)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, mask: PagedMask, softmax: SoftmaxOptions
    ) -> Tensor:
        """From [1, heads, T, head dimension] to [1, T, H, head dimension]."""
        queries, keys, values = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
        if self._num_calls == len(self._cache.layers):
            self._cache.add_layer(queries, keys, values, mask, softmax)
        layer = self._cache.layers[self._num_calls]
        self._num_calls += 1
        if isinstance(layer, KernelAttentionLayer):
            return layer.attend(queries, keys, values)[None]
        slots, groups, output_rows = self._torch_layout
        layer.keys.index_copy_(0, slots, keys)
        layer.values.index_copy_(0, slots, values)
        if queries.is_cpu:  # most CPUs have no 16-bit matrix instructions
            queries = queries.float()
        if output_rows is None:
            output = _attend_group(groups[0], queries, layer, mask, softmax)
        else:
            outputs = [
                _attend_group(group, queries[group.token_indices], layer, mask, softmax) for group in groups
            ]
            output = torch.cat(outputs).index_select(0, output_rows)
        return output[None].to(query.dtype)

    @cached_property
    def _torch_layout(self) -> tuple[Tensor, list[SequenceGroup], Tensor | None]:
        """Each token's slot, the groups, and each token's row among the groups' outputs.

        The rows are None if one group has all tokens in order, unpadded.
        """
        batch, device = self._batch, self._device
        groups = [SequenceGroup(batch, indices, device) for indices in _group_sequences(batch)]
        rows, offset = np.empty(len(batch.input_ids), np.int64), 0
        for group in groups:
            rows[group.real_token_indices] = offset + group.real_rows
            offset += len(group.token_indices)
        is_identity = len(groups) == 1 and offset == len(rows)
        slots = torch.tensor(batch.slot_mapping[0], dtype=torch.long, device=device)
        return slots, groups, None if is_identity else torch.tensor(rows, device=device)


def _group_sequences(batch: ForwardBatch) -> list[list[int]]:
    """A group's query counts are similar, and its key counts differ by at most a factor of two."""
    query_counts = np.diff(batch.query_start_loc).tolist()
    key_counts = (batch.positions[batch.query_start_loc[1:] - 1] + 1).tolist()
    groups, indices_by_size = [], defaultdict(list)
    for index, (num_queries, num_keys) in enumerate(zip(query_counts, key_counts, strict=True)):
        if num_queries > MAX_GROUPED_QUERIES:
            groups.append([index])
        else:
            indices_by_size[num_queries > 2, max(num_keys, 2 * BLOCK_SIZE).bit_length()].append(index)
    for (_, key_bits), indices in indices_by_size.items():
        size = max(1, MAX_GROUPED_KEYS >> key_bits)
        groups += [indices[start : start + size] for start in range(0, len(indices), size)]
    return groups


def _attend_group(
    group: SequenceGroup,
    queries: Tensor,
    layer: TorchAttentionLayer,
    mask: PagedMask,
    softmax: SoftmaxOptions,
) -> Tensor:
    """From [B * Q, H, head dimension] to the same rows. The R heads of a KV head attend as R * Q queries."""
    num_heads, num_kv_heads = queries.shape[1], layer.keys.shape[1]
    scale, softcap, sinks = softmax.scale, softmax.soft_cap, softmax.sinks
    assert scale is not None
    size, num_queries, num_repeats = group.size, group.num_queries, num_heads // num_kv_heads
    k, v = (
        cache.index_select(0, group.slots).to(queries.dtype).unflatten(0, (size, -1)).transpose(1, 2)
        for cache in layer
    )
    q = queries.unflatten(0, (size, -1)).transpose(1, 2).reshape(size, num_kv_heads, -1, queries.shape[2])
    bias = group.get_bias(mask, num_repeats, q.dtype)
    if softcap is None and sinks is None:
        output = F.scaled_dot_product_attention(q, k, v, bias, scale=scale)
    else:
        scores = (q @ k.mT).float() * scale
        scores = (scores if softcap is None else torch.tanh(scores / softcap) * softcap) + bias
        log_sum = scores.logsumexp(-1, keepdim=True)
        if sinks is not None:
            sink_scores = sinks.float().view(num_kv_heads, -1, 1).repeat_interleave(num_queries, dim=1)
            log_sum = torch.logaddexp(log_sum, sink_scores)
        output = (scores - log_sum).exp().to(v.dtype) @ v
    return output.reshape(size, num_heads, num_queries, -1).transpose(1, 2).flatten(0, 1).contiguous()


_current_step: ContextVar[AttentionStep] = ContextVar("attention_step")


def _create_mask(mask_function: Callable[..., Tensor], use_vmap: bool = False, **_: Any) -> PagedMask:
    if use_vmap:
        raise NotImplementedError("The model's mask has an overlay, which may depend on the batch's layout.")
    return PagedMask(mask_function)


def _compute_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, PagedMask):
        raise NotImplementedError("The model does not build its mask with AttentionMaskInterface.")
    for name, argument in kwargs.items():
        if isinstance(argument, Tensor) and name not in _IGNORED_TENSOR_KEYWORDS:
            raise NotImplementedError(f"The model's attention takes the tensor {name}.")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    softmax = SoftmaxOptions(scale, softcap, s_aux)
    return _current_step.get().attend(query, key, value, attention_mask, softmax), None


class PagedModel:
    """A copy of a model whose attention layers read and write a `PagedKVCache`."""

    def __init__(self, model: PreTrainedModel) -> None:
        AttentionInterface.register(ATTENTION_NAME, _compute_attention)
        AttentionMaskInterface.register(ATTENTION_NAME, _create_mask)
        self._caller = ModelCaller(copy_modules(model, ATTENTION_NAME))

    def run_batch(self, batch: ForwardBatch, cache: PagedKVCache, output_hidden_states: bool) -> ModelOutput:
        device = self._caller.device
        input_ids, positions = (
            torch.tensor(array, dtype=torch.long, device=device)[None]
            for array in (batch.input_ids, batch.positions)
        )
        token = _current_step.set(AttentionStep(batch, cache, device))
        try:
            return self._caller.run_forward(
                input_ids,
                batch.logits_indices.tolist(),
                position_ids=positions,
                # Without a mask, transformers would infer sequence boundaries from the positions.
                attention_mask=torch.ones_like(input_ids),
                output_hidden_states=output_hidden_states,
            )
        finally:
            _current_step.reset(token)
