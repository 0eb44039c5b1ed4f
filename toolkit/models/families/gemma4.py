"""Gemma 4: Gemma 3's layer with wider global heads, shared KV, per-layer embeddings and experts."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from toolkit.errors import LoadError
from toolkit.models.config import ModelConfig
from toolkit.models.errors import make_unsupported_error
from toolkit.models.families import Family, gemma3
from toolkit.models.layers import (
    Attention,
    DecoderLayer,
    Embedding,
    Experts,
    ForwardContext,
    GatedMLP,
    Linear,
    Module,
    Parameter,
    Projection,
    RMSNorm,
    Scalar,
)
from toolkit.models.validation import DimensionSize, ExpertCount, LayerCount, build_attention_shape
from toolkit_kernels.activation import GEGLU
from toolkit_kernels.experts import Routing
from toolkit_kernels.interface import AttentionShape, ResidualStream

DEFAULT_ROPE_PARAMETERS: gemma3.RopeByLayerType = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class LayerOverrides(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    head_dim: DimensionSize | None = None
    num_key_value_heads: DimensionSize | None = None


class Gemma4Settings(gemma3.GemmaSettings):
    num_hidden_layers: LayerCount
    layer_types: tuple[str, ...] | None = None
    use_bidirectional_attention: Literal["vision"] | None = None  # between image tokens only
    rope_parameters: gemma3.RopeByLayerType | None = None
    rope_scaling: Literal[None] = None
    # Published configs describe the global layers by these two keys; transformers saves `per_layer_config`.
    global_head_dim: DimensionSize = 512
    num_global_key_value_heads: DimensionSize | None = None
    per_layer_config: dict[int, LayerOverrides] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: int = Field(256, ge=0, le=2**20)
    vocab_size_per_layer_input: DimensionSize = 262144
    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: ExpertCount | None = None
    moe_intermediate_size: DimensionSize | None = None

    def get_common_settings(self) -> dict[str, Any]:
        by_type = self.rope_parameters or DEFAULT_ROPE_PARAMETERS
        layer_types = self.layer_types or [
            "sliding_attention" if (index + 1) % 6 else "full_attention"
            for index in range(self.num_hidden_layers)
        ]
        return {
            "layer_types": [*layer_types[:-1], "full_attention"],  # as transformers enforces
            "rope_parameters": by_type.get("full_attention"),
            "sliding_rope_parameters": by_type.get("sliding_attention"),
        }


class Gemma4Experts(Module):
    """A mixture of experts beside the dense MLP. Each of the two has its own norms."""

    def __init__(self, config: ModelConfig, prefix: str, settings: Gemma4Settings) -> None:
        num_experts, top_k, size = (
            settings.num_experts,
            settings.top_k_experts,
            settings.moe_intermediate_size,
        )
        if not (num_experts and top_k and size):
            raise LoadError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size.")
        hidden_size = config.hidden_size
        self.router_norm = Parameter(
            f"{prefix}.router.scale", (hidden_size,), lambda scale: scale * hidden_size**-0.5
        )
        self.router = Linear(
            hidden_size, [Projection(f"{prefix}.router.proj", num_experts)], is_quantized=False
        )
        self.expert_scales = Parameter(f"{prefix}.router.per_expert_scale", (num_experts,))
        self.experts = Experts(config, prefix, num_experts, top_k, size)
        self.input_norm = RMSNorm.from_config(config, f"{prefix}.pre_feedforward_layernorm_2")
        self.mlp_output_norm = RMSNorm.from_config(config, f"{prefix}.post_feedforward_layernorm_1")
        self.output_norm = RMSNorm.from_config(config, f"{prefix}.post_feedforward_layernorm_2")

    def forward[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], stream: ResidualStream[A], mlp_output: A
    ) -> A:
        kernels, weights, eps = context.kernels, context.weights, self.input_norm.eps
        router_logits = kernels.rms_norm_linear(
            stream, weights.parameters[self.router_norm], eps, weights.packed[self.router]
        )
        x = kernels.rms_norm(stream, weights.norms[self.input_norm], eps)
        routing = Routing(self.experts.top_k, expert_scales=weights.parameters[self.expert_scales])
        output = kernels.mixture_of_experts(
            context.batch, x, router_logits, weights.experts[self.experts], routing, GEGLU
        )
        mlp_output = self.mlp_output_norm.normalize_and_add(context, mlp_output, None)
        return self.output_norm.normalize_and_add(context, output, mlp_output)


class PerLayerEmbedding(Module):
    """Gives each token an input vector for every layer: [T, layers * hidden_size_per_layer_input]."""

    def __init__(self, config: ModelConfig, settings: Gemma4Settings) -> None:
        size, vocab_size = settings.hidden_size_per_layer_input, settings.vocab_size_per_layer_input
        if vocab_size < config.vocab_size:
            raise make_unsupported_error("vocab_size_per_layer_input", vocab_size)
        width = config.layers * size
        self.embedding = Embedding("embed_tokens_per_layer", vocab_size, width, scale=size**0.5)
        self.projection = Linear(
            config.hidden_size, [Projection("per_layer_model_projection", width)], is_quantized=False
        )
        # Scaling the projection by hidden_size ** -0.5 before the norm only changes the norm's epsilon.
        self.norm = RMSNorm("per_layer_projection_norm", size, config.eps * config.hidden_size)

    def forward[A, W, C, B](self, context: ForwardContext[A, W, C, B], token_embeddings: A) -> A:
        projected = context.kernels.linear(token_embeddings, context.weights.packed[self.projection])
        return self.norm.normalize_and_add(context, projected, self.embedding.forward(context), 0.5**0.5)


class PerLayerInput(Module):
    """Gates one layer's columns of the per-layer embeddings, and adds them to the residual stream."""

    def __init__(self, config: ModelConfig, index: int, size: int) -> None:
        prefix, self._offset = f"layers.{index}", index * size
        self.gate = Linear(config.hidden_size, [Projection(f"{prefix}.per_layer_input_gate", size)])
        self.projection = Linear(size, [Projection(f"{prefix}.per_layer_projection", config.hidden_size)])
        self.norm = RMSNorm.from_config(config, f"{prefix}.post_per_layer_input_norm")

    def forward[A, W, C, B](self, context: ForwardContext[A, W, C, B], residual: A, factor: float) -> A:
        kernels, packed, inputs = context.kernels, context.weights.packed, context.per_layer_inputs
        assert inputs is not None
        gate = kernels.linear(residual, packed[self.gate])
        gated = kernels.gated_activation(gate, inputs, GEGLU, self.gate.out_features, self._offset)
        return self.norm.normalize_and_add(
            context, kernels.linear(gated, packed[self.projection]), residual, factor
        )


