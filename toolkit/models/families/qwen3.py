"""Qwen3, which applies RMSNorm to each query and key head."""

from toolkit.models.config import ModelConfig
from toolkit.models.families import Family, llama, qwen2
from toolkit.models.layers import DecoderLayer


def build_layer(config: ModelConfig, index: int) -> DecoderLayer:
    return llama.build_layer(config, index, qk_norm=config.qk_norm)


FAMILIES = {"qwen3": Family(build_layer, qwen2.CONFIG_DEFAULTS | {"head_dim": 128, "qk_norm": True})}
