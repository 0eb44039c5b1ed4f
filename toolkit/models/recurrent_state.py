"""The tensors of recurrent state: a slot for each running sequence and each snapshot."""

from collections.abc import Iterable, Sequence

import torch

from toolkit.models.layers import GatedDeltaNet, Module
from toolkit_kernels.recurrent import RecurrentCache


class RecurrentState:
    """All the layers share two tensors, so that copying a slot takes two kernel launches."""

    def __init__(
        self,
        layers: Sequence[GatedDeltaNet],
        num_slots: int,
        input_dtype: torch.dtype,
        device: torch.device | str,
    ) -> None:
        (shape,) = {layer.shape for layer in layers}
        state_size = len(layers), num_slots, shape.num_value_heads, shape.key_dim, shape.value_dim
        ring_size = len(layers), num_slots, shape.ring_length, shape.ring_width
        self._states = torch.empty(state_size, dtype=torch.float32, device=device)
        self._inputs = torch.empty(ring_size, dtype=input_dtype, device=device)
        self.num_bytes = self._states.nbytes + self._inputs.nbytes
        self.caches: dict[Module, RecurrentCache] = {
            layer: RecurrentCache(self._states[index], self._inputs[index])
            for index, layer in enumerate(layers)
        }

    def copy_slots(self, sources_and_targets: Iterable[tuple[int, int]]) -> None:
        """In order, so that a target may be a later source."""
        for source, target in sources_and_targets:
            for tensor in (self._states, self._inputs):
                tensor[:, target].copy_(tensor[:, source])
