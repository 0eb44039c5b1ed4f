"""Sampling defaults and EOS token ids from generation_config.json."""

import warnings
from typing import Annotated, Any

from pydantic import BaseModel, Field, NonNegativeInt, field_validator

from toolkit.models.validation import validate_settings

# Decoding settings that are not implemented, each with the value that disables it.
UNSUPPORTED_SETTINGS = {
    "num_beams": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "min_length": 0,
    "max_time": None,
}


class SamplingDefaults(BaseModel):
    temperature: float | None = Field(None, ge=0)
    top_k: int | None = Field(None, ge=-1)
    top_p: float | None = Field(None, gt=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    # As in vLLM, max_length is not a default: it counts the prompt, and mostly repeats the context length.
    max_tokens: int | None = Field(None, gt=0, validation_alias="max_new_tokens")
    min_tokens: int | None = Field(None, ge=0, validation_alias="min_new_tokens")
    stop: tuple[Annotated[str, Field(min_length=1)], ...] | None = Field(
        None, validation_alias="stop_strings"
    )

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_single_string(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class EosConfig(BaseModel):
    eos_token_id: NonNegativeInt | list[NonNegativeInt] | None = None


def parse_sampling_defaults(generation_config: dict[str, Any]) -> dict[str, Any]:
    """The file's sampling defaults, keyed by the names of the engine's options."""
    for name, disabled_value in UNSUPPORTED_SETTINGS.items():
        if generation_config.get(name) not in (None, disabled_value):
            # The logits are unaffected, so warn instead of rejecting the model.
            warnings.warn(f"The default {name} in generation_config.json is not applied.", stacklevel=2)
    defaults = validate_settings(SamplingDefaults, generation_config).model_dump(exclude_none=True)
    if generation_config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults


def parse_eos_ids(*configs: dict[str, Any]) -> tuple[int, ...]:
    """The union of the configs' EOS ids, since a single file often omits one."""
    token_ids: list[int] = []
    for config in configs:
        eos_token_id = validate_settings(EosConfig, config).eos_token_id
        token_ids += [eos_token_id] if isinstance(eos_token_id, int) else eos_token_id or []
    return tuple(dict.fromkeys(token_ids))
