"""RMSNorm. The operation that reads its output applies it, so that a backend can fuse the two."""

from dataclasses import dataclass
from typing import Self

from toolkit.models.config import ModelConfig
from toolkit.models.layers.module import ForwardContext, Module, Shape


@dataclass(eq=False)
class RMSNorm(Module):
    name: str
    size: int
    eps: float
    is_zero_centered: bool = False  # the checkpoint stores the weight minus 1

    @classmethod
    def from_config(cls, config: ModelConfig, name: str, size: int | None = None) -> Self:
        return cls(name, size or config.hidden_size, config.eps, config.zero_centered_norms)

    def get_tensor_shapes(self) -> dict[str, Shape]:
        return {f"{self.name}.weight": (self.size,)}

    def normalize_and_add[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], x: A, addend: A | None, factor: float = 1.0
    ) -> A:
        """(norm(x) + addend) * factor, for a norm that follows its block."""
        return context.kernels.rms_norm_add(x, context.weights.norms[self], self.eps, addend, factor)
