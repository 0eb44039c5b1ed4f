"""Programmatic dependent launch (PDL): on Hopper, a kernel starts while the previous one is still running.

A kernel takes `USE_PDL: tl.constexpr`, is launched with `**get_pdl_options(...)`, and calls
`wait_for_previous_kernel(USE_PDL)` under these rules:

- Before the call it stores nothing, and loads only constants such as weights. An output may reuse memory that
  the previous kernel still reads.
- Every program makes the call, before any early return. The next kernel waits for this one alone, so only
  this wait orders it after the kernels before.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.dot import IS_INTERPRETED
from toolkit_kernels.gpu.settings import KernelSettings

MIN_PDL_CAPABILITY = 90


def get_pdl_options(device: Device, settings: KernelSettings) -> dict[str, bool]:
    """The kernel's argument and the launch option, which must agree."""
    use_pdl = device.capability >= MIN_PDL_CAPABILITY and not settings.plain_kernels
    return {"USE_PDL": use_pdl, "launch_pdl": use_pdl}


@triton.jit
def wait_for_previous_kernel(USE_PDL: tl.constexpr) -> None:
    """Wait until the previous kernel is complete and its stores are visible, then let the next one start.

    In this order, at most two kernels are resident. The next one starts only once every program of this one
    has started, so it cannot take an SM from them.
    """
    if USE_PDL and not IS_INTERPRETED:
        gdc_wait()
        gdc_launch_dependents()
