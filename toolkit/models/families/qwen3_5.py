"""Qwen3.5 and its MoE: gated DeltaNet in most layers, and gated attention with partial RoPE in the rest."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from toolkit.models.config import ModelConfig
from toolkit.models.errors import make_unsupported_error
from toolkit.models.families import Family, llama
from toolkit.models.layers import DecoderLayer, Experts, GatedDeltaNet, GatedMLP, SparseMoE
from toolkit.models.validation import DimensionSize, ExpertCount, FamilySettings, LayerCount
from toolkit_kernels.recurrent import DeltaNetShape


class Qwen35Settings(FamilySettings):
    # Multimodal RoPE has three axes, which all equal the position for text.
    ignored_rope_keys = ("mrope_section", "mrope_interleaved")

    num_hidden_layers: LayerCount
    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: LayerCount = 4
    linear_num_key_heads: DimensionSize = 16
    linear_num_value_heads: DimensionSize = 32
    linear_key_head_dim: DimensionSize = 128
    linear_value_head_dim: DimensionSize = 128
    linear_conv_kernel_dim: int = Field(4, ge=1, le=16)
    partial_rotary_factor: float | None = 0.25
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish"] | None = None

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not divisible by linear_num_key_heads")
        if self.layer_types is not None and len(self.layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types has {len(self.layer_types)} entries for {self.num_hidden_layers} layers"
            )
        if all(map(self.is_linear_attention, range(self.num_hidden_layers))):
            raise make_unsupported_error("layer_types", "linear_attention only")
        return self

    def is_linear_attention(self, index: int) -> bool:
        if self.layer_types is None:
            return (index + 1) % self.full_attention_interval > 0
        return self.layer_types[index] == "linear_attention"

    def get_common_settings(self) -> dict[str, Any]:
        return {
            "layer_types": None,
            "sliding_window": None,
            "partial_rotary_factor": self.partial_rotary_factor,
        }


class Qwen35MoeSettings(Qwen35Settings):
    num_experts: ExpertCount = 256
    num_experts_per_tok: ExpertCount = 8
    moe_intermediate_size: DimensionSize = 512
    shared_expert_intermediate_size: DimensionSize = 512

    def get_common_settings(self) -> dict[str, Any]:
        return super().get_common_settings() | {"intermediate_size": self.shared_expert_intermediate_size}


def build_layer(config: ModelConfig, index: int) -> DecoderLayer:
    settings, prefix = config.get_family_settings(Qwen35Settings), f"layers.{index}"
    mlp: GatedMLP | SparseMoE = GatedMLP(config, f"{prefix}.mlp")
    if isinstance(settings, Qwen35MoeSettings):
        sizes = settings.moe_intermediate_size, settings.shared_expert_intermediate_size
        mlp = SparseMoE(
            Experts(config, f"{prefix}.mlp", settings.num_experts, settings.num_experts_per_tok, *sizes)
        )
    if not settings.is_linear_attention(index):
        return DecoderLayer(
            config, prefix, llama.build_attention(config, index, qk_norm=True, output_gate=True), mlp
        )
    shape = DeltaNetShape(
        settings.linear_num_key_heads,
        settings.linear_num_value_heads,
        settings.linear_key_head_dim,
        settings.linear_value_head_dim,
        settings.linear_conv_kernel_dim,
    )
    return DecoderLayer(config, prefix, GatedDeltaNet(config, f"{prefix}.linear_attn", shape), mlp)


CONFIG_DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
}
MOE_CONFIG_DEFAULTS = CONFIG_DEFAULTS | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
}
FAMILIES = {
    f"{name}_text": Family(build_layer, defaults, schema, wrapper_type=name, zero_centered_norms=True)
    for name, defaults, schema in [
        ("qwen3_5", CONFIG_DEFAULTS, Qwen35Settings),
        ("qwen3_5_moe", MOE_CONFIG_DEFAULTS, Qwen35MoeSettings),
    ]
}
