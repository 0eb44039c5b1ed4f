"""A mixture of experts in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit_kernels.activation import GatedActivation
from toolkit_kernels.experts import MXFP4_BLOCK, MXFP4_EXPONENT_BIAS, ExpertMatrices, ExpertWeights, Routing
from toolkit_kernels.interface import Weight
from toolkit_kernels.reference.operations import dequantize, gated_activation


def select_experts(router_logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The indices and the fp32 weights of each token's experts, both [T, top_k + num_shared_experts]."""
    num_tokens, num_experts = router_logits.shape
    num_routed = num_experts - routing.num_shared_experts
    logits, shared_logits = router_logits.float().split([num_routed, routing.num_shared_experts], dim=1)
    indices = logits.argsort(dim=1, descending=True, stable=True)[:, : routing.top_k]
    weights = (
        logits.gather(1, indices).softmax(1) if routing.renormalize else logits.softmax(1).gather(1, indices)
    )
    shared_indices = torch.arange(num_routed, num_experts, device=logits.device).expand(num_tokens, -1)
    indices, weights = (
        torch.cat([indices, shared_indices], 1),
        torch.cat([weights, shared_logits.sigmoid()], 1),
    )
    return indices, weights if routing.expert_scales is None else weights * routing.expert_scales[indices]


def mixture_of_experts(
    x: Tensor,
    router_logits: Tensor,
    experts: ExpertWeights,
    routing: Routing,
    activation: GatedActivation,
    use_static_shapes: bool = False,
) -> Tensor:
    """With `use_static_shapes`, as a CUDA graph needs, every expert computes every token."""
    indices, weights = select_experts(router_logits, routing)
    output = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(router_logits.shape[1]) if use_static_shapes else indices.unique().tolist():
        is_selected = indices == expert
        rows = slice(None) if use_static_shapes else is_selected.any(1)
        gate, up = _apply_expert(x[rows], experts.gate_up, expert).chunk(2, dim=1)
        result = _apply_expert(gated_activation(gate, up, activation), experts.down, expert)
        weight = (weights * is_selected).sum(1, keepdim=True)[rows]
        output[rows] += torch.where(weight != 0, result * weight, 0)  # an unselected result may overflow
    return output.to(x.dtype)


def dequantize_expert(matrices: ExpertMatrices, expert: int) -> Tensor:
    """One expert's matrix [out, in]."""
    values, scales = matrices.values[expert], None if matrices.scales is None else matrices.scales[expert]
    if scales is None or matrices.format == "fp8":
        return dequantize(Weight(values, scales=scales))
    codes = torch.stack([values & 15, values >> 4], dim=2).flatten(1).int()
    exponents, mantissas = codes >> 1 & 3, (codes & 1) / 2
    magnitudes = torch.where(exponents == 0, mantissas, (1 + mantissas) * (exponents - 1.0).exp2())
    factors = (scales.float() - MXFP4_EXPONENT_BIAS).exp2().repeat_interleave(MXFP4_BLOCK, dim=1)
    return torch.where(codes > 7, -magnitudes, magnitudes) * factors


def _apply_expert(x: Tensor, matrices: ExpertMatrices, expert: int) -> Tensor:
    bias = None if matrices.bias is None else matrices.bias[expert].to(x.dtype)
    return F.linear(x, dequantize_expert(matrices, expert).to(x.dtype), bias)
