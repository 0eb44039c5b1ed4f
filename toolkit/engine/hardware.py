"""Selects the kernel backend, and the defaults that depend on the device."""

from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from toolkit.engine.config import EngineConfig
from toolkit.errors import LoadError
from toolkit_kernels.interface import KernelBackend
from toolkit_kernels.reference import TorchKernels

DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("float32", "fp32"), torch.float32),
}


@dataclass(frozen=True)
class DeviceDefaults:
    max_num_seqs: int
    max_num_batched_tokens: int  # bounds how long a prefill chunk can delay decoding sequences
    weight_read_cost_tokens: float  # reading the weights once takes as long as computing this many tokens
    block_copy_cost_tokens: int  # a partial hit in the prefix cache must save more tokens than this


CPU_DEFAULTS = DeviceDefaults(
    max_num_seqs=64, max_num_batched_tokens=512, weight_read_cost_tokens=8, block_copy_cost_tokens=0
)
# A copy launches two kernels for each layer, outside the CUDA graph.
GPU_DEFAULTS = DeviceDefaults(
    max_num_seqs=256, max_num_batched_tokens=4096, weight_read_cost_tokens=64, block_copy_cost_tokens=12
)


def select_backend(backend: str) -> str:
    if backend != "auto":
        return backend
    if torch.cuda.is_available():
        return "triton" if find_spec("triton") and torch.cuda.get_device_capability() >= (8, 0) else "torch"
    from toolkit_kernels.cpu.host import get_native_isas

    return "cpu" if get_native_isas() else "torch"


def create_kernels(backend: str, dtype: str | torch.dtype, config: EngineConfig) -> KernelBackend:
    quantization = config.quantization
    torch_dtype = DTYPES.get(dtype) if isinstance(dtype, str) else dtype
    if torch_dtype is None or torch_dtype not in DTYPES.values():
        raise LoadError(f"There is no dtype {dtype!r}; choose auto, bfloat16, float16 or float32.")
    if quantization is not None and (backend, quantization) != ("cpu", "int8"):
        raise LoadError(f"Quantization {quantization!r} is not available: there is only 'int8', on the CPU.")
    if config.batch_invariant and backend not in ("cpu", "triton"):
        raise LoadError(f"batch_invariant needs the cpu or the triton backend, not {backend!r}.")
    if config.kv_cache_dtype == "fp8" and backend != "triton":
        raise LoadError(f"kv_cache_dtype='fp8' needs the triton backend, not {backend!r}.")
    try:
        if backend == "cpu":
            from toolkit_kernels.cpu import NumbaKernels

            return NumbaKernels(torch_dtype, quantization=quantization)
        if backend == "triton":
            return _create_triton_kernels(torch_dtype, config)
    except (ImportError, RuntimeError, ValueError) as error:
        raise LoadError(f"The {backend} backend cannot run: {error}") from error
    return TorchKernels(torch_dtype, "cuda" if torch.cuda.is_available() else "cpu")


def _create_triton_kernels(dtype: torch.dtype, config: EngineConfig) -> KernelBackend:
    from toolkit_kernels.gpu import TritonKernels
    from toolkit_kernels.gpu.device import INTERPRETED
    from toolkit_kernels.gpu.settings import KernelSettings

    settings = KernelSettings(
        batch_invariant=config.batch_invariant,
        kv_cache_dtype=config.kv_cache_dtype,
        fp8_activations=config.fp8_activations,
        tune_and_check=not INTERPRETED,  # the interpreter's timings mean nothing
        progress=config.progress,
    )
    return TritonKernels(dtype, settings=settings)


def get_free_memory(device: torch.device, gpu_memory_utilization: float) -> int:
    """In bytes."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
        return int(free_bytes - total_bytes * (1 - gpu_memory_utilization))
    free_bytes = psutil.virtual_memory().available
    # psutil does not see a container's limit.
    limit_path = Path("/sys/fs/cgroup/memory.max")
    if limit_path.exists() and (limit := limit_path.read_text().strip()) != "max":
        free_bytes = min(free_bytes, int(limit) - psutil.Process().memory_info().rss)
    return int(free_bytes)
