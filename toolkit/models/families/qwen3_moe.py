"""Qwen3-MoE: Qwen3's attention, and a mixture of experts in some or all layers."""

from typing import Any

from pydantic import Field

from toolkit.models.config import ModelConfig
from toolkit.models.families import Family, llama, mixtral, qwen2
from toolkit.models.layers import DecoderLayer, Experts, SparseMoE
from toolkit.models.validation import DimensionSize, ExpertCount, FamilySettings, LayerCount


class Qwen3MoeSettings(FamilySettings):
    num_experts: ExpertCount = Field(128, validation_alias=mixtral.NUM_EXPERTS_KEYS)
    num_experts_per_tok: ExpertCount = 8
    moe_intermediate_size: DimensionSize = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: LayerCount = 1
    mlp_only_layers: tuple[int, ...] | None = ()

    def get_common_settings(self) -> dict[str, Any]:
        return {"max_window_layers": 0, "layer_types": None}  # unlike in Qwen3, a window covers every layer


def build_layer(config: ModelConfig, index: int) -> DecoderLayer:
    settings, prefix = config.get_family_settings(Qwen3MoeSettings), f"layers.{index}"
    if index in (settings.mlp_only_layers or ()) or (index + 1) % settings.decoder_sparse_step:
        return llama.build_layer(config, index, qk_norm=True)
    experts = Experts(
        config,
        f"{prefix}.mlp",
        settings.num_experts,
        settings.num_experts_per_tok,
        settings.moe_intermediate_size,
    )
    attention = llama.build_attention(config, index, qk_norm=True)
    return DecoderLayer(config, prefix, attention, SparseMoE(experts, renormalize=settings.norm_topk_prob))


CONFIG_DEFAULTS = qwen2.CONFIG_DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "qk_norm": True,
}
FAMILIES = {"qwen3_moe": Family(build_layer, CONFIG_DEFAULTS, Qwen3MoeSettings)}
