"""The arithmetic of the forward pass in PyTorch. Each result has the dtype of the input activations."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit_kernels.activation import SWIGLU, GatedActivation
from toolkit_kernels.interface import AttentionShape, Rope, Weight

FP8_BLOCK = 128


def dequantize(weight: Weight) -> Tensor:
    """A weight's values, multiplied by its scales if it has any."""
    if weight.scales is None:
        return weight.values
    scales = weight.scales
    if scales.shape[1] > 1:
        scales = scales.repeat_interleave(FP8_BLOCK, dim=1)[:, : weight.values.shape[1]]
    return weight.values.float() * scales


def fused_add_rms_norm(
    residual: Tensor, update: Tensor | None = None, *, weight: Tensor, eps: float
) -> Tensor:
    if update is not None:
        residual += update
    return _rms_norm(residual, weight, eps).to(residual.dtype)


def linear(x: Tensor, weight: Weight) -> Tensor:
    return F.linear(x, weight.values, weight.bias)


def silu_and_mul(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return gated_activation(gate, up, SWIGLU)


def gated_activation(gate: Tensor, up: Tensor, activation: GatedActivation) -> Tensor:
    dtype, gate, up = gate.dtype, gate.float(), up.float()
    match activation.name:
        case "silu":
            gate = F.silu(gate)
        case "gelu_tanh":
            gate = F.gelu(gate, approximate="tanh")
        case "sigmoid":
            gate = gate.sigmoid()
        case "clamped_silu":
            gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit) + 1
            gate = gate * (activation.alpha * gate).sigmoid()
    return (gate * up).to(dtype)


def rms_norm_add(
    x: Tensor, addend: Tensor | None = None, *, weight: Tensor, eps: float, factor: float
) -> Tensor:
    normalized = _rms_norm(x.unflatten(1, (-1, len(weight))), weight, eps).flatten(1)
    return ((normalized if addend is None else normalized + addend) * factor).to(x.dtype)


def apply_rope(
    qkv: Tensor,
    positions: Tensor,
    shape: AttentionShape,
    rope: Rope,
    qk_norms: tuple[Tensor, Tensor] | None,
    eps: float,
    normalize_values: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries [T, H * D], and keys and values [T, G, D]."""
    head_counts = [shape.num_heads, shape.num_kv_heads, shape.num_kv_heads]
    q, k, v = qkv.float().unflatten(1, (-1, shape.head_dim)).split(head_counts, dim=1)
    query_norm, key_norm = qk_norms or (None, None)
    q = apply_rope_to_queries(q.flatten(1), positions, shape, rope, query_norm, eps)
    k = _rotate(k if key_norm is None else _rms_norm(k, key_norm, eps), positions, rope)
    if normalize_values:
        v = F.rms_norm(v, (shape.head_dim,), eps=eps)
    return q.to(qkv.dtype), k.to(qkv.dtype), v.to(qkv.dtype)


def apply_rope_to_queries(
    queries: Tensor, positions: Tensor, shape: AttentionShape, rope: Rope, norm: Tensor | None, eps: float
) -> Tensor:
    q = queries.float().unflatten(1, (shape.num_heads, shape.head_dim))
    q = _rotate(q if norm is None else _rms_norm(q, norm, eps), positions, rope)
    if rope.query_scale is not None:
        q = q * rope.query_scale[positions][:, None, None]
    return q.flatten(1).to(queries.dtype)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight, eps)


def _rotate(x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    """x is [T, heads, D]."""
    cos, sin = rope.cos_sin[positions][:, None].chunk(2, dim=-1)
    num_pairs, offset = cos.shape[-1], rope.get_pair_offset()
    first, between, second, rest = x.tensor_split([num_pairs, offset, offset + num_pairs], dim=-1)
    return torch.cat([first * cos - second * sin, between, second * cos + first * sin, rest], dim=-1)
