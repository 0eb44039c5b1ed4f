"""The benchmarked model: a checkpoint, or `random:NAME` for random weights with a preset's architecture."""

from dataclasses import dataclass, replace
from typing import Any

from toolkit.engine.engine import Engine
from toolkit.models.presets import MODEL_PRESETS
from toolkit.models.synthetic import random_checkpoint
from toolkit.models.weight_shapes import count_active_parameters, estimate_step_weight_bytes
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit.tokens.packaged import packaged_tokenizer

RANDOM_MODEL_PREFIX = "random:"
TEKKEN_CONFIG: dict[str, Any] = {"vocab_size": 131072, "eos_token_id": 2}


def get_random_model_config(model: str) -> dict[str, Any]:
    return MODEL_PRESETS[model.removeprefix(RANDOM_MODEL_PREFIX)] | TEKKEN_CONFIG


def create_engine(model: str, **engine_kwargs: Any) -> Engine:
    if not model.startswith(RANDOM_MODEL_PREFIX):
        return Engine(model, **engine_kwargs)
    # The name keeps its prefix, so that reports show that the weights are random.
    checkpoint = replace(
        random_checkpoint(model.removeprefix(RANDOM_MODEL_PREFIX), **TEKKEN_CONFIG), source=model
    )
    engine_kwargs["tokenizer"] = load_model_tokenizer(model, engine_kwargs)
    return Engine(checkpoint, **engine_kwargs)


def load_model_tokenizer(model: str, engine_kwargs: dict[str, Any]) -> Tokenizer:
    """Load the tokenizer that `Engine(model, **engine_kwargs)` would use."""
    source = engine_kwargs.get("tokenizer", model)
    if source == model and model.startswith(RANDOM_MODEL_PREFIX):
        return packaged_tokenizer("tekken")
    revision = engine_kwargs.get("revision") if source == model else None
    return load_tokenizer(source, revision=revision, mode=engine_kwargs.get("tokenizer_mode", "auto"))


@dataclass(frozen=True)
class ModelSize:
    """The memory traffic and arithmetic of a forward pass, for roofline estimates."""

    weight_bytes: int  # read by one forward pass
    layer_flops: int  # per token, excluding the attention operation
    lm_head_flops: int  # of the LM head, per row of logits

    @classmethod
    def from_engine(cls, engine: Engine) -> "ModelSize":
        config = engine.config
        num_lm_head_parameters = config.vocab_size * config.hidden_size
        if engine.backend == "transformers":  # as if every parameter were read, which overstates an MoE
            num_layer_parameters = config.num_layer_parameters
            weight_bytes = (num_layer_parameters + num_lm_head_parameters) * engine.kernels.dtype.itemsize
        else:
            num_layer_parameters = count_active_parameters(config)
            weight_bytes = estimate_step_weight_bytes(config, engine.kernels)
        return cls(weight_bytes, 2 * num_layer_parameters, 2 * num_lm_head_parameters)
