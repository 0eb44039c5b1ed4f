"""Checkpoints of random weights: small ones in the real file formats, and full-size ones with no files."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from toolkit.errors import LoadError
from toolkit.models.checkpoint import Checkpoint
from toolkit.models.config import ModelConfig
from toolkit.models.config_parser import parse_config
from toolkit.models.formats import (
    FORMATS,
    HF,
    MISTRAL,
    MISTRAL_TENSOR_NAME_MAPPING,
    CheckpointFormat,
    permute_rotary_rows,
)
from toolkit.models.generation_config import parse_eos_ids
from toolkit.models.layers.embedding import LM_HEAD
from toolkit.models.presets import FP8_CONFIGS, MODEL_PRESETS, apply_overrides
from toolkit.models.random_tensors import make_random_tensors
from toolkit.models.validation import FamilySettings
from toolkit.models.weight_shapes import get_scale_name

# For each family: the preset that its small checkpoint is based on, and its packaged tokenizer.
FAMILY_PRESETS = {
    "llama": ("Llama-3.1-8B", "llama3"),
    "qwen2": ("Qwen2.5-7B", "qwen3"),
    "qwen3": ("Qwen3-8B", "qwen3"),
    "mistral": ("Mistral-Small-3.1-24B", "tekken"),
    "ministral": ("Ministral-8B", "tekken"),
    "ministral3": ("Ministral-3-8B", "tekken"),
    "mixtral": ("Mixtral-8x7B", "sentencepiece"),
    "qwen3_moe": ("Qwen3-30B-A3B", "qwen3"),
    "qwen3_5_text": ("Qwen3.5-27B", "qwen3"),
    "qwen3_5_moe_text": ("Qwen3.5-35B-A3B", "qwen3"),
    # No package holds the tokenizers of these three.
    "gemma3_text": ("Gemma-3-1B", "qwen3"),
    "gemma4_text": ("Gemma-4-E2B", "qwen3"),
    "gpt_oss": ("gpt-oss-20b", "qwen3"),
}
SMALL = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
# These apply only to a preset that has the key.
SMALL_FAMILY_SETTINGS = {
    "num_experts": 6,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 16,
}


def get_small_settings(preset_name: str) -> dict[str, Any]:
    """The `settings` that shrink a preset, except for its vocabulary, and keep its features."""
    preset = MODEL_PRESETS[preset_name]
    settings: dict[str, Any] = SMALL | {
        key: value for key, value in SMALL_FAMILY_SETTINGS.items() if preset.get(key)
    }
    if preset.get("num_kv_shared_layers"):
        layer_types = ["sliding_attention", "full_attention"] * 2
        settings |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": layer_types}
    return settings


def random_checkpoint(
    name: str, *, seed: int = 0, device: torch.device | str = "cpu", **settings: Any
) -> Checkpoint:
    """A full-size preset with random weights, for benchmarks. It has no files and no tokenizer.

    `settings` override keys of its config.json. The tensors are created on `device`, and their values do not
    depend on it.
    """
    if name not in MODEL_PRESETS:
        raise LoadError(f"Unknown model preset {name!r}; expected one of: {', '.join(MODEL_PRESETS)}.")
    raw_config = apply_overrides(MODEL_PRESETS[name], settings)
    config = parse_config(raw_config)
    tensors = make_random_tensors(config, seed, device)
    return Checkpoint(name, HF.name, config, lambda: nullcontext(dict(tensors)), parse_eos_ids(raw_config))


def write_checkpoint(
    output_directory: str | Path,
    family: str,
    *,
    format: str = "hf",
    fp8: str | None = None,
    vision: bool = False,
    shards: int = 1,
    tokenizer: bool = True,
    seed: int = 0,
    **settings: Any,
) -> Path:
    """Write a small model of a family in `FAMILY_PRESETS`. A seed gives the same model in both formats.

    `fp8` is "block" or "tensor". `vision` wraps it in Mistral's multimodal config. `tokenizer` copies a real
    tokenizer; without it, the config has no EOS id. `settings` override keys of config.json.
    """
    output_directory, checkpoint_format = Path(output_directory), FORMATS[format]
    preset_name, tokenizer_name = FAMILY_PRESETS[family]
    raw_config = apply_overrides(
        MODEL_PRESETS[preset_name],
        get_small_settings(preset_name) | ({} if tokenizer else {"eos_token_id": None}) | settings,
    )
    if tokenizer and tokenizer_name == "sentencepiece" and "vocab_size" not in settings:
        raw_config["vocab_size"] = 32768  # the packaged version has 768 more tokens than Mixtral-8x7B's
    if fp8:
        raw_config["quantization_config"] = FP8_CONFIGS[fp8]
    config = parse_config(raw_config)
    tensors = {name: stored.read() for name, stored in make_random_tensors(config, seed).items()}
    if fp8 == "tensor":
        quantized_modules = [
            name.removesuffix("weight") for name in tensors if get_scale_name(name) in tensors
        ]
        tensors |= {module + "activation_scale": torch.tensor(0.05) for module in quantized_modules}

    output_directory.mkdir(parents=True, exist_ok=True)
    if tokenizer:
        from toolkit.tokens.packaged import packaged_folder

        shutil.copytree(packaged_folder(tokenizer_name), output_directory, dirs_exist_ok=True)
    if checkpoint_format is MISTRAL:
        raw_config, tensors = _convert_to_mistral(config, tensors, vision)
    else:
        raw_config, tensors = _convert_to_hf(raw_config, tensors, vision)
    _write_json(output_directory / checkpoint_format.config_file, raw_config)
    _write_shards(output_directory, checkpoint_format, tensors, shards)
    return output_directory


def _convert_to_hf(
    raw_config: dict[str, Any], tensors: dict[str, Tensor], vision: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    prefix = "language_model." if vision else ""
    stored = {
        prefix + ("" if name.startswith(LM_HEAD) else "model.") + name: t for name, t in tensors.items()
    }
    if not vision:
        return raw_config, stored
    stored["vision_tower.ln_pre.weight"] = torch.ones(16)
    stored["multi_modal_projector.norm.weight"] = torch.ones(16)
    outer_config = {
        key: raw_config.pop(key) for key in ("torch_dtype", "quantization_config") if key in raw_config
    }
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision_config = {"model_type": "pixtral"} | sizes
    return {
        "model_type": "mistral3",
        "text_config": raw_config,
        "vision_config": vision_config,
    } | outer_config, stored


def _convert_to_mistral(
    config: ModelConfig, tensors: dict[str, Tensor], vision: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    mistral_names = {hf_name: name for name, hf_name in MISTRAL_TENSOR_NAME_MAPPING.items()}
    stored = {}
    for name, tensor in tensors.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = tensor[permute_rotary_rows(torch.arange(len(tensor)), config.heads.head_dim).argsort()]
        stored[".".join(mistral_names.get(part, part) for part in name.split("."))] = tensor
    params = _build_mistral_params(config)
    if vision:
        params["vision_encoder"] = {"hidden_size": 16, "num_hidden_layers": 1}
        stored["vision_encoder.transformer.layers.0.attention.wq.weight"] = torch.ones(16, 16)
        stored["pre_mm_projector_norm.weight"] = torch.ones(16)
    return params, stored


def _build_mistral_params(config: ModelConfig) -> dict[str, Any]:
    rope = config.rope
    if (
        config.qk_norm
        or config.qkv_bias
        or config.family_settings != FamilySettings()
        or config.fp8 == "block"
        or rope.rope_type not in ("default", "yarn")
    ):
        raise LoadError(f"Mistral's format cannot represent this {config.family} model.")
    params: dict[str, Any] = {
        "dim": config.hidden_size,
        "n_layers": config.layers,
        "head_dim": config.heads.head_dim,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.heads.num_heads,
        "n_kv_heads": config.heads.num_kv_heads,
        "rope_theta": rope.rope_theta,
        "norm_eps": config.eps,
        "vocab_size": config.vocab_size,
        "tied_embeddings": config.tied,
        "max_position_embeddings": config.max_positions,
    }
    if any(config.windows):
        params["sliding_window"] = [window or None for window in config.windows]
    if rope.rope_type == "yarn":
        params["yarn"] = {
            "original_max_position_embeddings": rope.original_max_position_embeddings,
            "factor": rope.factor,
            "apply_scale": not rope.mscale_all_dim,
            "beta": rope.beta_fast or 32,
            "alpha": rope.beta_slow or 1,
        }
    if config.query_scaling:
        params["llama_4_scaling"] = config.query_scaling.model_dump()
    if config.fp8:
        params["quantization"] = {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}
    return params


def _write_shards(
    output_directory: Path, checkpoint_format: CheckpointFormat, tensors: dict[str, Tensor], num_shards: int
) -> None:
    """Round-robin, so that a weight and its scales are in different shards, as in some real checkpoints."""
    weight_map: dict[str, str] = {}
    for shard in range(num_shards):
        suffix = f"-{shard + 1:05}-of-{num_shards:05}" if num_shards > 1 else ""
        filename, names = f"{checkpoint_format.stem}{suffix}.safetensors", list(tensors)[shard::num_shards]
        save_file({name: tensors[name] for name in names}, output_directory / filename, {"format": "pt"})
        weight_map |= dict.fromkeys(names, filename)
    if num_shards > 1:
        _write_json(
            output_directory / checkpoint_format.index_file, {"metadata": {}, "weight_map": weight_map}
        )


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2), encoding="utf-8")
