"""Runs a model's linear layers on the CPU kernels, which read a weight once for all of a step's tokens."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from toolkit.models.transformers_adapter.forward import ModelCaller
from toolkit_kernels.interface import KernelBackend, Weight
from toolkit_kernels.reference import TorchKernels

MIN_PACKED_FRACTION = 0.8  # of the parameters, since the other layers then run on one thread


def pack_linear_layers(model: PreTrainedModel, kernels: KernelBackend) -> bool:
    """False if the model is unchanged. Each layer keeps its `weight`, which some architectures read."""
    if kernels.device.type != "cpu" or isinstance(kernels, TorchKernels):
        return False
    from toolkit_kernels.cpu import NumbaKernels
    from toolkit_kernels.cpu.eager_linear import EagerLinearFactory

    # Not isinstance: a subclass may compute something else.
    layers = [
        m for m in model.modules() if type(m) in (nn.Linear, Conv1D) and m.weight.dtype == kernels.dtype
    ]
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    num_covered = sum(weight.numel() for weight in nn.ModuleList(layers + embeddings).parameters())
    if num_covered < MIN_PACKED_FRACTION * sum(weight.numel() for weight in model.parameters()):
        return False
    assert isinstance(kernels, NumbaKernels)
    # Packing copies the weights, and RWKV rescales some of them in place in its first forward pass.
    ModelCaller(model).run_forward(torch.zeros(1, 3, dtype=torch.long), [0])
    factory = EagerLinearFactory(kernels)
    for layer in layers:
        values = layer.get_parameter("weight").detach()
        bias = None if layer.bias is None else layer.get_parameter("bias").detach()
        layer.forward = factory.create_linear(Weight(values.T if type(layer) is Conv1D else values, bias))
    return True
