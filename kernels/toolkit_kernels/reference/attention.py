"""Paged attention in PyTorch: one sequence at a time, or with static shapes for a CUDA graph.

Freed and unwritten slots may hold NaN, which an attention weight of zero would not cancel. So a masked key
is read from the nearest slot that is valid.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit_kernels.interface import BLOCK_SIZE, AttentionShape, SoftmaxOptions
from toolkit_kernels.reference.batch import BatchTensors

ReadKV = Callable[[Tensor], tuple[Tensor, Tensor]]  # from slots [...] to keys and values [..., G, D]

MAX_GATHERED_ELEMENTS = 2**26  # of keys in one iteration of the static form


def paged_attention(
    batch: BatchTensors,
    queries: Tensor,
    shape: AttentionShape,
    read_kv: ReadKV,
    sliding_window: int | None,
    group_index: int,
    softmax: SoftmaxOptions | None = None,
) -> Tensor:
    """[T, H * D] to the same shape."""
    block_table, softmax = batch.get_block_table(group_index), softmax or SoftmaxOptions()
    if batch.query_ranges is None:
        return _attend_with_static_shapes(
            queries, batch.positions, block_table, shape, read_kv, sliding_window, softmax
        )
    output = torch.empty_like(queries)
    for block_ids, (start, end, seq_len) in zip(block_table, batch.query_ranges, strict=True):
        window = sliding_window or seq_len
        key_positions = torch.arange(seq_len, device=queries.device)
        valid_positions = key_positions.clamp(min=seq_len - (end - start) + 1 - window)
        slots = _get_slots(block_ids, valid_positions)
        k, v = (x.to(queries.dtype).transpose(0, 1) for x in read_kv(slots))
        q = queries[start:end].unflatten(1, (shape.num_heads, shape.head_dim)).transpose(0, 1)
        distance = key_positions[start - end :, None] - key_positions
        mask = (distance >= 0) & (distance < window)
        output[start:end] = _attend(q, k, v, mask, softmax).transpose(0, 1).flatten(1)
    return output


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, softmax: SoftmaxOptions) -> Tensor:
    """q is [H, tokens, D], and k and v are [G, keys, D]."""
    if softmax.soft_cap is None and softmax.sinks is None:
        return F.scaled_dot_product_attention(
            q[None], k[None], v[None], mask, scale=softmax.scale, enable_gqa=True
        )[0]
    products = q.float().unflatten(0, (len(k), -1)) @ k.float()[:, None].mT
    scores = _compute_scores(products, q.shape[-1], softmax).masked_fill(~mask, -torch.inf)
    log_sum = scores.logsumexp(-1, keepdim=True)
    if softmax.sinks is not None:
        log_sum = log_sum.logaddexp(softmax.sinks.view(len(k), -1, 1, 1))
    return ((scores - log_sum).exp() @ v.float()[:, None]).flatten(0, 1)


def _compute_scores(products: Tensor, head_dim: int, softmax: SoftmaxOptions) -> Tensor:
    scores = products * (head_dim**-0.5 if softmax.scale is None else softmax.scale)
    return scores if softmax.soft_cap is None else softmax.soft_cap * (scores / softmax.soft_cap).tanh()


def _attend_with_static_shapes(
    queries: Tensor,
    positions: Tensor,
    block_table: Tensor,
    shape: AttentionShape,
    read_kv: ReadKV,
    sliding_window: int | None,
    softmax: SoftmaxOptions,
) -> Tensor:
    """An online softmax over each token's longest possible context, from the token itself backwards."""
    max_seq_len = block_table.shape[1] * BLOCK_SIZE
    num_keys = min(sliding_window or max_seq_len, max_seq_len)
    chunk_size = max(1, MAX_GATHERED_ELEMENTS // (len(queries) * shape.num_kv_heads * shape.head_dim))
    q = queries.float().unflatten(1, (shape.num_kv_heads, -1, shape.head_dim))
    accumulator, sum_exp = torch.zeros_like(q), torch.zeros_like(q[..., :1])
    max_score = torch.full_like(sum_exp, -torch.inf)
    if softmax.sinks is not None:
        max_score, sum_exp = softmax.sinks.view(shape.num_kv_heads, -1, 1).expand_as(sum_exp), sum_exp + 1
    for distances in torch.arange(num_keys, device=queries.device).split(chunk_size):
        key_positions = positions[:, None] - distances
        k, v = (x.float() for x in read_kv(_get_slots(block_table, key_positions.clamp(min=0))))
        scores = _compute_scores(torch.einsum("tgqd,tkgd->tgqk", q, k), shape.head_dim, softmax)
        scores = scores.masked_fill(key_positions[:, None, None] < 0, -torch.inf)
        new_max_score = torch.maximum(max_score, scores.amax(-1, keepdim=True))
        weights, rescale = (scores - new_max_score).exp(), (max_score - new_max_score).exp()
        sum_exp = sum_exp * rescale + weights.sum(-1, keepdim=True)
        accumulator = accumulator * rescale + torch.einsum("tgqk,tkgd->tgqd", weights, v)
        max_score = new_max_score
    return (accumulator / sum_exp).flatten(1).to(queries.dtype)


def _get_slots(block_table: Tensor, positions: Tensor) -> Tensor:
    return block_table.gather(-1, positions // BLOCK_SIZE) * BLOCK_SIZE + positions % BLOCK_SIZE
