"""The base class of layers, and the context that their `forward` methods read.

A layer is a declaration that holds no tensor, so weight shapes, memory estimates and KV cache groups need
only a config. `forward` is captured once and replayed: it only passes activations between kernel operations.
Type parameters are those of KernelBackend: Activations, packed Weight, KV Cache and device Batch.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from toolkit_kernels.interface import KernelBackend, PackedExperts, Rope
from toolkit_kernels.recurrent import RecurrentCache

Shape = tuple[int, ...]


class Module:
    """Its submodules are the attributes that are Modules, or lists of them."""

    def find_modules[M](self, module_type: type[M]) -> Iterator[M]:
        """This module and its descendants of a type, in order of declaration."""
        if isinstance(self, module_type):
            yield self
        for child in self._iter_children():
            yield from child.find_modules(module_type)

    def get_tensor_shapes(self) -> dict[str, Shape]:
        """Its checkpoint tensors except FP8 scales, by Hugging Face name without the leading `model.`."""
        shapes: dict[str, Shape] = {}
        for child in self._iter_children():
            shapes |= child.get_tensor_shapes()
        return shapes

    def _iter_children(self) -> Iterator["Module"]:
        for value in vars(self).values():
            candidates = value if isinstance(value, list | tuple) else [value]
            yield from (candidate for candidate in candidates if isinstance(candidate, Module))


@dataclass
class ModelWeights[W]:
    """The loaded tensors, by the module that declares them."""

    packed: dict[Module, W] = field(default_factory=dict)
    norms: dict[Module, Tensor] = field(default_factory=dict)
    parameters: dict[Module, Tensor] = field(default_factory=dict)
    scalars: dict[Module, float] = field(default_factory=dict)
    experts: dict[Module, PackedExperts] = field(default_factory=dict)
    ropes: dict[Module, Rope] = field(default_factory=dict)


@dataclass
class ForwardContext[A, W, C, B]:
    kernels: KernelBackend[A, W, C, B]
    weights: ModelWeights[W]
    batch: B
    kv_caches: Mapping[str, tuple[C, int]]  # by an attention layer's prefix: its cache and its group's index
    recurrent_caches: Mapping[Module, RecurrentCache]
    per_layer_inputs: A | None = None  # of Gemma 4
