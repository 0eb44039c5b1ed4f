"""Reading a checkpoint's matrices, with their biases and FP8 scales, in the layout of `Weight`."""

from collections.abc import Callable, Sequence
from math import isfinite

import torch
from torch import Tensor

from toolkit.errors import LoadError
from toolkit.models.tensors import Tensors
from toolkit.models.weight_shapes import get_block_scale_shape, get_input_scale_name, get_scale_name
from toolkit_kernels.interface import Weight
from toolkit_kernels.reference.operations import FP8_BLOCK, dequantize


class WeightReader:
    def __init__(self, tensors: Tensors, use_input_scales: bool, on_read: Callable[[int], object]) -> None:
        """`on_read` gets the number of elements of each tensor that is read."""
        self.tensors, self._use_input_scales, self._on_read = tensors, use_input_scales, on_read

    def read(self, name: str) -> Tensor:
        tensor = self.tensors[name].read()
        self._on_read(tensor.numel())
        return tensor

    def read_weight(self, module_name: str) -> Weight:
        name, input_scale_name = f"{module_name}.weight", get_input_scale_name(module_name)
        weight = Weight(self.read(name), scales=self.read_scales(name))
        if f"{module_name}.bias" in self.tensors:
            weight.bias = self.read(f"{module_name}.bias")
        if self._use_input_scales and weight.scales is not None and input_scale_name in self.tensors:
            values = self.read(input_scale_name).float().flatten().tolist()
            if len(values) != 1 or not (isfinite(values[0]) and values[0] > 0):
                raise LoadError(
                    f"The tensor {input_scale_name} must be one positive number, not {values!r:.80}."
                )
            weight.input_scale = values[0]
        return weight

    def read_scales(self, name: str) -> Tensor | None:
        """The scales of an FP8 matrix, or of a stack of them, expanded to [..., rows, blocks in a row]."""
        if get_scale_name(name) not in self.tensors:
            return None
        scales, shape = self.read(get_scale_name(name)).float(), self.tensors[name].shape
        if scales.shape == get_block_scale_shape(shape):
            return scales.repeat_interleave(FP8_BLOCK, dim=-2)[..., : shape[-2], :].contiguous()
        scales = scales.reshape(*shape[:-2], -1, 1) if scales.numel() > 1 else scales.reshape(())
        return scales.expand(*shape[:-1], 1).contiguous()


def transform_rows(weight: Weight, transform: Callable[[Tensor], Tensor]) -> Weight:
    """Select or permute the rows of a weight, with those of its bias and scales."""
    bias, scales = (x if x is None else transform(x) for x in (weight.bias, weight.scales))
    return Weight(transform(weight.values), bias, scales, weight.input_scale)


def have_same_format(weights: Sequence[Weight]) -> bool:
    """True if all are FP8, with equally many scales in a row."""
    widths = {None if weight.scales is None else weight.scales.shape[1] for weight in weights}
    return len(widths) == 1 and None not in widths


def fuse_weights(parts: list[Weight]) -> Weight:
    if len(parts) == 1:
        return parts[0]
    biases = [part.bias for part in parts if part.bias is not None]
    bias = torch.cat(biases) if biases else None
    if not have_same_format(parts):  # not FP8, or only some of the parts are quantized
        return Weight(torch.cat([dequantize(part) for part in parts]), bias)
    scales = torch.cat([part.scales for part in parts if part.scales is not None])
    input_scales = [part.input_scale for part in parts if part.input_scale is not None]
    input_scale = max(input_scales) if len(input_scales) == len(parts) else None
    return Weight(torch.cat([part.values for part in parts]), bias, scales, input_scale)
