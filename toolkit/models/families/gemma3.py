"""Gemma 3: a norm before and after each block, GeGLU, and separate RoPE for sliding and global layers."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, PositiveFloat

from toolkit.models.config import ModelConfig
from toolkit.models.families import Family, llama
from toolkit.models.layers import Attention, CausalLM, DecoderLayer, ForwardContext, GatedMLP, RMSNorm
from toolkit.models.validation import FamilySettings, LayerCount
from toolkit_kernels.activation import GEGLU
from toolkit_kernels.interface import ResidualStream

RopeByLayerType = dict[Literal["full_attention", "sliding_attention"], dict[str, Any] | None]


class GemmaSettings(FamilySettings):
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    hidden_act: Any = None  # transformers ignores it
    final_logit_softcapping: PositiveFloat | None = None


class Gemma3Settings(GemmaSettings):
    query_pre_attn_scalar: PositiveFloat = 256
    use_bidirectional_attention: Literal[False] | None = False
    sliding_window_pattern: LayerCount = Field(
        6, validation_alias=AliasChoices("sliding_window_pattern", "_sliding_window_pattern")
    )
    rope_parameters: RopeByLayerType | None = None
    # Before transformers 5. The first two apply to the global layers.
    rope_scaling: dict[str, Any] | None = None
    rope_theta: float = 1e6
    rope_local_base_freq: float = 1e4

    def get_common_settings(self) -> dict[str, Any]:
        by_type = self.rope_parameters or {}
        full_rope, sliding_rope = by_type.get("full_attention") or {}, by_type.get("sliding_attention") or {}
        return {
            "full_attention_period": self.sliding_window_pattern,
            "rope_scaling": None,
            "rope_parameters": {"rope_theta": self.rope_theta} | full_rope | (self.rope_scaling or {}),
            "sliding_rope_parameters": {"rope_theta": self.rope_local_base_freq} | sliding_rope,
        }


class GemmaDecoderLayer(DecoderLayer[Attention, GatedMLP]):
    """Each block's output is normalized as it is added, so the residual stream has no pending update."""

    def __init__(self, config: ModelConfig, prefix: str, self_attn: Attention, mlp: GatedMLP) -> None:
        super().__init__(config, prefix, self_attn, mlp)
        self.pre_feedforward_layernorm = RMSNorm.from_config(config, f"{prefix}.pre_feedforward_layernorm")
        self.post_feedforward_layernorm = RMSNorm.from_config(config, f"{prefix}.post_feedforward_layernorm")

    def forward[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], residual_stream: ResidualStream[A]
    ) -> None:
        self.add_attention(context, residual_stream)
        update = self.compute_mlp(context, residual_stream)
        residual_stream.residual = self.post_feedforward_layernorm.normalize_and_add(
            context, update, residual_stream.residual
        )

    def add_attention[A, W, C, B](
        self, context: ForwardContext[A, W, C, B], stream: ResidualStream[A]
    ) -> None:
        attended = self.self_attn.attend(context, stream, self.input_layernorm)
        update = context.kernels.linear(attended, context.weights.packed[self.self_attn.o_proj])
        stream.residual = self.post_attention_layernorm.normalize_and_add(context, update, stream.residual)

    def compute_mlp[A, W, C, B](self, context: ForwardContext[A, W, C, B], stream: ResidualStream[A]) -> A:
        hidden_states = self.mlp.activate(context, stream, self.pre_feedforward_layernorm)
        return context.kernels.linear(hidden_states, context.weights.packed[self.mlp.down_proj])


class GemmaForCausalLM(CausalLM):
    def __init__(self, config: ModelConfig, layers: list[DecoderLayer]) -> None:
        super().__init__(config, layers)
        self.embed_tokens.scale = config.hidden_size**0.5
        self.lm_head.soft_cap = config.get_family_settings(GemmaSettings).final_logit_softcapping


def build_layer(config: ModelConfig, index: int) -> DecoderLayer:
    prefix, scale = (
        f"layers.{index}",
        config.get_family_settings(Gemma3Settings).query_pre_attn_scalar ** -0.5,
    )
    attention = llama.build_attention(config, index, qk_norm=True, scale=scale)
    return GemmaDecoderLayer(config, prefix, attention, GatedMLP(config, f"{prefix}.mlp", activation=GEGLU))


CONFIG_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
}
FAMILIES = {
    "gemma3_text": Family(
        build_layer,
        CONFIG_DEFAULTS,
        Gemma3Settings,
        GemmaForCausalLM,
        wrapper_type="gemma3",
        wrapper_overrides={"final_logit_softcapping": None},  # transformers' multimodal class applies none
        zero_centered_norms=True,
    )
}
