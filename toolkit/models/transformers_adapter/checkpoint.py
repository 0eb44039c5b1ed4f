"""A checkpoint that transformers builds, or a model that it has already loaded.

Only the config's values and the safetensors files' tensors reach the library, so it looks up no other file
of the repository, and runs none of its code.
"""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    PreTrainedConfig,
    PreTrainedModel,
)

from toolkit import hub
from toolkit.errors import LoadError
from toolkit.models.checkpoint import find_shards, read_settings
from toolkit.models.formats import HF
from toolkit.models.generation_config import parse_eos_ids, parse_sampling_defaults
from toolkit.models.lora import LoraAdapter
from toolkit.models.transformers_adapter.module_copy import copy_loaded_model

DEFAULT_MAX_POSITIONS = 32768  # for an architecture without a limit, such as a recurrent one
_MAX_POSITIONS_NAMES = ("max_position_embeddings", "max_seq_len", "max_target_positions", "seq_length")
_FILE_REFERENCE_KEYS = ("auto_map", "configuration_files", "transformers_weights", "_name_or_path")


@dataclass(frozen=True)
class TransformersModelConfig:
    """The fields of `ModelConfig` that every architecture has."""

    family: str
    layers: int
    hidden_size: int
    vocab_size: int
    max_positions: int
    dtype: torch.dtype
    num_parameters: int
    num_layer_parameters: int  # without the embeddings and the LM head


@dataclass(frozen=True)
class TransformersCheckpoint:
    source: str  # the hub id or directory; for a model that was built in memory, its class's name
    config: TransformersModelConfig
    load_model: Callable[[torch.dtype, torch.device], PreTrainedModel] = field(repr=False)  # may download
    eos_ids: tuple[int, ...]
    sampling_defaults: dict[str, Any]
    snapshot: hub.Snapshot | None = None
    is_quantized: bool = False
    is_adapter: bool = False
    device: torch.device | None = None  # of a model that is already loaded, whose weights are shared

    @property
    def revision(self) -> str | None:
        return None if self.snapshot is None else self.snapshot.commit


def open_transformers_checkpoint(name: str, source: hub.ResolvedSource) -> TransformersCheckpoint:
    """Read the configs, before any weight is downloaded. A LoRA adapter is merged into its base."""
    if not hub.is_adapter(source):
        return _open_base_checkpoint(name, source)
    adapter, base = LoraAdapter(source), hub.load_adapter_base(source, partial(_open_base_checkpoint, name))

    def load_merged_model(dtype: torch.dtype, device: torch.device) -> PreTrainedModel:
        model = base.load_model(dtype, device)
        adapter.merge_into_model(model)
        return model

    snapshot = source if isinstance(source, hub.Snapshot) else None
    return replace(base, load_model=load_merged_model, snapshot=snapshot, is_adapter=True)


def _open_base_checkpoint(name: str, source: hub.ResolvedSource) -> TransformersCheckpoint:
    files = hub.list_files(source)
    if HF.config_file not in files:
        hub.check_listed(source, HF.config_file)
        raise LoadError(f"transformers cannot load {source}: it has no {HF.config_file}.")
    raw_config = read_settings(source, HF.config_file)
    config, model_class = _parse_config(raw_config)
    shards = find_shards(source, files, HF)
    defaults = read_settings(source, "generation_config.json") if "generation_config.json" in files else {}
    with _raise_as_load_error("build this model"), torch.device("meta"):
        empty_model = model_class._from_config(copy.deepcopy(config))
    dtype: Any = config.dtype or config.get_text_config(decoder=True).dtype or torch.float32
    return TransformersCheckpoint(
        source=name,
        config=_summarize_config(empty_model, dtype),
        load_model=partial(_load_model, source, shards, config, model_class),
        eos_ids=parse_eos_ids(defaults, raw_config, raw_config.get("text_config") or {}),
        sampling_defaults=parse_sampling_defaults(defaults),
        snapshot=source if isinstance(source, hub.Snapshot) else None,
        is_quantized=getattr(config, "quantization_config", None) is not None,
    )


def wrap_loaded_model(model: torch.nn.Module) -> TransformersCheckpoint:
    if not (isinstance(model, PreTrainedModel) and model.can_generate()) or model.config.is_encoder_decoder:
        hint = " For a LoRA adapter, pass model.get_base_model()." if hasattr(model, "get_base_model") else ""
        raise LoadError(
            f"model must be a decoder-only language model of transformers, not a {type(model).__name__}."
            + hint
        )
    if model.device.type not in ("cpu", "cuda"):
        raise LoadError(f"The model is on the device {model.device}; move it to the CPU or a CUDA device.")
    defaults = model.generation_config.to_diff_dict()
    eos_config = {"eos_token_id": getattr(model.config.get_text_config(decoder=True), "eos_token_id", None)}
    return TransformersCheckpoint(
        source=model.name_or_path or type(model).__name__,
        config=_summarize_config(model, model.dtype),
        load_model=lambda dtype, device: copy_loaded_model(model),
        eos_ids=parse_eos_ids(defaults, eos_config),
        sampling_defaults=parse_sampling_defaults(defaults),
        device=model.device,
    )


