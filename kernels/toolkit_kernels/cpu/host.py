"""Host detection: the microkernel's ISA and the thread count."""

import math
import os
import platform
from contextlib import suppress
from pathlib import Path

from numba.core import codegen, config

from toolkit_kernels.cpu.isa import MICROKERNEL_CONFIGS

MAX_THREADS = 1024


def get_cpu_features() -> set[str]:
    """The instruction sets that Numba compiles for."""
    override = vars(config)["CPU_FEATURES"]  # from NUMBA_CPU_FEATURES
    feature_string = codegen.get_host_cpu_features() if override is None else override
    return {feature[1:] for feature in feature_string.split(",") if feature.startswith("+")}


def get_native_isas() -> list[str]:
    """The ISAs that this CPU supports, fastest first. The backend cannot run if the list is empty."""
    if os.name != "posix":
        return []
    if platform.machine() in ("aarch64", "arm64"):
        return ["neon"]
    required_features = {
        "avx512bf16": {"avx512bf16", "avx512bw"},
        "avx512int16": {"avx512bw"},
        "avx512": {"avx512f"},
        "avx2int16": {"avx2", "fma", "f16c"},
        "avx2": {"avx2", "fma", "f16c"},
    }
    return [isa for isa, required in required_features.items() if required <= get_cpu_features()]


def select_isa(name: str | None) -> str:
    native_isas = get_native_isas()
    if not native_isas:
        raise ValueError('The CPU kernels need Linux or macOS, with AVX2 or 64-bit Arm: use backend="torch".')
    name = (name or os.environ.get("TOKENGLASS_TILE") or native_isas[0]).strip().lower()
    if name == "portable":
        return next(
            isa
            for isa in native_isas
            if not (MICROKERNEL_CONFIGS[isa].use_bf16_dot or MICROKERNEL_CONFIGS[isa].use_int16_weights)
        )
    # LLVM can lower every ISA except avx512bf16 for any CPU, though a non-native one is slow.
    supported_isas = [isa for isa in MICROKERNEL_CONFIGS if isa in native_isas or isa != "avx512bf16"]
    if name not in supported_isas:
        raise ValueError(
            f"TOKENGLASS_TILE must be portable, {', '.join(supported_isas)} on this processor, not {name!r}."
        )
    return name


def resolve_num_threads(num_threads: int | None) -> int:
    requested = os.environ.get("TOKENGLASS_THREADS", "").strip() if num_threads is None else str(num_threads)
    if not requested:
        return max(1, math.floor(min(_count_physical_cores(), get_cpu_quota())))
    if not (requested.isdecimal() and 1 <= int(requested) <= MAX_THREADS):
        raise ValueError(f"TOKENGLASS_THREADS must be an integer from 1 to {MAX_THREADS}, not {requested!r}.")
    return int(requested)


def _count_physical_cores() -> int:
    """Physical cores in the affinity mask. SMT siblings count once, since they share FMA units."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    affinity = os.sched_getaffinity(0)
    try:
        topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({Path(topology.format(cpu)).read_text() for cpu in affinity})
    except OSError:
        return len(affinity)


def get_cpu_quota(root: Path = Path("/")) -> float:
    """The lowest CPU quota, in cores, of this process's cgroup and its ancestors."""
    quota, mount = math.inf, root / "sys/fs/cgroup"
    groups = []
    with suppress(OSError):
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    for _, controllers, path in groups:
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Only cgroup v1 names its controllers.
        filenames = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for directory in (group, *group.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                text = " ".join((mount / controllers / directory / name).read_text() for name in filenames)
                quota_us, period_us = map(int, text.split())
                if quota_us > 0:
                    quota = min(quota, quota_us / period_us)
    return quota
