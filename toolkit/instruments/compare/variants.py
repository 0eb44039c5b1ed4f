"""Temporary modifications of a transformers model. None changes a parameter or the config."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from toolkit.instruments.compare.results import SettingValue, Stage

Modification = AbstractContextManager[Any]
_EPSILON_NAMES = ("rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps", "norm_eps")
_Q8_0_BLOCK_SIZE = 32


@dataclass(frozen=True)
class Setting:
    """A setting that the candidate may have changed."""

    stage: Stage
    name: str
    apply: Callable[[Any], Modification]
    initial_values: tuple[SettingValue, ...]
    reference_value: float | None = None  # None if `initial_values` are the only possible values
    is_logarithmic: bool = True  # whether the logits are closer to linear in the logarithm of the value


def list_settings(model: Any, is_thorough: bool) -> list[Setting]:
    """A gap within the noise floor is close to linear in each setting, so fewer values need a test."""
    config = model.config.get_text_config()
    settings = []
    if _find_rotary_modules(model):
        for layer_type, parameters in _get_rope_parameters(config).items():
            settings += _list_rope_settings(model, layer_type, parameters, is_thorough)
        if is_thorough and _find_rotary_inputs(model):
            settings.append(
                Setting("rope", "rope_layout", lambda _: _interleave_rope(model), ("interleaved",))
            )
    for name in _EPSILON_NAMES:
        if epsilon := getattr(config, name, None):
            apply = partial(_override_epsilon, model, epsilon)
            ratios = (10, 100, 1000) if is_thorough else (10,)
            values = tuple(float(f"{epsilon * ratio:.6g}") for ratio in ratios)  # the product is inexact
            settings.append(Setting("weights", name, apply, values, epsilon, is_logarithmic=False))
            break
    if getattr(config, "quantization_config", None) is None:
        settings.append(Setting("weights", "quantization", _quantize_weights, ("int8", "q8_0")))
    return settings


def _list_rope_settings(
    model: Any, layer_type: str, parameters: dict[str, Any], is_thorough: bool
) -> list[Setting]:
    def build_setting(
        name: str, key: str, values: tuple[SettingValue, ...], reference_value: float | None = None
    ) -> Setting:
        apply = partial(_override_rope, model, layer_type, key)
        return Setting("rope", f"{layer_type}.{name}" if layer_type else name, apply, values, reference_value)

    theta, rope_type = float(parameters["rope_theta"]), parameters.get("rope_type", "default")
    settings = [
        build_setting(
            "rope_theta", "rope_theta", (theta / 10, theta * 10) if is_thorough else (theta * 2,), theta
        )
    ]
    if rope_type != "default":
        settings.append(build_setting("rope_type", "rope_type", ("default",)))
    if rope_type in ("default", "linear") and is_thorough:
        factor = float(parameters.get("factor") or 1)
        settings.append(
            build_setting("rope_linear_factor", "factor", (factor * 4, factor * 2, factor * 8), factor)
        )
    return settings


@contextmanager
def simulate_bf16(model: Any) -> Iterator[None]:
    """Round the weights and each module's output to bf16, without the slow bf16 matmuls of some CPUs.

    In a bf16 model, the embeddings are perturbed by one rounding step, so that it rounds differently.
    """

    def round_output(module: Any, inputs: Any, output: Any) -> Any:
        return (
            _round_to_bf16(output)
            if isinstance(output, torch.Tensor) and output.is_floating_point()
            else output
        )

    def perturb_output(module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        signs = torch.randint(2, output.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        return (output.float() * (1 + 2**-8 * signs.to(output.device))).to(output.dtype)

    with ExitStack() as stack:
        if model.dtype == torch.bfloat16:
            stack.enter_context(model.get_input_embeddings().register_forward_hook(perturb_output))
        else:
            for module in model.modules():
                stack.enter_context(module.register_forward_hook(round_output))
            stack.enter_context(_TransformWeights(_round_to_bf16))
        yield


class _TransformWeights(TorchFunctionMode):
    """Replaces each linear layer's [out_features, in_features] weight for the duration of its matmul."""

    def __init__(self, transform: Callable[[torch.Tensor], torch.Tensor]) -> None:
        super().__init__()
        self._transform = transform

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.linear and len(args) > 1 and args[1].is_floating_point():
            args = (args[0], self._transform(args[1]), *args[2:])
        elif function is torch.addmm and len(args) == 3:  # GPT-2's Conv1D
            args = (*args[:2], self._transform(args[2].T).T)
        return function(*args, **(kwargs or {}))


