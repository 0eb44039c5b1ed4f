"""A linear layer, which may fuse several of a checkpoint's projections."""

from dataclasses import dataclass
from typing import NamedTuple

from toolkit.models.layers.module import Module, Shape


class Projection(NamedTuple):
    """One matrix of a checkpoint."""

    name: str
    out_features: int
    rotary_dim: int | None = None  # set if RoPE follows, since Mistral's format permutes such rows
    # (index, size): the matrix alternates `size` rows of two projections, and this is the one at `index`.
    interleave: tuple[int, int] | None = None


@dataclass(eq=False)
class Linear(Module):
    """Its weight is the concatenation of the projections' rows."""

    in_features: int
    projections: list[Projection]
    bias: bool = False
    is_quantized: bool = True  # in a published FP8 checkpoint

    @property
    def out_features(self) -> int:
        return sum(projection.out_features for projection in self.projections)

    def get_tensor_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for name, num_rows, _, interleave in self.projections:
            out_features = num_rows * (2 if interleave else 1)
            shapes[f"{name}.weight"] = (out_features, self.in_features)
            if self.bias:
                shapes[f"{name}.bias"] = (out_features,)
        return shapes
