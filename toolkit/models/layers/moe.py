"""A mixture of experts: a router, and the gated MLPs that it selects for each token."""

from dataclasses import dataclass
from math import ceil

from toolkit.errors import LoadError
from toolkit.models.config import ModelConfig
from toolkit.models.layers.linear import Linear, Projection
from toolkit.models.layers.module import ForwardContext, Module, Shape
from toolkit.models.layers.norm import RMSNorm
from toolkit_kernels.activation import SWIGLU, GatedActivation
from toolkit_kernels.experts import MXFP4_BLOCK, Routing
from toolkit_kernels.interface import ResidualStream

GATED_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


@dataclass(eq=False)
class Experts(Module):
    """A layer's experts. `expert_loader.py` converts each layout of their tensors to ExpertWeights."""

    config: ModelConfig
    prefix: str  # of the `experts` and `shared_expert` modules
    num_routed_experts: int
    top_k: int
    intermediate_size: int
    shared_intermediate_size: int = 0
    # As in gpt-oss: gate and up rows alternate, there are biases, and float matrices are [E, in, out].
    is_interleaved: bool = False

    def __post_init__(self) -> None:
        if self.top_k > self.num_routed_experts:
            raise LoadError(f"The model selects {self.top_k} experts per token of {self.num_routed_experts}.")
        if self.config.mxfp4 and (
            self.config.hidden_size % MXFP4_BLOCK or self.intermediate_size % MXFP4_BLOCK
        ):
            raise LoadError(f"MXFP4 needs a hidden_size and intermediate_size divisible by {MXFP4_BLOCK}.")

    @property
    def num_shared_experts(self) -> int:
        """The shared expert's columns are split into experts of the routed size, so one kernel runs both."""
        return ceil(self.shared_intermediate_size / self.intermediate_size)

    def get_matrix_shapes(self) -> dict[str, tuple[int, int]]:
        """The out_features and in_features of one expert's two linear layers."""
        hidden_size, size = self.config.hidden_size, self.intermediate_size
        return {"gate_up_proj": (2 * size, hidden_size), "down_proj": (hidden_size, size)}

    def get_tensor_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        if self.config.stacked_experts or self.is_interleaved:
            for name, matrix_shape in self.get_matrix_shapes().items():
                shapes |= self._get_stacked_shapes(f"{self.prefix}.experts.{name}", *matrix_shape)
        else:
            for expert in range(self.num_routed_experts):
                shapes |= self._get_mlp_shapes(f"experts.{expert}", self.intermediate_size)
        if self.shared_intermediate_size:
            shapes |= self._get_mlp_shapes("shared_expert", self.shared_intermediate_size)
        return shapes

    def _get_stacked_shapes(self, name: str, out_features: int, in_features: int) -> dict[str, Shape]:
        rows = self.num_routed_experts, out_features
        if not self.is_interleaved:
            return {name: (*rows, in_features)}
        if not self.config.mxfp4:
            return {name: (self.num_routed_experts, in_features, out_features), f"{name}_bias": rows}
        blocks = *rows, in_features // MXFP4_BLOCK
        return {f"{name}_blocks": (*blocks, MXFP4_BLOCK // 2), f"{name}_scales": blocks, f"{name}_bias": rows}

    def _get_mlp_shapes(self, module_name: str, size: int) -> dict[str, Shape]:
        shape = size, self.config.hidden_size
        return {
            f"{self.prefix}.{module_name}.{name}.weight": shape[::-1] if name == "down_proj" else shape
            for name in GATED_PROJECTIONS
        }


class SparseMoE(Module):
    def __init__(
        self,
        experts: Experts,
        *,
        router_name: str = "gate",
        router_bias: bool = False,
        renormalize: bool = True,
        activation: GatedActivation = SWIGLU,
    ) -> None:
        projections = [Projection(f"{experts.prefix}.{router_name}", experts.num_routed_experts)]
        projections += [Projection(f"{experts.prefix}.shared_expert_gate", 1)] * experts.num_shared_experts
        self.router = Linear(experts.config.hidden_size, projections, router_bias, is_quantized=False)
        self.experts, self.activation = experts, activation
        self.routing = Routing(experts.top_k, renormalize, experts.num_shared_experts)

    def forward[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], residual_stream: ResidualStream[A], norm: RMSNorm
    ) -> None:
        """residual_stream += moe(norm(residual_stream))."""
        kernels, weights = context.kernels, context.weights
        x = kernels.rms_norm(residual_stream, weights.norms[norm], norm.eps)
        router_logits = kernels.linear(x, weights.packed[self.router])
        update = kernels.mixture_of_experts(
            context.batch, x, router_logits, weights.experts[self.experts], self.routing, self.activation
        )
        kernels.add_residual(update, residual_stream)