def _round_to_bf16(values: torch.Tensor) -> torch.Tensor:
    return values.bfloat16().to(values.dtype)


def _quantize_weights(scheme: str) -> Modification:
    """The scheme "int8" has one scale for each output channel, and GGUF's "q8_0" one for each 32 weights."""

    def round_weight(weight: torch.Tensor) -> torch.Tensor:
        has_blocks = scheme == "q8_0" and weight.shape[-1] % _Q8_0_BLOCK_SIZE == 0
        groups = weight.float().reshape(-1, _Q8_0_BLOCK_SIZE if has_blocks else weight.shape[-1])
        scales = groups.abs().amax(dim=1, keepdim=True).clamp_(min=1e-30) / 127
        return (groups / scales).round_().mul_(scales).reshape(weight.shape).to(weight.dtype)

    return _TransformWeights(round_weight)


@contextmanager
def _override_epsilon(model: Any, reference_epsilon: float, epsilon: float) -> Iterator[None]:
    with ExitStack() as stack:
        for module in model.modules():
            for name in ("variance_epsilon", "eps"):
                if getattr(module, name, None) == reference_epsilon:
                    stack.callback(setattr, module, name, reference_epsilon)
                    setattr(module, name, epsilon)
        yield


def _get_rope_parameters(config: Any) -> dict[str, dict[str, Any]]:
    """By layer type, which is "" if all layers share their parameters."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = {"": parameters} if "rope_theta" in parameters else parameters
    return {
        name: value
        for name, value in by_layer_type.items()
        if isinstance(value, dict) and "rope_theta" in value
    }


def _find_rotary_modules(model: Any) -> list[Any]:
    config = model.config.get_text_config()
    return [
        module
        for module in model.modules()
        if type(module).__name__.endswith("RotaryEmbedding")
        and type(getattr(module, "config", None)) is type(config)
    ]


@contextmanager
def _override_rope(model: Any, layer_type: str, name: str, value: SettingValue) -> Iterator[None]:
    """Each rotary module's output is replaced with that of a module built from a modified config."""

    def replace_output(replacement: Any, module: Any, args: Any, kwargs: Any, output: Any) -> Any:
        return replacement(*args, **kwargs)

    with ExitStack() as stack:
        for module in _find_rotary_modules(model):
            config = copy.deepcopy(module.config)
            parameters = _get_rope_parameters(config)[layer_type]
            parameters |= {name: value} | ({"rope_type": "linear"} if name == "factor" else {})
            hook = partial(replace_output, type(module)(config).to(model.device))
            stack.enter_context(module.register_forward_hook(hook, with_kwargs=True, prepend=True))
        yield


def _find_rotary_inputs(model: Any) -> list[tuple[Any, int]]:
    """Each module whose output is rotated, with the size of its heads."""
    return [
        (getattr(attention, f"{name}_norm", None) or getattr(attention, f"{name}_proj"), attention.head_dim)
        for attention in model.modules()
        for name in ("q", "k")
        if getattr(attention, f"{name}_proj", None) is not None and hasattr(attention, "head_dim")
    ]


@contextmanager
def _interleave_rope(model: Any) -> Iterator[None]:
    """Rotate adjacent dimensions, as an engine does if a conversion omits the permutation of q and k."""

    def permute_output(head_dim: int, module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        if output.shape[-1] % head_dim:
            return output
        return output.unflatten(-1, (-1, head_dim // 2, 2)).transpose(-1, -2).flatten(-3)

    with ExitStack() as stack:
        for module, head_dim in _find_rotary_inputs(model):
            stack.enter_context(module.register_forward_hook(partial(permute_output, head_dim)))
        yield
