"""Gated DeltaNet: linear attention with a causal convolution and a recurrent state of fixed size."""

from toolkit.models.config import ModelConfig
from toolkit.models.layers.linear import Linear, Projection
from toolkit.models.layers.module import ForwardContext, Module
from toolkit.models.layers.norm import RMSNorm
from toolkit.models.layers.parameter import Parameter
from toolkit_kernels.interface import ResidualStream
from toolkit_kernels.recurrent import DeltaNetShape, DeltaNetWeights


class GatedDeltaNet(Module):
    def __init__(self, config: ModelConfig, prefix: str, shape: DeltaNetShape) -> None:
        hidden_size, num_heads, num_channels = (
            config.hidden_size,
            shape.num_value_heads,
            shape.num_conv_channels,
        )
        value_size = num_heads * shape.value_dim
        qkv_and_z = [
            Projection(f"{prefix}.in_proj_qkv", num_channels),
            Projection(f"{prefix}.in_proj_z", value_size),
        ]
        self.qkvz_proj = Linear(hidden_size, qkv_and_z)
        # A separate layer, because FP8 checkpoints keep these rows in 16 bits.
        beta_and_decay = [Projection(f"{prefix}.in_proj_{name}", num_heads) for name in "ba"]
        self.beta_decay_proj = Linear(hidden_size, beta_and_decay, is_quantized=False)
        self.out_proj = Linear(value_size, [Projection(f"{prefix}.out_proj", hidden_size)])
        conv_shape = num_channels, 1, shape.conv_kernel_size
        self.conv = Parameter(f"{prefix}.conv1d.weight", conv_shape, lambda weight: weight[:, 0].T)
        self.decay_rate = Parameter(f"{prefix}.A_log", (num_heads,), lambda log_rate: -log_rate.exp())
        self.dt_bias = Parameter(f"{prefix}.dt_bias", (num_heads,))
        self.norm = RMSNorm(f"{prefix}.norm", shape.value_dim, config.eps)
        self.shape = shape

    def forward[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], residual_stream: ResidualStream[A], norm: RMSNorm
    ) -> None:
        """residual_stream += delta_net(norm(residual_stream))."""
        kernels, weights = context.kernels, context.weights
        conv, decay_rate, dt_bias = (
            weights.parameters[p] for p in (self.conv, self.decay_rate, self.dt_bias)
        )
        x = kernels.rms_norm(residual_stream, weights.norms[norm], norm.eps)
        output = kernels.gated_delta_net(
            context.batch,
            kernels.linear(x, weights.packed[self.qkvz_proj]),
            kernels.linear(x, weights.packed[self.beta_decay_proj]),
            self.shape,
            DeltaNetWeights(conv, decay_rate, dt_bias, weights.norms[self.norm], self.norm.eps),
            context.recurrent_caches[self],
        )
        kernels.linear_add_residual(output, weights.packed[self.out_proj], residual_stream)
