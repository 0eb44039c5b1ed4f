"""Mistral, Ministral and Ministral 3: Llama's layer, with sliding windows or with query scaling."""

from toolkit.models.families import Family, llama

CONFIG_DEFAULTS = llama.CONFIG_DEFAULTS | {
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "use_sliding_window": True,
    "sliding_window": 4096,
}
MINISTRAL3_CONFIG_DEFAULTS = CONFIG_DEFAULTS | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 262144,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16.0,
        "original_max_position_embeddings": 16384,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.1,
    },
}
FAMILIES = {
    "mistral": Family(llama.build_layer, CONFIG_DEFAULTS, wrapper_type="mistral3"),
    "ministral": Family(llama.build_layer, CONFIG_DEFAULTS),
    "ministral3": Family(llama.build_layer, MINISTRAL3_CONFIG_DEFAULTS),
}
