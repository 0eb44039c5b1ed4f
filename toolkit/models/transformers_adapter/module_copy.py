"""A copy of a model that can be reconfigured without affecting its owner, and that shares its parameters."""

import copy
from functools import partial
from types import MethodType
from typing import Any

from torch import nn
from transformers import PreTrainedConfig


def copy_modules[Model: nn.Module](model: Model, attention_implementation: str | None = None) -> Model:
    """The copy is in evaluation mode, and has its own configs, buffers and lists of hooks.

    Not `copy.deepcopy`, which would also copy whatever the owner's hooks refer to.
    """
    modules: dict[int, Any] = {}  # a module may be registered twice
    config_memo: dict[int, Any] = {}

    def copy_attribute(value: Any) -> Any:
        # accelerate replaces `forward` with a callable that is bound to the owner's module.
        if isinstance(value, MethodType) and id(value.__self__) in modules:
            return MethodType(value.__func__, modules[id(value.__self__)])
        if isinstance(value, partial) and value.args and id(value.args[0]) in modules:
            function = partial(value.func, modules[id(value.args[0])], *value.args[1:], **value.keywords)
            vars(function).update(vars(value))  # `inspect.signature` follows `__wrapped__`
            return function
        if isinstance(value, PreTrainedConfig):
            config = copy.deepcopy(value, config_memo)
            if attention_implementation is not None:
                config._attn_implementation = attention_implementation
            return config
        return copy.copy(value) if isinstance(value, dict | set) else value

    def copy_module(module: nn.Module | None) -> Any:
        if module is None:
            return None
        if id(module) not in modules:
            result = modules[id(module)] = object.__new__(type(module))
            vars(result).update({name: copy_attribute(value) for name, value in vars(module).items()})
            result.training = False
            for name, child in module._modules.items():
                result._modules[name] = copy_module(child)
            # Some rotary embeddings update their frequencies in place.
            for name, buffer in module._buffers.items():
                if buffer is not None and "inv_freq" in name:
                    result._buffers[name] = buffer.clone()
        return modules[id(module)]

    copied_model: Model = copy_module(model)
    return copied_model


def copy_loaded_model[Model: nn.Module](model: Model) -> Model:
    """As `copy_modules`, but RWKV gets its own parameters: its forward pass rescales them in place."""
    copied_model = copy_modules(model)
    if any(hasattr(module, "layers_are_rescaled") for module in model.modules()):
        memo: dict[int, Any] = {}  # keeps tied weights tied
        for module in copied_model.modules():
            module._parameters.update(copy.deepcopy(module._parameters, memo))
    return copied_model
