"""The declaration of a RoPE table."""

from dataclasses import dataclass

from toolkit.models.layers.module import Module
from toolkit.models.rope import QueryScaling, RopeParameters


@dataclass(frozen=True)
class RotaryEmbedding(Module):
    """Compared by value, so that layers with equal settings share one table."""

    settings: RopeParameters
    query_scaling: QueryScaling | None
    head_dim: int
