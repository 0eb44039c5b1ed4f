"""Llama 3 and SmolLM2."""

from typing import Any

from toolkit.models.config import ModelConfig
from toolkit.models.families import Family
from toolkit.models.layers import Attention, DecoderLayer, GatedMLP


def build_attention(config: ModelConfig, index: int, **options: Any) -> Attention:
    """`options` are further arguments of Attention."""
    return Attention(
        config,
        f"layers.{index}.self_attn",
        config.heads,
        sliding_window=config.windows[index] or None,
        qkv_bias=config.qkv_bias,
        output_bias=config.out_bias,
        **options,
    )


def build_layer(config: ModelConfig, index: int, qk_norm: bool = False) -> DecoderLayer:
    prefix, attention = f"layers.{index}", build_attention(config, index, qk_norm=qk_norm)
    return DecoderLayer(config, prefix, attention, GatedMLP(config, f"{prefix}.mlp", bias=config.mlp_bias))


CONFIG_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "use_sliding_window": False,
}
FAMILIES = {"llama": Family(build_layer, CONFIG_DEFAULTS)}
