"""The Triton backend's mixture of experts: four launches, whose grids do not depend on the routing."""

import torch
from torch import Tensor

from toolkit_kernels.activation import GatedActivation
from toolkit_kernels.experts import ExpertWeights, Routing
from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.device_batch import DeviceBatch
from toolkit_kernels.gpu.expert_matmul import expert_matmul
from toolkit_kernels.gpu.expert_routing import combine_experts, route_tokens
from toolkit_kernels.gpu.expert_weights import PackedExpertMatrices, PackedExperts
from toolkit_kernels.gpu.fp8 import Fp8Weight
from toolkit_kernels.gpu.pdl import get_pdl_options
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.interface import Weight
from toolkit_kernels.reference.fallback import ReferenceFallback


class ExpertOperations(ReferenceFallback[Tensor, Weight | Fp8Weight, Tensor, DeviceBatch]):
    runtime: Device
    settings: KernelSettings

    def pack_experts(self, experts: ExpertWeights) -> PackedExperts:
        return PackedExperts(
            PackedExpertMatrices.pack(experts.gate_up, self.dtype, self.device),
            PackedExpertMatrices.pack(experts.down, self.dtype, self.device),
            torch.zeros(len(experts.down.values), dtype=torch.int32, device=self.device),
        )

    def get_packed_expert_bytes(self, experts: ExpertWeights) -> int:
        return sum(
            PackedExpertMatrices.get_num_bytes(matrices, self.dtype)
            for matrices in (experts.gate_up, experts.down)
        )

    def mixture_of_experts(
        self,
        batch: DeviceBatch,
        x: Tensor,
        router_logits: Tensor,
        experts: PackedExperts,
        routing: Routing,
        activation: GatedActivation,
    ) -> Tensor:
        shifted_slots, pdl_options = batch.shifted_slots[0], get_pdl_options(self.runtime, self.settings)
        assignments = route_tokens(router_logits, shifted_slots, routing, experts.token_counts, pdl_options)
        hidden = expert_matmul(x, experts.gate_up, assignments, activation, self.runtime, self.settings)
        results = expert_matmul(hidden, experts.down, assignments, None, self.runtime, self.settings)
        return combine_experts(results, shifted_slots, assignments, pdl_options)
