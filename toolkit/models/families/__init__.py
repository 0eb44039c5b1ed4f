"""One module for each model family. `registry.py` collects the `FAMILIES` of every module here."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from toolkit.models.config import ModelConfig
from toolkit.models.layers import CausalLM, DecoderLayer
from toolkit.models.validation import FamilySettings


@dataclass(frozen=True)
class Family:
    build_layer: Callable[[ModelConfig, int], DecoderLayer]  # from the layer's index
    # The defaults of the family's transformers config class; a test keeps the two equal. Importing that class
    # would import the modeling code, which adds over a second to startup.
    config_defaults: dict[str, Any]
    settings_schema: type[FamilySettings] = FamilySettings
    build_model: Callable[[ModelConfig, list[DecoderLayer]], CausalLM] = CausalLM
    wrapper_type: str | None = None  # the multimodal model_type whose `text_config` defaults to this family
    wrapper_overrides: dict[str, Any] = field(default_factory=dict)  # of that `text_config`
    zero_centered_norms: bool = False
    supports_mxfp4: bool = False
