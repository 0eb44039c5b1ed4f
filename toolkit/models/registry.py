"""The model families by `model_type`, and the architecture that each declares for a config."""

from importlib import import_module
from pkgutil import iter_modules

from toolkit.models import families
from toolkit.models.config import ModelConfig
from toolkit.models.kv_cache_spec import KVCacheGroup
from toolkit.models.layers import CausalLM

FAMILIES: dict[str, families.Family] = {
    model_type: family
    for module in iter_modules(families.__path__)
    for model_type, family in import_module(f"{families.__name__}.{module.name}").FAMILIES.items()
}

# Multimodal models, which hold a family under `text_config`, and its default model_type.
WRAPPER_TYPES = {family.wrapper_type: name for name, family in FAMILIES.items() if family.wrapper_type}


def build_architecture(config: ModelConfig) -> CausalLM:
    """The model's layers, without weights."""
    family = FAMILIES[config.family]
    return family.build_model(config, [family.build_layer(config, index) for index in range(config.layers)])


def get_kv_cache_groups(config: ModelConfig) -> tuple[KVCacheGroup, ...]:
    """Layers with equal KVCacheSpecs form a group. Groups are in order of their first layer.

    >>> from toolkit.models.synthetic import random_checkpoint
    >>> groups = get_kv_cache_groups(random_checkpoint("Ministral-8B").config)
    >>> [(group.spec.sliding_window, group.num_layers) for group in groups]
    [(None, 9), (32768, 27)]
    """
    layers_by_spec = build_architecture(config).group_attention_layers()
    return tuple(KVCacheGroup(spec, len(layers)) for spec, layers in layers_by_spec.items())
