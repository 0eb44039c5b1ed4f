"""The settings of the Triton backend."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class KernelSettings:
    """The start-up check may replace a backend's settings and capture again, so read them at each launch.

    It changes none that affects the layout of a weight or of the KV cache.
    """

    batch_invariant: bool = False
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    fp8_activations: bool = True
    # No PDL, no fused or tuned matmul and no FP8 activations: the fallback after a failed start-up check.
    plain_kernels: bool = False
    tune_and_check: bool = False  # see startup.py
    progress: bool = False  # show the tuner's progress bar
