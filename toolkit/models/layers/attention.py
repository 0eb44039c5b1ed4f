"""Grouped-query self-attention with RoPE, over a paged KV cache."""

from toolkit.models.config import ModelConfig
from toolkit.models.kv_cache_spec import KVCacheSpec
from toolkit.models.layers.linear import Linear, Projection
from toolkit.models.layers.module import ForwardContext, Module
from toolkit.models.layers.norm import RMSNorm
from toolkit.models.layers.parameter import Parameter
from toolkit.models.layers.rotary import RotaryEmbedding
from toolkit_kernels.activation import SIGMOID_GATE
from toolkit_kernels.interface import AttentionShape, ResidualStream, SoftmaxOptions


class Attention(Module):
    def __init__(
        self,
        config: ModelConfig,
        prefix: str,
        shape: AttentionShape,
        *,
        sliding_window: int | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        qk_norm: bool = False,
        scale: float | None = None,
        sinks: bool = False,
        output_gate: bool = False,
        normalize_values: bool = False,
        keys_as_values: bool = False,
        kv_source: str | None = None,
    ) -> None:
        """With `output_gate`, q_proj has a gate after each query head. `keys_as_values` has no v_proj.

        `kv_source` is the prefix of an earlier layer, whose KV cache this one reads. It requires `qk_norm`.
        """
        head_dim, hidden_size = shape.head_dim, config.hidden_size
        q_size, kv_size = shape.num_heads * head_dim, shape.num_kv_heads * head_dim
        q_proj = Projection(f"{prefix}.q_proj", q_size, rotary_dim=head_dim)
        self.gate_proj = None
        if output_gate:
            self.gate_proj = Linear(hidden_size, [q_proj._replace(interleave=(1, head_dim))], qkv_bias)
            q_proj = q_proj._replace(interleave=(0, head_dim))
        k_proj = Projection(f"{prefix}.k_proj", kv_size, rotary_dim=head_dim)
        v_proj = k_proj if keys_as_values else Projection(f"{prefix}.v_proj", kv_size)
        self.qkv_proj = Linear(hidden_size, [q_proj] if kv_source else [q_proj, k_proj, v_proj], qkv_bias)
        self.o_proj = Linear(q_size, [Projection(f"{prefix}.o_proj", hidden_size)], output_bias)
        self.qk_norm_eps = config.eps
        norm_names = ("q_norm",) if kv_source else ("q_norm", "k_norm") if qk_norm else ()
        self.qk_norms = [RMSNorm.from_config(config, f"{prefix}.{name}", head_dim) for name in norm_names]
        self.sinks = Parameter(f"{prefix}.sinks", (shape.num_heads,)) if sinks else None
        rope = config.sliding_rope if sliding_window and config.sliding_rope else config.rope
        self.rotary_emb = RotaryEmbedding(rope, config.query_scaling, head_dim)
        self.kv_cache_spec = KVCacheSpec(shape, sliding_window)
        self.prefix, self.kv_source = prefix, kv_source
        self._scale, self._normalize_values = scale, normalize_values

    def get_unused_modules(self) -> list[str]:
        """Published checkpoints keep the K and V weights of a layer that computes no keys or values."""
        return [f"{self.prefix}.{name}" for name in ("k_proj", "v_proj", "k_norm") if self.kv_source]

    def forward[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], residual_stream: ResidualStream[A], norm: RMSNorm
    ) -> None:
        """residual_stream += attention(norm(residual_stream))."""
        attended = self.attend(context, residual_stream, norm)
        context.kernels.linear_add_residual(attended, context.weights.packed[self.o_proj], residual_stream)

    def attend[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], residual_stream: ResidualStream[A], norm: RMSNorm
    ) -> A:
        """The input of `o_proj`."""
        kernels, weights = context.kernels, context.weights
        if self.gate_proj is None:
            qkv = kernels.rms_norm_linear(
                residual_stream, weights.norms[norm], norm.eps, weights.packed[self.qkv_proj]
            )
            return self._attend_to_cache(context, qkv)
        x = kernels.rms_norm(residual_stream, weights.norms[norm], norm.eps)
        attended = self._attend_to_cache(context, kernels.linear(x, weights.packed[self.qkv_proj]))
        gate = kernels.linear(x, weights.packed[self.gate_proj])
        return kernels.gated_activation(gate, attended, SIGMOID_GATE, self.gate_proj.out_features)

    def _attend_to_cache[A, W, C, B](self, context: ForwardContext[A, W, C, B], qkv: A) -> A:
        kernels, weights, batch = context.kernels, context.weights, context.batch
        shape, sliding_window = self.kv_cache_spec.attention_shape, self.kv_cache_spec.sliding_window
        kv_cache, group_index = context.kv_caches[self.kv_source or self.prefix]
        rope, eps = weights.ropes[self.rotary_emb], self.qk_norm_eps
        norms = [weights.norms[norm] for norm in self.qk_norms]
        if self.kv_source:
            queries = kernels.apply_rope_to_queries(batch, qkv, shape, rope, norms[0], eps)
        else:
            qk_norms = (norms[0], norms[1]) if norms else None
            queries = kernels.apply_rope_and_store_kv(
                batch, qkv, shape, rope, qk_norms, eps, kv_cache, group_index, self._normalize_values
            )
        softmax = None
        if self._scale or self.sinks:
            softmax = SoftmaxOptions(
                self._scale, sinks=weights.parameters[self.sinks] if self.sinks else None
            )
        return kernels.paged_attention(batch, queries, shape, kv_cache, sliding_window, group_index, softmax)
