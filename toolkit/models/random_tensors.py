"""Random values for the tensors that a config implies."""

import zlib
from functools import partial
from math import ceil, log2, prod

import torch
from torch import Tensor

from toolkit.models.config import ModelConfig
from toolkit.models.layers import Linear, RMSNorm
from toolkit.models.layers.module import Shape
from toolkit.models.registry import build_architecture
from toolkit.models.tensors import FP8, MXFP4, StoredTensor, Tensors, is_mxfp4_tensor
from toolkit.models.weight_shapes import get_block_scale_shape, get_scale_name, get_tensor_shapes
from toolkit_kernels.experts import MXFP4_BLOCK, MXFP4_EXPONENT_BIAS

# Sampling billions of values takes minutes, so a large tensor repeats. A prime period keeps rows distinct.
REPEAT_PERIOD = 1_000_003
FP8_STD = 64  # uses most of the format's range, which ends at 448
MXFP4_STD = 2.93  # of uniformly random codes
# Means of vectors that should not be near 1. A low decay rate makes the recurrent state span many tokens.
VECTOR_MEANS = {"bias": 0, "A_log": -3}


def make_random_tensors(config: ModelConfig, seed: int, device: torch.device | str = "cpu") -> Tensors:
    """Tensors are generated lazily, and scaled so that activations have about unit variance."""
    tensors: Tensors = {}

    def add_tensor(name: str, shape: Shape, dtype: torch.dtype, mean: float, std: float) -> None:
        read = partial(_sample_values, zlib.crc32(f"{seed} {name}".encode()), shape, dtype, mean, std, device)
        dtype_names = {torch.float8_e4m3fn: FP8, torch.uint8: MXFP4}
        tensors[name] = StoredTensor(shape, dtype_names.get(dtype, "F32"), read)

    architecture = build_architecture(config)
    unquantized_names = {
        name
        for linear in architecture.find_modules(Linear)
        if not linear.is_quantized
        for name in linear.get_tensor_shapes()
    }
    zero_centered_names = {
        f"{norm.name}.weight" for norm in architecture.find_modules(RMSNorm) if norm.is_zero_centered
    }
    shapes = get_tensor_shapes(config, with_lm_head=not config.tied)
    for name, shape in shapes.items():
        std, is_quantizable = shape[-1] ** -0.5, name not in unquantized_names and ".conv1d." not in name
        if is_mxfp4_tensor(name):
            exponent = MXFP4_EXPONENT_BIAS + log2((shape[-1] * MXFP4_BLOCK) ** -0.5 / MXFP4_STD)
            # Sampled bytes wrap around, so a wide distribution gives uniformly random codes.
            add_tensor(name, shape, torch.uint8, *((0, 1e4) if name.endswith("blocks") else (exponent, 0.5)))
        elif len(shape) == 1 or name.endswith("bias"):
            mean = next((mean for suffix, mean in VECTOR_MEANS.items() if name.endswith(suffix)), 1)
            add_tensor(name, shape, config.dtype, 0 if name in zero_centered_names else mean, 0.2)
        elif config.fp8 and name.startswith("layers.") and is_quantizable:
            add_tensor(name, shape, torch.float8_e4m3fn, 0, FP8_STD)
            scale_shape = get_block_scale_shape(shape) if config.fp8 == "block" else ()
            add_tensor(get_scale_name(name), scale_shape, torch.float32, std / FP8_STD, 0.2 * std / FP8_STD)
        else:
            add_tensor(name, shape, config.dtype, 0, std)
    return tensors


def _sample_values(
    seed: int, shape: Shape, dtype: torch.dtype, mean: float, std: float, device: torch.device | str
) -> Tensor:
    num_elements = prod(shape)
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(min(num_elements, REPEAT_PERIOD), generator=generator) * std + mean
    if dtype == torch.uint8:
        values = values.round().long() % 256
    return values.to(dtype).to(device).repeat(ceil(num_elements / REPEAT_PERIOD))[:num_elements].view(shape)
