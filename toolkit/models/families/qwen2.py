"""Qwen2 and Qwen2.5: Llama's layer, with biases on the Q, K and V projections."""

from toolkit.models.families import Family, llama

CONFIG_DEFAULTS = llama.CONFIG_DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
FAMILIES = {"qwen2": Family(llama.build_layer, CONFIG_DEFAULTS | {"qkv_bias": True})}
