"""Parsing a config.json into a ModelConfig. A setting that is not implemented raises LoadError."""

from itertools import cycle, islice
from typing import Annotated, Any, Literal

import torch
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt

from toolkit.errors import LoadError
from toolkit.models.config import ModelConfig
from toolkit.models.errors import UnsupportedModelError, make_unsupported_error
from toolkit.models.registry import FAMILIES, WRAPPER_TYPES, build_architecture
from toolkit.models.rope import QueryScaling, RopeParameters
from toolkit.models.validation import (
    DimensionSize,
    FamilySettings,
    LayerCount,
    build_attention_shape,
    validate_settings,
)
from toolkit_kernels.interface import AttentionShape

# Settings that are implemented for one value only. An absent or null key means that value.
FIXED_SETTINGS = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "is_causal": True,
    "dual_chunk_attention_config": None,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "per_layer_config": None,
}
# Keys of HFConfig that come from `FamilySettings.get_common_settings`, and never from config.json.
DERIVED_KEYS = ("full_attention_period", "sliding_rope_parameters")


class QuantizationConfig(BaseModel):
    quant_method: Literal["fp8", "mxfp4"]
    activation_scheme: str | None = None
    fmt: Literal["e4m3"] = "e4m3"
    scale_fmt: Literal["float"] | None = None
    weight_block_size: tuple[Literal[128], Literal[128]] | None = None


class HFConfig(BaseModel):
    """The keys of config.json that are read."""

    architectures: list[str] | None = None
    vocab_size: DimensionSize
    hidden_size: DimensionSize
    intermediate_size: DimensionSize
    num_hidden_layers: LayerCount
    num_attention_heads: DimensionSize
    num_key_value_heads: DimensionSize | None = None
    head_dim: DimensionSize | None = None
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat
    dtype: Literal["bfloat16", "float16", "float32"] | None = None
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    qkv_bias: bool = False
    qk_norm: bool = False
    rope_parameters: RopeParameters
    sliding_rope_parameters: RopeParameters | None = None
    llama_4_scaling: QueryScaling | None = None
    quantization_config: QuantizationConfig | None = None
    use_sliding_window: bool = True
    # A list, in Mistral's format, is a pattern that repeats over the layers.
    sliding_window: PositiveInt | Annotated[list[PositiveInt | None], Field(min_length=1)] | None = None
    max_window_layers: int = 0  # despite its name, the number of first layers without a window
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    full_attention_period: LayerCount | None = None  # without layer_types: every such layer has no window


def parse_config(raw_config: dict[str, Any]) -> ModelConfig:
    """Parse the contents of a config.json, written by any version of transformers."""
    raw_config = get_text_config(raw_config)
    model_type = raw_config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        supported = ", ".join([*FAMILIES, *WRAPPER_TYPES])
        raise UnsupportedModelError(
            f"The model_type {model_type!r} is not supported; expected one of: {supported}."
        )
    family = FAMILIES[model_type]
    family_keys = family.settings_schema.model_fields
    for name, value in FIXED_SETTINGS.items():
        if name not in family_keys and raw_config.get(name) not in (None, value):
            raise make_unsupported_error(name, raw_config[name])

    raw_config = family.config_defaults | raw_config
    family_settings = validate_settings(family.settings_schema, raw_config)
    raw_config |= dict.fromkeys(DERIVED_KEYS) | family_settings.get_common_settings()
    if sliding_rope := raw_config["sliding_rope_parameters"]:
        sliding_config = raw_config | {"rope_parameters": sliding_rope}
        raw_config["sliding_rope_parameters"] = _merge_rope_parameters(sliding_config, family_settings)
    raw_config |= {
        "rope_parameters": _merge_rope_parameters(raw_config, family_settings),
        "dtype": raw_config.get("dtype") or raw_config.get("torch_dtype"),
    }
    settings = validate_settings(HFConfig, raw_config)
    for name in settings.architectures or []:
        # Reject a classifier, or custom code that reuses a family's model_type.
        if _simplify_name(name.removesuffix("ForCausalLM")) not in map(_simplify_name, FAMILIES):
            raise make_unsupported_error("architectures", name)
    for rope in filter(None, (settings.rope_parameters, settings.sliding_rope_parameters)):
        # In transformers, the other families rotate whole heads whatever this factor is.
        supports_partial = "partial_rotary_factor" in family_keys or rope.rope_type == "proportional"
        if rope.partial_rotary_factor != 1 and not supports_partial:
            raise make_unsupported_error("partial_rotary_factor", rope.partial_rotary_factor)
    rope, quantization = settings.rope_parameters, settings.quantization_config
    method = quantization and quantization.quant_method
    if method == ("fp8" if family.supports_mxfp4 else "mxfp4"):
        raise make_unsupported_error("quant_method", method)
    fp8 = quantization if method == "fp8" else None
    config = ModelConfig(
        family=model_type,
        layers=settings.num_hidden_layers,
        hidden_size=settings.hidden_size,
        intermediate_size=settings.intermediate_size,
        heads=_get_attention_shape(settings),
        vocab_size=settings.vocab_size,
        max_positions=max(settings.max_position_embeddings, rope.scaled_max_positions),
        dtype=getattr(torch, settings.dtype or "bfloat16"),
        eps=settings.rms_norm_eps,
        windows=_get_sliding_windows(settings),
        rope=rope,
        query_scaling=settings.llama_4_scaling or rope.query_scaling,
        qk_norm=settings.qk_norm,
        qkv_bias=settings.qkv_bias or settings.attention_bias,
        out_bias=settings.attention_bias and not settings.qkv_bias,
        mlp_bias=settings.mlp_bias,
        tied=settings.tie_word_embeddings,
        fp8=None if fp8 is None else "block" if fp8.weight_block_size else "tensor",
        use_input_scales=fp8 is None or fp8.activation_scheme != "dynamic",
        mxfp4=method == "mxfp4",
        sliding_rope=settings.sliding_rope_parameters,
        zero_centered_norms=family.zero_centered_norms,
        family_settings=family_settings,
    )
    build_architecture(config)  # its layers check the settings that depend on each other
    return config


