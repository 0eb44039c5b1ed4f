"""Small tensors, which are kept in fp32 and passed to kernels unpacked."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from toolkit.models.layers.module import Module, Shape


@dataclass(eq=False)
class Parameter(Module):
    name: str
    shape: Shape
    convert: Callable[[Tensor], Tensor] | None = None  # from the checkpoint's values to the kernel's

    def get_tensor_shapes(self) -> dict[str, Shape]:
        return {self.name: self.shape}


@dataclass(eq=False)
class Scalar(Module):
    """A tensor of one element, which is kept on the host."""

    name: str

    def get_tensor_shapes(self) -> dict[str, Shape]:
        return {self.name: (1,)}
