"""Checkpoint formats: Hugging Face's, and Mistral's, which is converted to it."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from toolkit.errors import LoadError
from toolkit.models.errors import make_unsupported_error
from toolkit.models.validation import validate_settings


@dataclass(frozen=True)
class CheckpointFormat:
    name: str
    config_file: str
    stem: str  # of the weight files

    @property
    def index_file(self) -> str:
        return f"{self.stem}.safetensors.index.json"

    def find_weight_files(self, files: list[str]) -> list[str]:
        return sorted(name for name in files if re.fullmatch(rf"{self.stem}[^/]*\.safetensors", name))


HF = CheckpointFormat("hf", "config.json", "model")
MISTRAL = CheckpointFormat("mistral", "params.json", "consolidated")
# In order of preference. Mistral's repositories hold both, and the Mistral format is the original.
FORMATS = {"mistral": MISTRAL, "hf": HF}

# Components of a tensor name, from Mistral's to Hugging Face's.
MISTRAL_TENSOR_NAME_MAPPING = {
    "tok_embeddings": "embed_tokens",
    "output": "lm_head",
    "attention": "self_attn",
    "attention_norm": "input_layernorm",
    "wq": "q_proj",
    "wk": "k_proj",
    "wv": "v_proj",
    "wo": "o_proj",
    "feed_forward": "mlp",
    "ffn_norm": "post_attention_layernorm",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    "qscale_weight": "weight_scale_inv",
    "qscale_act": "activation_scale",
}
# From keys of params.json to keys of config.json.
MISTRAL_CONFIG_MAPPING = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "norm_eps": "rms_norm_eps",
    "vocab_size": "vocab_size",
    "n_kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "tied_embeddings": "tie_word_embeddings",
    "activation": "hidden_act",
    "causal": "is_causal",
    "dtype": "dtype",
    "max_seq_len": "max_position_embeddings",
    "max_position_embeddings": "max_position_embeddings",
    "_sliding_window": "sliding_window",  # Mistral's reference code accepts either key
    "sliding_window": "sliding_window",
    "rope_theta": "rope_theta",
    "llama_4_scaling": "llama_4_scaling",
}
REQUIRED_PARAMS = ("dim", "n_layers", "n_heads", "hidden_dim", "norm_eps", "vocab_size", "rope_theta")
UNMAPPED_PARAMS = {"yarn", "quantization", "model_type", "vision_encoder", "multimodal", "max_batch_size"}
DEFAULT_MISTRAL_MAX_POSITIONS = 32768  # the shortest context of any Mistral model

# Vision and audio towers, multi-token prediction, old checkpoints' inv_freq buffers, and static scales for
# the KV cache and for the activations of stacked experts.
IGNORED_TENSOR_PATTERN = re.compile(
    r"(vision_encoder|vision_tower|vision_language_adapter|multi_modal_projector|patch_merger"
    r"|pre_mm_projector_norm|visual|vision_embedder|embed_vision|audio_tower|embed_audio|mtp)\..*"
    r"|.*\.(inv_freq|\w+_proj_activation_scale|kv_scale|[qkv]_scale)"
)


def get_canonical_name(stored_name: str) -> str | None:
    """The name that the layers declare, from a name in either format; None if the tensor is unused."""
    name = re.sub(r"^((model|language_model)\.)+", "", stored_name)
    name = re.sub(r"\.weight_scale$", ".weight_scale_inv", name)
    name = re.sub(r"\.input_scale$", ".activation_scale", name).replace(".block_sparse_moe.", ".mlp.")
    name = ".".join(MISTRAL_TENSOR_NAME_MAPPING.get(part, part) for part in name.split("."))
    return None if IGNORED_TENSOR_PATTERN.fullmatch(name) else name


def permute_rotary_rows(rows: Tensor, head_dim: int) -> Tensor:
    """Permute the rows of a Q or K weight from interleaved RoPE (2i, 2i + 1) to the rotate-half layout."""
    return rows.unflatten(0, (-1, head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)


class MistralYarnParams(BaseModel):
    model_config = ConfigDict(extra="forbid")

    factor: float
    original_max_position_embeddings: int
    beta: float | None = None
    alpha: float | None = None
    apply_scale: bool = True


class MistralQuantizationParams(BaseModel):
    qformat_weight: Literal["fp8_e4m3"]


class MistralParams(BaseModel):
    """The parts of params.json that differ from config.json by more than a name."""

    model_type: Literal["transformer"] = "transformer"
    yarn: MistralYarnParams | None = None
    quantization: MistralQuantizationParams | None = None


def convert_mistral_params(
    raw_params: dict[str, Any], default_max_positions: int | None = None
) -> dict[str, Any]:
    """Convert params.json to config.json. A file with no context length gets `default_max_positions`."""
    non_null_params = {key: value for key, value in raw_params.items() if value is not None}
    # The file describes only the architecture, so an unknown key would change the computation.
    for key, value in non_null_params.items():
        if value and key not in MISTRAL_CONFIG_MAPPING and key not in UNMAPPED_PARAMS:
            raise make_unsupported_error(key, value)
    for key in REQUIRED_PARAMS:
        if key not in non_null_params:
            raise LoadError(f"The model's params.json is missing {key}.")

    config: dict[str, Any] = {
        "model_type": "mistral",
        "num_key_value_heads": None,
        "sliding_window": None,
        "max_position_embeddings": default_max_positions or DEFAULT_MISTRAL_MAX_POSITIONS,
    }
    config |= {
        hf_key: non_null_params[key]
        for key, hf_key in MISTRAL_CONFIG_MAPPING.items()
        if key in non_null_params
    }
    params = validate_settings(MistralParams, non_null_params)
    if params.quantization:
        config["quantization_config"] = {"quant_method": "fp8"}
    if yarn := params.yarn:
        config["rope_parameters"] = {
            "rope_type": "yarn",
            "factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_max_position_embeddings,
            "beta_fast": yarn.beta,
            "beta_slow": yarn.alpha,
            "attention_factor": None if yarn.apply_scale else 1.0,
        }
    return config