class Gemma4DecoderLayer(gemma3.GemmaDecoderLayer):
    def __init__(self, config: ModelConfig, index: int) -> None:
        settings, prefix = config.get_family_settings(Gemma4Settings), f"layers.{index}"
        attention = _build_attention(config, settings, index)
        mlp_size = config.intermediate_size * (
            2 if settings.use_double_wide_mlp and attention.kv_source else 1
        )
        mlp = GatedMLP(config, f"{prefix}.mlp", activation=GEGLU, intermediate_size=mlp_size)
        super().__init__(config, prefix, attention, mlp)
        self.moe = Gemma4Experts(config, prefix, settings) if settings.enable_moe_block else None
        input_size = settings.hidden_size_per_layer_input
        self.per_layer_input = PerLayerInput(config, index, input_size) if input_size else None
        self.layer_scalar = Scalar(f"{prefix}.layer_scalar")

    def forward[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], residual_stream: ResidualStream[A]
    ) -> None:
        self.add_attention(context, residual_stream)
        update, factor = (
            self.compute_mlp(context, residual_stream),
            context.weights.scalars[self.layer_scalar],
        )
        if self.moe:
            update = self.moe.forward(context, residual_stream, update)
        residual = self.post_feedforward_layernorm.normalize_and_add(
            context, update, residual_stream.residual, 1.0 if self.per_layer_input else factor
        )
        if self.per_layer_input:
            residual = self.per_layer_input.forward(context, residual, factor)
        residual_stream.residual = residual


class Gemma4ForCausalLM(gemma3.GemmaForCausalLM):
    def __init__(self, config: ModelConfig, layers: list[DecoderLayer]) -> None:
        super().__init__(config, layers)
        settings = config.get_family_settings(Gemma4Settings)
        self.per_layer = PerLayerEmbedding(config, settings) if settings.hidden_size_per_layer_input else None

    def embed_inputs[A, W, C, B](self, context: ForwardContext[A, W, C, B]) -> A:
        token_embeddings = super().embed_inputs(context)
        if self.per_layer:
            context.per_layer_inputs = self.per_layer.forward(context, token_embeddings)
        return token_embeddings


def _build_attention(config: ModelConfig, settings: Gemma4Settings, index: int) -> Attention:
    window, shape = config.windows[index], _get_attention_shape(config, settings, index)
    num_unshared, kv_source = max(0, config.layers - settings.num_kv_shared_layers), None
    if index >= num_unshared:  # it reads the cache of the last unshared layer of its type
        source = max((i for i in range(num_unshared) if config.windows[i] == window), default=None)
        if source is None or _get_attention_shape(config, settings, source) != shape:
            raise LoadError(
                f"With num_kv_shared_layers={settings.num_kv_shared_layers}, layer {index} has no earlier "
                "layer of its type and shape to share a KV cache with."
            )
        kv_source = f"layers.{source}.self_attn"
    return Attention(
        config,
        f"layers.{index}.self_attn",
        shape,
        sliding_window=window or None,
        qkv_bias=config.qkv_bias,
        output_bias=config.out_bias,
        qk_norm=True,
        scale=1.0,
        normalize_values=True,
        keys_as_values=settings.attention_k_eq_v and not window,
        kv_source=kv_source,
    )


def _get_attention_shape(config: ModelConfig, settings: Gemma4Settings, index: int) -> AttentionShape:
    overrides, heads = LayerOverrides(), config.heads
    if settings.per_layer_config is not None:
        overrides = settings.per_layer_config.get(index, overrides)
    elif not config.windows[index]:
        num_kv_heads = settings.num_global_key_value_heads if settings.attention_k_eq_v else None
        overrides = LayerOverrides(head_dim=settings.global_head_dim, num_key_value_heads=num_kv_heads)
    return build_attention_shape(
        heads.num_heads,
        overrides.num_key_value_heads or heads.num_kv_heads,
        overrides.head_dim or heads.head_dim,
    )


CONFIG_DEFAULTS = gemma3.CONFIG_DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
}
UNIFIED_CONFIG_DEFAULTS = CONFIG_DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
FAMILIES = {
    f"{name}_text": Family(Gemma4DecoderLayer, defaults, Gemma4Settings, Gemma4ForCausalLM, wrapper_type=name)
    for name, defaults in [("gemma4", CONFIG_DEFAULTS), ("gemma4_unified", UNIFIED_CONFIG_DEFAULTS)]
}
