"""The activation function of a gated linear unit."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class GatedActivation:
    """A function of `gate` and `up`, computed in fp32.

    - silu: silu(gate) * up, which is SwiGLU
    - gelu_tanh: gelu(gate, approximate="tanh") * up, which is GeGLU
    - sigmoid: sigmoid(gate) * up
    - clamped_silu: g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1), where g = min(gate, limit)
    """

    name: Literal["silu", "gelu_tanh", "sigmoid", "clamped_silu"]
    alpha: float = 0.0
    limit: float = 0.0


SWIGLU = GatedActivation("silu")
GEGLU = GatedActivation("gelu_tanh")
SIGMOID_GATE = GatedActivation("sigmoid")
