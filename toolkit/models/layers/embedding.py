"""The token embedding and the LM head."""

from dataclasses import dataclass
from functools import cache

import torch

from toolkit.models.layers.module import ForwardContext, Module, Shape
from toolkit_kernels.interface import DeferredLogits

LM_HEAD = "lm_head"


@dataclass(eq=False)
class VocabMatrix(Module):
    name: str
    vocab_size: int
    hidden_size: int

    def get_tensor_shapes(self) -> dict[str, Shape]:
        return {f"{self.name}.weight": (self.vocab_size, self.hidden_size)}


@dataclass(eq=False)
class Embedding(VocabMatrix):
    scale: float | None = None

    def forward[A, W, C, B](self, context: ForwardContext[A, W, C, B]) -> A:
        kernels = context.kernels
        rows = kernels.embed(context.batch, context.weights.packed[self])
        if self.scale is None:
            return rows
        return kernels.multiply(rows, _round_to_dtype(self.scale, kernels.dtype))


@dataclass(eq=False)
class LMHead(VocabMatrix):
    soft_cap: float | None = None

    def forward[A, W, C, B](self, context: ForwardContext[A, W, C, B], hidden_states: A) -> DeferredLogits:
        kernels, weight = context.kernels, context.weights.packed[self]
        if self.soft_cap is None:
            return kernels.compute_logits(context.batch, hidden_states, weight)
        return kernels.compute_soft_capped_logits(context.batch, hidden_states, weight, self.soft_cap)


@cache  # the warm-up run fills it, so that no tensor is created while a CUDA graph is captured
def _round_to_dtype(scale: float, dtype: torch.dtype) -> float:
    """transformers rounds an embedding's scale to the model's dtype: in bfloat16, sqrt(2816) is 53."""
    return torch.tensor(scale, dtype=dtype).item()