def get_text_config(raw_config: dict[str, Any]) -> dict[str, Any]:
    """The language model's config, extracted from `text_config` if the model is multimodal."""
    model_type = raw_config.get("model_type")
    if not isinstance(model_type, str) or model_type not in WRAPPER_TYPES:
        return raw_config
    if not isinstance(raw_config.get("text_config"), dict):
        raise LoadError(f"The config of a {model_type} model must have a text_config.")
    inherited_keys = ("dtype", "torch_dtype", "quantization_config", "tie_word_embeddings", "eos_token_id")
    outer_config = {key: raw_config[key] for key in inherited_keys if raw_config.get(key) is not None}
    text_config = {"model_type": WRAPPER_TYPES[model_type]} | raw_config["text_config"]
    return (
        text_config
        | outer_config
        | FAMILIES[WRAPPER_TYPES[model_type]].wrapper_overrides
        | {"architectures": None}
    )


def _simplify_name(name: str) -> str:
    """Equal for a class name such as Qwen3_5Moe and its model_type, qwen3_5_moe_text."""
    return name.lower().replace("_", "").removesuffix("text")


def _merge_rope_parameters(raw_config: dict[str, Any], family_settings: FamilySettings) -> Any:
    """Before version 5, transformers stored these in `rope_scaling`, `rope_theta` and `type`."""
    overrides = raw_config.get("rope_scaling") or raw_config.get("rope_parameters") or {}
    if not isinstance(overrides, dict):
        return overrides
    if overrides.get("factor") not in (None, 1) and not {"type", "rope_type"} & overrides.keys():
        raise LoadError(f"The model's RoPE scaling has factor={overrides['factor']!r:.80} but no rope_type.")
    # A rope_scaling that was added to a version 5 config must not reset the rope_theta in rope_parameters.
    saved_parameters = raw_config.get("rope_parameters")
    default_theta = raw_config.get("default_theta", 10000.0)
    if isinstance(saved_parameters, dict):
        default_theta = saved_parameters.get("rope_theta", default_theta)
    rope = {
        "rope_type": overrides.get("type", "default"),
        "rope_theta": raw_config.get("rope_theta", default_theta),
        "original_max_position_embeddings": raw_config["max_position_embeddings"],
        "partial_rotary_factor": raw_config.get("partial_rotary_factor") or 1,
    }
    ignored_keys = "type", "max_position_embeddings", *family_settings.ignored_rope_keys
    rope |= {key: value for key, value in overrides.items() if key not in ignored_keys}
    if original := raw_config.get("original_max_position_embeddings"):
        rope["original_max_position_embeddings"] = original
    return rope


def _get_attention_shape(settings: HFConfig) -> AttentionShape:
    num_heads = settings.num_attention_heads
    num_kv_heads = settings.num_key_value_heads or num_heads
    head_dim = settings.head_dim or settings.hidden_size // num_heads
    return build_attention_shape(num_heads, num_kv_heads, head_dim)


def _get_sliding_windows(settings: HFConfig) -> tuple[int, ...]:
    num_layers, layer_types = settings.num_hidden_layers, settings.layer_types
    window = settings.sliding_window if settings.use_sliding_window else None
    if isinstance(window, list):
        return tuple(size or 0 for size in islice(cycle(window), num_layers))
    if layer_types is None and (period := settings.full_attention_period):
        return tuple(window if window and (i + 1) % period else 0 for i in range(num_layers))
    if layer_types is None:
        return tuple(window if window and i >= settings.max_window_layers else 0 for i in range(num_layers))
    if len(layer_types) != num_layers:
        raise LoadError(f"The model's layer_types has {len(layer_types)} entries for {num_layers} layers.")
    if window is None and "sliding_attention" in layer_types:
        raise LoadError("The model's layer_types includes sliding_attention, but it has no sliding_window.")
    return tuple(window if window and layer_type == "sliding_attention" else 0 for layer_type in layer_types)
