"""Reading a layer's experts, from any layout of their tensors, into stacked matrices."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.models.layers.moe import GATED_PROJECTIONS, Experts
from toolkit.models.weight_reader import WeightReader, fuse_weights, have_same_format
from toolkit_kernels.experts import ExpertMatrices, ExpertWeights
from toolkit_kernels.interface import Weight
from toolkit_kernels.reference.operations import dequantize

ExpertPair = tuple[Weight, Weight]  # one expert's gate_up and down


def read_experts(experts: Experts, reader: WeightReader) -> ExpertWeights:
    names = [f"{experts.prefix}.experts.{name}" for name in experts.get_matrix_shapes()]
    if experts.is_interleaved:
        gate_up, down = (_read_gpt_oss_matrices(reader, name, experts.config.mxfp4) for name in names)
        return ExpertWeights(_deinterleave_rows(gate_up), down)
    if experts.config.stacked_experts:
        stacked = [ExpertMatrices(reader.read(name), scales=reader.read_scales(name)) for name in names]
        if not experts.num_shared_experts and stacked[0].format == stacked[1].format:
            return ExpertWeights(*stacked)
        pairs = list(zip(_unstack_matrices(stacked[0]), _unstack_matrices(stacked[1]), strict=True))
    else:
        module_names = (f"{experts.prefix}.experts.{index}" for index in range(experts.num_routed_experts))
        pairs = [_fuse_mlp(*_read_mlp(reader, name)) for name in module_names]
    if experts.num_shared_experts:
        pairs += _split_shared_expert(experts, reader)
    layers = list(zip(*pairs, strict=True))
    is_quantized = all(map(have_same_format, layers))
    return ExpertWeights(*(_stack_weights(weights, is_quantized, experts.config.dtype) for weights in layers))


def _read_gpt_oss_matrices(reader: WeightReader, name: str, is_mxfp4: bool) -> ExpertMatrices:
    bias = reader.read(f"{name}_bias")
    if is_mxfp4:
        return ExpertMatrices(reader.read(f"{name}_blocks").flatten(2), bias, reader.read(f"{name}_scales"))
    return ExpertMatrices(reader.read(name).mT.contiguous(), bias)


def _deinterleave_rows(matrices: ExpertMatrices) -> ExpertMatrices:
    def deinterleave(tensor: Tensor) -> Tensor:
        return torch.cat([tensor[:, 0::2], tensor[:, 1::2]], dim=1)

    bias, scales = (x if x is None else deinterleave(x) for x in (matrices.bias, matrices.scales))
    return ExpertMatrices(deinterleave(matrices.values), bias, scales)


def _read_mlp(reader: WeightReader, module_name: str) -> list[Weight]:
    return [reader.read_weight(f"{module_name}.{name}") for name in GATED_PROJECTIONS]


def _fuse_mlp(gate: Weight, up: Weight, down: Weight) -> ExpertPair:
    return fuse_weights([gate, up]), down


def _split_shared_expert(experts: Experts, reader: WeightReader) -> list[ExpertPair]:
    """Experts of the routed size whose outputs add up to the shared expert's. Padding contributes zero."""
    size, weights = experts.intermediate_size, _read_mlp(reader, f"{experts.prefix}.shared_expert")
    if experts.shared_intermediate_size == size:
        return [_fuse_mlp(*weights)]
    padding = -experts.shared_intermediate_size % size
    gate, up, down = map(dequantize, weights)
    gates, ups = (F.pad(matrix, (0, 0, 0, padding)).split(size) for matrix in (gate, up))
    downs = F.pad(down, (0, padding)).split(size, dim=1)
    return [_fuse_mlp(*map(Weight, parts)) for parts in zip(gates, ups, downs, strict=True)]


def _unstack_matrices(matrices: ExpertMatrices) -> list[Weight]:
    return [
        Weight(values, scales=None if matrices.scales is None else matrices.scales[index])
        for index, values in enumerate(matrices.values)
    ]


def _stack_weights(weights: tuple[Weight, ...], is_quantized: bool, dtype: torch.dtype) -> ExpertMatrices:
    """One kernel reads every expert, so FP8 experts are dequantized if any matrix has another format."""
    if is_quantized:
        scales = torch.stack([weight.scales for weight in weights if weight.scales is not None])
        return ExpertMatrices(torch.stack([weight.values for weight in weights]), scales=scales)
    matrices = [
        weight.values if weight.scales is None else dequantize(weight).to(dtype) for weight in weights
    ]
    return ExpertMatrices(torch.stack(matrices))
