"""The gated feed-forward block: SwiGLU or GeGLU."""

from toolkit.models.config import ModelConfig
from toolkit.models.layers.linear import Linear, Projection
from toolkit.models.layers.module import ForwardContext, Module
from toolkit.models.layers.norm import RMSNorm
from toolkit_kernels.activation import SWIGLU, GatedActivation
from toolkit_kernels.interface import ResidualStream


class GatedMLP(Module):
    def __init__(
        self,
        config: ModelConfig,
        prefix: str,
        *,
        bias: bool = False,
        activation: GatedActivation = SWIGLU,
        intermediate_size: int | None = None,
    ) -> None:
        hidden_size, intermediate_size = config.hidden_size, intermediate_size or config.intermediate_size
        gate_and_up = [Projection(f"{prefix}.{name}", intermediate_size) for name in ("gate_proj", "up_proj")]
        self.gate_up_proj = Linear(hidden_size, gate_and_up, bias)
        self.down_proj = Linear(intermediate_size, [Projection(f"{prefix}.down_proj", hidden_size)], bias)
        self.activation = activation

    def forward[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], residual_stream: ResidualStream[A], norm: RMSNorm
    ) -> None:
        """residual_stream += mlp(norm(residual_stream))."""
        hidden_states = self.activate(context, residual_stream, norm)
        context.kernels.linear_add_residual(
            hidden_states, context.weights.packed[self.down_proj], residual_stream
        )

    def activate[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], residual_stream: ResidualStream[A], norm: RMSNorm
    ) -> A:
        """The input of `down_proj`."""
        norm_weight, weight = context.weights.norms[norm], context.weights.packed[self.gate_up_proj]
        return context.kernels.rms_norm_linear_gated_activation(
            residual_stream, norm_weight, norm.eps, weight, self.activation, self.down_proj.in_features
        )
