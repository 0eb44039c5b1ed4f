"""An architecture with its weights loaded on a kernel backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from toolkit.models.config import ModelConfig
from toolkit.models.layers import CausalLM, ForwardContext, GatedDeltaNet
from toolkit.models.layers.module import ModelWeights
from toolkit.models.recurrent_state import RecurrentState
from toolkit_kernels.interface import DeferredLogits, KernelBackend


@dataclass
class Model[Activations, PackedWeight, KVCache, DeviceBatch]:
    config: ModelConfig
    architecture: CausalLM
    kernels: KernelBackend[Activations, PackedWeight, KVCache, DeviceBatch]
    weights: ModelWeights[PackedWeight]
    recurrent_state: RecurrentState | None = None

    def __post_init__(self) -> None:
        self._layers_by_spec = self.architecture.group_attention_layers()

    def allocate_kv_caches(self, num_blocks_by_group: Sequence[int]) -> list[list[KVCache]]:
        """A cache for each attention layer: by group, as in `get_kv_cache_groups`, and then by layer."""
        if len(num_blocks_by_group) != len(self._layers_by_spec):
            raise ValueError(
                f"num_blocks_by_group has {len(num_blocks_by_group)} entries, "
                f"but the model has {len(self._layers_by_spec)} KV cache groups."
            )
        return [
            [self.kernels.allocate_kv_cache(num_blocks, spec.attention_shape) for _ in layers]
            for (spec, layers), num_blocks in zip(
                self._layers_by_spec.items(), num_blocks_by_group, strict=True
            )
        ]

    def allocate_recurrent_state(self, num_slots: int) -> RecurrentState | None:
        """Required before `forward` if the model has recurrent layers. None if it has none."""
        if layers := list(self.architecture.find_modules(GatedDeltaNet)):
            kernels = self.kernels
            self.recurrent_state = RecurrentState(
                layers, num_slots, kernels.recurrent_input_dtype, kernels.device
            )
        return self.recurrent_state

    def forward(
        self,
        device_batch: DeviceBatch,
        kv_caches: Sequence[Sequence[KVCache]],
        on_hidden_states: Callable[..., None] | None = None,
    ) -> DeferredLogits:
        """The function for `KernelBackend.capture_forward`, given the result of `allocate_kv_caches`."""
        caches_by_layer = {
            layer.prefix: (cache, group_index)
            for group_index, layers in enumerate(self._layers_by_spec.values())
            for layer, cache in zip(layers, kv_caches[group_index], strict=True)
        }
        recurrent_caches = self.recurrent_state.caches if self.recurrent_state else {}
        context = ForwardContext(self.kernels, self.weights, device_batch, caches_by_layer, recurrent_caches)
        return self.architecture.forward(context, on_hidden_states)
