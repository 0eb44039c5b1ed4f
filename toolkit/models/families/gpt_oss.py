"""gpt-oss: attention sinks, alternating sliding windows, and experts with a clamped SwiGLU, in MXFP4."""

from typing import Any

from pydantic import Field, PositiveFloat

from toolkit.models.config import ModelConfig
from toolkit.models.families import Family, llama, mixtral
from toolkit.models.layers import DecoderLayer, Experts, SparseMoE
from toolkit.models.validation import ExpertCount, FamilySettings
from toolkit_kernels.activation import GatedActivation


class GptOssSettings(FamilySettings):
    num_experts: ExpertCount = Field(128, validation_alias=mixtral.NUM_EXPERTS_KEYS)
    num_experts_per_tok: ExpertCount = 4
    swiglu_alpha: PositiveFloat = 1.702
    swiglu_limit: PositiveFloat = 7.0

    def get_common_settings(self) -> dict[str, Any]:
        return {"full_attention_period": 2}


def build_layer(config: ModelConfig, index: int) -> DecoderLayer:
    settings, prefix = config.get_family_settings(GptOssSettings), f"layers.{index}"
    sizes = settings.num_experts, settings.num_experts_per_tok, config.intermediate_size
    moe = SparseMoE(
        Experts(config, f"{prefix}.mlp", *sizes, is_interleaved=True),
        router_name="router",
        router_bias=True,
        activation=GatedActivation("clamped_silu", settings.swiglu_alpha, settings.swiglu_limit),
    )
    return DecoderLayer(config, prefix, llama.build_attention(config, index, sinks=True), moe)


CONFIG_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
    "default_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
FAMILIES = {"gpt_oss": Family(build_layer, CONFIG_DEFAULTS, GptOssSettings, supports_mxfp4=True)}
