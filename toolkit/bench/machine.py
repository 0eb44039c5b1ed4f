"""The benchmark's hardware and software, and the measured peak memory bandwidth and FLOP/s."""

import os
import platform
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import torch

from toolkit import __version__
from toolkit.engine.engine import Engine
from toolkit_kernels.interface import KernelBackend

LIBRARIES = ("torch", "numba", "llguidance", "xgrammar", "transformers")


@dataclass(frozen=True)
class PeakRates:
    bandwidth: float  # bytes per second
    flops: float


def measure_peak_rates(kernels: KernelBackend) -> PeakRates:
    if kernels.device.type == "cuda":
        from toolkit.bench.kernels import FULL, measure_roofline
        from toolkit_kernels.gpu import TritonKernels

        roofline = measure_roofline(TritonKernels(kernels.dtype), FULL)
        return PeakRates(roofline.bandwidth, roofline.flops)
    from toolkit_kernels.cpu import NumbaKernels
    from toolkit_kernels.cpu.roofline import matmul_rate, read_bandwidth

    cpu_kernels = kernels if isinstance(kernels, NumbaKernels) else NumbaKernels(kernels.dtype)
    return PeakRates(read_bandwidth(cpu_kernels), matmul_rate(cpu_kernels))


def describe_environment(engine: Engine) -> dict[str, str]:
    kernels = engine.kernels
    is_gpu = kernels.device.type == "cuda"
    setting = {
        "model": engine.name,
        "hardware": torch.cuda.get_device_name() if is_gpu else f"{_get_cpu_name()}, {os.cpu_count()} CPUs",
        "backend": engine.backend,
        "dtype": str(kernels.dtype).removeprefix("torch."),
    }
    setting |= {
        name: str(value)
        for name in ("quantization", "tile", "threads")
        if (value := getattr(kernels, name, None))
    }
    return setting | {"tokenglass": __version__} | {name: version(name) for name in LIBRARIES}


def _get_cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = (
        [line for line in cpuinfo.read_text().splitlines() if "model name" in line]
        if cpuinfo.exists()
        else []
    )
    return names[0].partition(": ")[2] if names else platform.machine()
