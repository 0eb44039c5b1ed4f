"""The configs of real models, in the form of config.json, for checkpoints of random weights."""

from typing import Any

from toolkit.models.families.gpt_oss import CONFIG_DEFAULTS as GPT_OSS_CONFIG_DEFAULTS
from toolkit.models.families.mistral import MINISTRAL3_CONFIG_DEFAULTS

FP8_CONFIGS = {
    "block": {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    },
    "tensor": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
}


def apply_overrides(raw_config: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Override keys of a preset. With fewer layers, it keeps one of each type and shares KV where it can."""
    raw_config = raw_config | settings
    if "layer_types" not in raw_config or "layer_types" in settings:
        return raw_config
    layer_types = raw_config["layer_types"] = raw_config["layer_types"][: raw_config["num_hidden_layers"]]
    if "full_attention" not in layer_types:
        layer_types[-1:] = ["full_attention"]
    if "num_kv_shared_layers" in raw_config and "num_kv_shared_layers" not in settings:
        num_later_layers = len(layer_types) - layer_types.index("full_attention") - 1
        raw_config["num_kv_shared_layers"] = min(raw_config["num_kv_shared_layers"], num_later_layers)
    return raw_config


def _make_config(
    model_type: str,
    num_layers: int,
    hidden_size: int,
    intermediate_size: int,
    heads: tuple[int, int, int],
    **overrides: Any,
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": num_layers,
        "hidden_size": hidden_size,
        "intermediate_size": intermediate_size,
        "num_attention_heads": heads[0],
        "num_key_value_heads": heads[1],
        "head_dim": heads[2],
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    } | overrides


_QWEN = {"vocab_size": 151936, "rope_theta": 1e6, "rms_norm_eps": 1e-6, "eos_token_id": [151645, 151643]}
_QWEN3 = _QWEN | {"max_position_embeddings": 40960}
_MISTRAL = {"vocab_size": 131072, "sliding_window": None, "eos_token_id": 2}

MODEL_PRESETS: dict[str, dict[str, Any]] = {
    "SmolLM2-135M": _make_config("llama", 30, 576, 1536, (9, 3, 64))
    | {
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "rope_theta": 1e5,
        "tie_word_embeddings": True,
        "eos_token_id": 2,
    },
    "Llama-3.1-8B": _make_config("llama", 32, 4096, 14336, (32, 8, 128))
    | {
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "eos_token_id": [128001, 128008, 128009],
    },
    "Qwen2.5-7B": _make_config("qwen2", 28, 3584, 18944, (28, 4, 128), **_QWEN)
    | {"vocab_size": 152064, "max_position_embeddings": 32768},
    "Qwen3-0.6B": _make_config("qwen3", 28, 1024, 3072, (16, 8, 128), **_QWEN3, tie_word_embeddings=True),
    "Qwen3-8B": _make_config("qwen3", 36, 4096, 12288, (32, 8, 128), **_QWEN3),
    "Ministral-8B": _make_config("ministral", 36, 4096, 12288, (32, 8, 128), **_MISTRAL)
    | {
        "max_position_embeddings": 32768,
        "rope_theta": 1e8,
        "sliding_window": 32768,
        "layer_types": ["full_attention", *["sliding_attention"] * 3] * 9,
    },
    "Mistral-Small-3.1-24B": _make_config("mistral", 40, 5120, 32768, (32, 8, 128), **_MISTRAL)
    | {"max_position_embeddings": 131072, "rope_theta": 1e9},
    "Ministral-3-8B": _make_config("ministral3", 34, 4096, 14336, (32, 8, 128), **_MISTRAL)
    | {"max_position_embeddings": 262144, "rope_parameters": MINISTRAL3_CONFIG_DEFAULTS["rope_parameters"]},
}

_QWEN3_5 = {
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10_000_000, "partial_rotary_factor": 0.25},
    "layer_types": [*["linear_attention"] * 3, "full_attention"] * 16,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "eos_token_id": 248044,
}
_GEMMA = {
    "vocab_size": 262144,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "layer_types": [*["sliding_attention"] * 5, "full_attention"] * 6,
    "sliding_window": 1024,
    "eos_token_id": 1,
}
_GEMMA4 = _GEMMA | {"global_head_dim": 512, "final_logit_softcapping": 30.0}
MODEL_PRESETS |= {
    "Mixtral-8x7B": _make_config("mixtral", 32, 4096, 14336, (32, 8, 128), **_MISTRAL)
    | {
        "vocab_size": 32000,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "Qwen3-30B-A3B": _make_config("qwen3_moe", 48, 2048, 6144, (32, 4, 128), **_QWEN3)
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "Qwen3.5-0.8B": _make_config("qwen3_5_text", 24, 1024, 3584, (8, 2, 256), **_QWEN3_5)
    | {"linear_num_value_heads": 16, "tie_word_embeddings": True},
    "Qwen3.5-27B": _make_config("qwen3_5_text", 64, 5120, 17408, (24, 4, 256), **_QWEN3_5)
    | {"linear_num_value_heads": 48},
    "Qwen3.5-35B-A3B": _make_config("qwen3_5_moe_text", 40, 2048, 512, (16, 2, 256), **_QWEN3_5)
    | {
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
    "Gemma-3-1B": _make_config("gemma3_text", 26, 1152, 6912, (4, 1, 256), **_GEMMA)
    | {"max_position_embeddings": 32768, "sliding_window": 512, "query_pre_attn_scalar": 256},
    "Gemma-4-E2B": _make_config("gemma4_text", 35, 1536, 6144, (8, 1, 256), **_GEMMA4)
    | {
        "max_position_embeddings": 131072,
        "sliding_window": 512,
        "layer_types": [*["sliding_attention"] * 4, "full_attention"] * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
    },
    "Gemma-4-26B-A4B": _make_config("gemma4_text", 30, 2816, 2112, (16, 8, 256), **_GEMMA4)
    | {
        "max_position_embeddings": 262144,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 2,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "gpt-oss-20b": _make_config("gpt_oss", 24, 2880, 2880, (64, 8, 64))
    | {
        "vocab_size": 201088,
        "max_position_embeddings": 131072,
        "rope_theta": 150000,
        "rope_scaling": GPT_OSS_CONFIG_DEFAULTS["rope_parameters"],
        "attention_bias": True,
        "sliding_window": 128,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
        "eos_token_id": 200002,
    },
}
# Trim each pattern of layer types to its model's length.
MODEL_PRESETS = {name: apply_overrides(preset, {}) for name, preset in MODEL_PRESETS.items()}
MODEL_PRESETS["Qwen3-30B-A3B-FP8"] = MODEL_PRESETS["Qwen3-30B-A3B"] | {
    "quantization_config": FP8_CONFIGS["block"]
}
MODEL_PRESETS["Qwen3-8B-FP8"] = MODEL_PRESETS["Qwen3-8B"] | {"quantization_config": FP8_CONFIGS["block"]}
MODEL_PRESETS["Qwen3-32B-FP8"] = _make_config("qwen3", 64, 5120, 25600, (64, 8, 128), **_QWEN3) | {
    "quantization_config": FP8_CONFIGS["block"]
}
MODEL_PRESETS["Ministral-3-8B-FP8"] = MODEL_PRESETS["Ministral-3-8B"] | {
    "quantization_config": FP8_CONFIGS["tensor"]
}
