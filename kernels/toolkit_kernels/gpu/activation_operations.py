"""The Triton backend's gated activations, post-norms and soft cap."""

from torch import Tensor

from toolkit_kernels.activation import GatedActivation
from toolkit_kernels.gpu.activation import apply_soft_cap, gated_activation, rms_norm_add
from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.device_batch import DeviceBatch
from toolkit_kernels.gpu.fp8 import Fp8Weight
from toolkit_kernels.gpu.pdl import get_pdl_options
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.interface import DeferredLogits, Weight
from toolkit_kernels.reference.fallback import ReferenceFallback


class ActivationOperations(ReferenceFallback[Tensor, Weight | Fp8Weight, Tensor, DeviceBatch]):
    runtime: Device
    settings: KernelSettings

    def gated_activation(
        self, gate: Tensor, up: Tensor, activation: GatedActivation, width: int, up_offset: int = 0
    ) -> Tensor:
        pdl_options = get_pdl_options(self.runtime, self.settings)
        return gated_activation(gate, up, activation, width, up_offset, pdl_options)

    def rms_norm_add(
        self, x: Tensor, weight: Tensor, eps: float, addend: Tensor | None, factor: float = 1.0
    ) -> Tensor:
        return rms_norm_add(x, weight, eps, addend, factor, get_pdl_options(self.runtime, self.settings))

    def compute_soft_capped_logits(
        self, batch: DeviceBatch, x: Tensor, weight: Weight | Fp8Weight, soft_cap: float
    ) -> DeferredLogits:
        get_logits = self.compute_logits(batch, x, weight)
        pdl_options = get_pdl_options(self.runtime, self.settings)
        return lambda num_logits: apply_soft_cap(get_logits(num_logits), soft_cap, pdl_options)
