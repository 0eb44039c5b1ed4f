"""A checkpoint's tensors: checked against the config from the files' headers, then read one at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from toolkit.errors import LoadError
from toolkit.models.config import ModelConfig
from toolkit.models.formats import get_canonical_name
from toolkit.models.layers import Attention
from toolkit.models.layers.embedding import LM_HEAD
from toolkit.models.layers.module import Shape
from toolkit.models.registry import build_architecture
from toolkit.models.weight_shapes import (
    get_block_scale_shape,
    get_input_scale_name,
    get_scale_name,
    get_tensor_shapes,
)

FLOAT_DTYPES = ("BF16", "F16", "F32")
FP8 = "F8_E4M3"
MXFP4 = "U8"  # both the values and the scales


@dataclass(frozen=True)
class StoredTensor:
    shape: Shape
    dtype: str  # safetensors' dtype name
    read: Callable[[], Tensor]


Tensors = dict[str, StoredTensor]  # by canonical name


@contextmanager
def open_safetensors(paths: list[Path]) -> Iterator[Tensors]:
    tensors: Tensors = {}
    with ExitStack() as stack:
        for path in paths:
            try:
                # With mmap, the file's pages would stay resident and double the peak memory of loading.
                file = stack.enter_context(safe_open(path, "pt", backend="pread"))
            except (SafetensorError, OSError) as error:
                raise LoadError(f"{path.name} is truncated or is not a safetensors file ({error}).") from None
            for stored_name in file.keys():  # noqa: SIM118 (the file is not a dict)
                if (name := get_canonical_name(stored_name)) is None:
                    continue
                if name in tensors:
                    raise LoadError(f"The checkpoint holds the tensor {name} twice, last in {path.name}.")
                header = file.get_slice(stored_name)
                read = partial(file.get_tensor, stored_name)
                tensors[name] = StoredTensor(tuple(header.get_shape()), header.get_dtype(), read)
        yield tensors


def resolve_layout(tensors: Tensors, config: ModelConfig) -> ModelConfig:
    """config.json does not state whether each expert has its own tensors."""
    return replace(config, stacked_experts=not any(".experts.0." in name for name in tensors))


def check_tensors(tensors: Tensors, config: ModelConfig) -> None:
    """Raise LoadError if the tensors do not match `config`, from `resolve_layout`. Reads no weights."""
    expected = get_tensor_shapes(config, with_lm_head=not config.tied or f"{LM_HEAD}.weight" in tensors)
    unused_modules = {
        name
        for layer in build_architecture(config).find_modules(Attention)
        for name in layer.get_unused_modules()
    }
    unexpected_names = {
        name
        for name in tensors.keys() - expected.keys()
        if (module := name.rpartition(".")[0]) not in unused_modules and name != get_input_scale_name(module)
    }
    for name, shape in expected.items():
        tensor = _require_tensor(tensors, name)
        if tensor.shape != shape:
            raise LoadError(f"The tensor {name} has shape {tensor.shape}, but the config implies {shape}.")
        is_matrix = len(shape) == 2 and name.endswith(".weight")
        if tensor.dtype == FP8 and (is_matrix or (config.fp8 and name.endswith("_proj"))):
            _check_scales(get_scale_name(name), _require_tensor(tensors, get_scale_name(name)), shape)
            unexpected_names.remove(get_scale_name(name))
        elif tensor.dtype not in ((MXFP4,) if is_mxfp4_tensor(name) else FLOAT_DTYPES):
            raise LoadError(f"The tensor {name} is stored as {tensor.dtype}, which is not implemented.")
    if unexpected_names:
        raise LoadError(
            f"The checkpoint has an unexpected tensor {min(unexpected_names)}, not in its config."
        )


def is_mxfp4_tensor(name: str) -> bool:
    return name.endswith(("_proj_blocks", "_proj_scales"))


def _require_tensor(tensors: Tensors, name: str) -> StoredTensor:
    if name not in tensors:
        raise LoadError(f"The checkpoint is incomplete: missing tensor {name}.")
    return tensors[name]


def _check_scales(name: str, scales: StoredTensor, weight_shape: Shape) -> None:
    has_valid_shape = (
        prod(scales.shape) == 1
        or scales.shape
        in (
            get_block_scale_shape(weight_shape),
            weight_shape[:-1],
            (*weight_shape[:-1], 1),
            weight_shape[:-2],  # one for each of the stacked experts
            (*weight_shape[:-2], 1, 1),
        )
    )
    if not has_valid_shape or scales.dtype not in FLOAT_DTYPES:
        raise LoadError(
            f"The FP8 scales {name} are {scales.dtype} of shape {scales.shape}, which is not one float for "
            f"the tensor, for each row or for each 128x128 block of a {weight_shape} weight."
        )