def _parse_config(raw_config: dict[str, Any]) -> tuple[PreTrainedConfig, Any]:
    """The config, and the class of its causal language model."""
    model_type = raw_config.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise LoadError(
            f"transformers {transformers.__version__} has no model_type {model_type!r:.80}, "
            "and a repository's own code is never run."
        )
    with _raise_as_load_error("read this config"), TemporaryDirectory() as directory:
        # Through a file, because only the file reader decodes infinite values and former model types.
        Path(directory, HF.config_file).write_text(json.dumps(_remove_code_references(raw_config)))
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    if config.is_encoder_decoder or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise LoadError(f"The model_type {model_type!r} is not a decoder-only language model.")
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    own_names = model_class.__name__.lower(), type(config).__name__.lower().replace("config", "forcausallm")
    for name in config.architectures or ():
        # Reject a classifier, or custom code that reuses a model_type.
        named_class = model_class if name.lower() in own_names else getattr(transformers, name, None)
        if not (isinstance(named_class, type) and issubclass(named_class, transformers.GenerationMixin)):
            raise LoadError(f"The architecture {name!r:.80} is not a causal language model of transformers.")
    if model_class.config_class is config.sub_configs.get("text_config"):
        text_config = config.get_text_config()
        for name in ("quantization_config", "dtype"):
            if getattr(config, name, None) is not None:
                setattr(text_config, name, getattr(config, name))
        return text_config, model_class
    return config, model_class


def _remove_code_references(raw_config: dict[str, Any]) -> dict[str, Any]:
    """An `attn_implementation` or `experts_implementation` may name a hub repository of kernels."""
    return {
        key: _remove_code_references(value) if isinstance(value, dict) else value
        for key, value in raw_config.items()
        if "implementation" not in key and key not in _FILE_REFERENCE_KEYS
    }


def _summarize_config(model: Any, dtype: torch.dtype) -> TransformersModelConfig:
    config = model.config.get_text_config(decoder=True)
    embedding = model.get_input_embeddings().weight
    limits = (getattr(config, name, None) for name in _MAX_POSITIONS_NAMES)
    max_positions = next((limit for limit in limits if limit and limit > 0), DEFAULT_MAX_POSITIONS)
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in [rope, *(value for value in rope.values() if isinstance(value, dict))]:
        # Beyond this length transformers changes the frequencies of the whole batch, cached keys included.
        if parameters.get("rope_type") == "longrope":
            max_positions = min(max_positions, parameters["original_max_position_embeddings"])
    return TransformersModelConfig(
        family=config.model_type,
        layers=getattr(config, "num_hidden_layers", 0),
        hidden_size=getattr(config, "hidden_size", embedding.shape[1]),
        vocab_size=min(config.vocab_size, len(embedding)),
        max_positions=max_positions,
        dtype=dtype,
        num_parameters=model.num_parameters(),
        num_layer_parameters=model.base_model.num_parameters(exclude_embeddings=True),
    )


def _load_model(
    source: hub.ResolvedSource,
    shards: list[str],
    config: PreTrainedConfig,
    model_class: Any,
    dtype: torch.dtype,
    device: torch.device,
) -> PreTrainedModel:
    paths = [hub.fetch(source, shard) for shard in shards]
    state_dict: dict[str, torch.Tensor] = {}
    for path in paths:
        with _raise_as_load_error(f"read {path.name}, which is truncated or is not a safetensors file"):
            state_dict |= load_file(path)
    # In transformers 5.17, the default attention silently ignores the soft cap.
    has_soft_cap = getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None)
    with _raise_as_load_error("load this model"), _silence_transformers():
        model, report = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state_dict,
            dtype=dtype,
            attn_implementation="eager" if has_soft_cap else None,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    # transformers would only warn, and initialize these tensors randomly.
    for name in sorted(report["missing_keys"]):
        raise LoadError(f"The checkpoint is incomplete: missing tensor {name}.")
    for name, stored_shape, shape in sorted(report["mismatched_keys"]):
        raise LoadError(
            f"The tensor {name} has shape {tuple(stored_shape)}, but the config implies {tuple(shape)}."
        )
    for name in sorted(report["unexpected_keys"]):
        if _is_part_of_model(model, name):
            raise LoadError(f"The checkpoint has an unexpected tensor {name}, not in its config.")
    loaded_model: PreTrainedModel = model.eval().requires_grad_(False).to(device)
    return loaded_model


def _is_part_of_model(model: PreTrainedModel, name: str) -> bool:
    """Whether an unused tensor is a further layer's weight, or a linear layer's bias or scale.

    Others, such as old mask buffers and vision towers, do not affect the logits.
    """
    module: Any = model if hasattr(model, name.partition(".")[0]) else model.base_model
    *module_names, _ = name.split(".")
    for module_name in module_names:
        if not hasattr(module, module_name):
            return isinstance(module, torch.nn.ModuleList) and not _has_prediction_layers(model)
        module = getattr(module, module_name)
    return isinstance(module, torch.nn.Linear)


def _has_prediction_layers(model: PreTrainedModel) -> bool:
    """Multi-token prediction layers are stored after the decoder's, and transformers skips them."""
    return bool(getattr(model.config.get_text_config(decoder=True), "num_nextn_predict_layers", 0))


@contextmanager
def _raise_as_load_error(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers raises many exception types for a bad config
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise LoadError(f"transformers cannot {action}: {type(error).__name__}: {reason}.") from error


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Its progress bar and its table of unused tensors, which `_load_model` checks itself."""
    logging = transformers.logging
    verbosity, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()
