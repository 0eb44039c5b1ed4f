"""A PEFT adapter_config.json. A setting that would change the computation is applied or rejected."""

import re
from math import sqrt
from typing import Literal

from pydantic import BaseModel, ConfigDict, FiniteFloat, PositiveInt, ValidationError

from toolkit import hub
from toolkit.errors import LoadError
from toolkit.hub.adapter import ADAPTER_CONFIG

# These affect only training, or select modules and variants that the adapter's tensor names also identify.
# PEFT corrects fan_in_fan_out for each layer's class, and so does `lora.py`.
_DESCRIPTIVE_SETTINGS = {
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save"),
    *("target_modules_to_tie", "modules_to_tie", "ensure_weight_tying"),
    *("bias", "lora_bias", "fan_in_fan_out"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}


class LoraConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    # The other initializations, such as PiSSA and LoftQ, modify the base weights.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True
    r: PositiveInt = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] | None = None
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] | None = None

    def get_rank(self, module_name: str) -> int:
        return _match_pattern(self.rank_pattern, module_name, self.r)

    def get_scaling(self, module_name: str) -> float:
        rank, alpha = (
            self.get_rank(module_name),
            _match_pattern(self.alpha_pattern, module_name, self.lora_alpha),
        )
        return alpha / (sqrt(rank) if self.use_rslora else rank)


def read_lora_config(source: hub.ResolvedSource) -> LoraConfig:
    def make_unsupported_error(name: object, value: object) -> LoadError:
        return LoadError(
            f"The adapter {source} has {name}={value!r:.80}, which is not implemented. "
            "Merge it with PEFT's merge_and_unload, and load the saved model."
        )

    try:
        config = LoraConfig.model_validate(hub.read_json(hub.fetch(source, ADAPTER_CONFIG)))
    except ValidationError as error:
        first_error = error.errors()[0]
        name = first_error["loc"][0]
        if first_error["type"] == "literal_error":
            raise make_unsupported_error(name, first_error["input"]) from None
        raise LoadError(
            f"{name} in the {ADAPTER_CONFIG} of {source} is invalid: {first_error['msg']}."
        ) from None
    for name, value in (config.model_extra or {}).items():
        if value and name not in _DESCRIPTIVE_SETTINGS:
            raise make_unsupported_error(name, value)
    return config


def _match_pattern[Value](
    patterns: dict[re.Pattern[str], Value] | None, module_name: str, default: Value
) -> Value:
    """The value of the first pattern that matches the last components of `module_name`."""
    for pattern, value in (patterns or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern.pattern})", module_name):
            return value
    return default
