"""The tensors that a config implies and the memory that they take, from the layers' declarations."""

from math import ceil, prod

import torch
from torch import Tensor

from toolkit.models.config import ModelConfig
from toolkit.models.layers import Embedding, Experts, GatedDeltaNet, Linear
from toolkit.models.layers.module import Shape
from toolkit.models.recurrent_state import RecurrentState
from toolkit.models.registry import build_architecture
from toolkit_kernels.experts import MXFP4_BLOCK, ExpertMatrices, ExpertWeights
from toolkit_kernels.interface import KernelBackend, Weight
from toolkit_kernels.reference.operations import FP8_BLOCK


def get_tensor_shapes(config: ModelConfig, *, with_lm_head: bool) -> dict[str, Shape]:
    """Every tensor except the FP8 scales."""
    architecture = build_architecture(config)
    shapes = architecture.get_tensor_shapes()
    if not with_lm_head:
        del shapes[f"{architecture.lm_head.name}.weight"]
    return shapes


def estimate_weight_bytes(config: ModelConfig, kernels: KernelBackend) -> int:
    """The memory that the loaded weights take on a backend."""
    architecture = build_architecture(config)
    embedding_bytes = sum(
        _get_matrix_bytes(config, kernels, table.vocab_size, table.hidden_size)
        for table in architecture.find_modules(Embedding)
    )
    lm_head_bytes = (
        0 if config.tied else _get_matrix_bytes(config, kernels, config.vocab_size, config.hidden_size)
    )
    lm_head_bytes += kernels.get_sketch_bytes(config.vocab_size, config.hidden_size)
    return embedding_bytes + lm_head_bytes + _estimate_layer_bytes(config, kernels, num_tokens=None)


def estimate_step_weight_bytes(config: ModelConfig, kernels: KernelBackend, num_tokens: int = 1) -> int:
    """The weights that one forward pass reads, if its tokens select their experts uniformly at random."""
    shape = config.vocab_size, config.hidden_size
    lm_head_bytes = kernels.get_sketch_bytes(*shape) or _get_matrix_bytes(config, kernels, *shape)
    return lm_head_bytes + _estimate_layer_bytes(config, kernels, num_tokens)


def count_active_parameters(config: ModelConfig) -> int:
    """The weights by which one token is multiplied, except those of the LM head."""
    architecture = build_architecture(config)
    return sum(
        linear.in_features * linear.out_features for linear in architecture.find_modules(Linear)
    ) + sum(
        (experts.top_k + experts.num_shared_experts) * sum(map(prod, experts.get_matrix_shapes().values()))
        for experts in architecture.find_modules(Experts)
    )


def get_max_activation_width(config: ModelConfig) -> int:
    """The widest intermediate result of one token. A gated MLP counts only one of its two halves."""
    architecture = build_architecture(config)
    expert_widths = (
        (experts.top_k + experts.num_shared_experts) * (experts.intermediate_size + config.hidden_size // 2)
        for experts in architecture.find_modules(Experts)
    )
    return max(*(linear.out_features // 2 for linear in architecture.find_modules(Linear)), *expert_widths)


def get_state_slot_bytes(config: ModelConfig, input_dtype: torch.dtype) -> int:
    """The memory of one sequence's recurrent state; 0 if the model has none."""
    layers = list(build_architecture(config).find_modules(GatedDeltaNet))
    return RecurrentState(layers, 1, input_dtype, "meta").num_bytes if layers else 0


def _estimate_layer_bytes(config: ModelConfig, kernels: KernelBackend, num_tokens: int | None) -> int:
    """Everything except the embeddings and the LM head. With `num_tokens`, only the selected experts."""
    architecture = build_architecture(config)
    vector_shapes = [shape for shape in architecture.get_tensor_shapes().values() if len(shape) == 1]
    num_bytes = torch.float32.itemsize * sum(map(prod, vector_shapes)) + sum(
        _get_matrix_bytes(config, kernels, linear.out_features, linear.in_features, linear.is_quantized)
        for linear in architecture.find_modules(Linear)
    )
    for experts in architecture.find_modules(Experts):
        num_routed, num_shared = experts.num_routed_experts, experts.num_shared_experts
        num_unread = 0 if num_tokens is None else num_routed * (1 - experts.top_k / num_routed) ** num_tokens
        matrices = (
            _make_meta_experts(config, (num_routed + num_shared, *shape))
            for shape in experts.get_matrix_shapes().values()
        )
        expert_bytes = kernels.get_packed_expert_bytes(ExpertWeights(*matrices))
        num_bytes += round(expert_bytes * (1 - num_unread / (num_routed + num_shared)))
    return num_bytes


def _get_matrix_bytes(
    config: ModelConfig,
    kernels: KernelBackend,
    out_features: int,
    in_features: int,
    is_quantized: bool = False,
) -> int:
    values, scales = _make_meta_matrix(config, (out_features, in_features), is_quantized)
    return kernels.get_packed_bytes(Weight(values, scales=scales))


def _make_meta_matrix(config: ModelConfig, shape: Shape, is_quantized: bool) -> tuple[Tensor, Tensor | None]:
    if not (config.fp8 and is_quantized):
        return torch.empty(shape, dtype=config.dtype, device="meta"), None
    num_blocks = get_block_scale_shape(shape)[-1] if config.fp8 == "block" else 1
    scales = torch.empty(*shape[:-1], num_blocks, device="meta")
    return torch.empty(shape, dtype=torch.float8_e4m3fn, device="meta"), scales


def _make_meta_experts(config: ModelConfig, shape: Shape) -> ExpertMatrices:
    if not config.mxfp4:
        values, scales = _make_meta_matrix(config, shape, is_quantized=True)
        return ExpertMatrices(values, scales=scales)
    values, scales = (
        torch.empty(*shape[:-1], shape[-1] // size, dtype=torch.uint8, device="meta")
        for size in (2, MXFP4_BLOCK)
    )
    return ExpertMatrices(values, scales=scales)


def get_input_scale_name(module_name: str) -> str:
    return f"{module_name}.activation_scale"


def get_scale_name(weight_name: str) -> str:
    """Despite `inv`, an FP8 weight is multiplied by this tensor."""
    return f"{weight_name}_scale_inv"


def get_block_scale_shape(weight_shape: Shape) -> Shape:
    return *weight_shape[:-2], *(ceil(size / FP8_BLOCK) for size in weight_shape[-2:])
