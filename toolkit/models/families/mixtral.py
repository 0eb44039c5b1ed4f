"""Mixtral: Mistral's attention, and a mixture of experts."""

from pydantic import AliasChoices, Field

from toolkit.models.config import ModelConfig
from toolkit.models.families import Family, llama, mistral
from toolkit.models.layers import DecoderLayer, Experts, SparseMoE
from toolkit.models.validation import ExpertCount, FamilySettings

# transformers accepts either key for Mixtral, Qwen3-MoE and gpt-oss.
NUM_EXPERTS_KEYS = AliasChoices("num_experts", "num_local_experts")


class MixtralSettings(FamilySettings):
    num_experts: ExpertCount = Field(8, validation_alias=NUM_EXPERTS_KEYS)
    num_experts_per_tok: ExpertCount = 2


def build_layer(config: ModelConfig, index: int) -> DecoderLayer:
    settings, prefix = config.get_family_settings(MixtralSettings), f"layers.{index}"
    experts = Experts(
        config, f"{prefix}.mlp", settings.num_experts, settings.num_experts_per_tok, config.intermediate_size
    )
    return DecoderLayer(config, prefix, llama.build_attention(config, index), SparseMoE(experts))


CONFIG_DEFAULTS = mistral.CONFIG_DEFAULTS | {
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "default_theta": 1e6,
}
FAMILIES = {"mixtral": Family(build_layer, CONFIG_DEFAULTS, MixtralSettings)}
