"""Keeps PyTorch's OpenMP workers asleep while the CPU kernels' own thread pool does most of a step's work.

After each parallel operation those workers spin for milliseconds, on the cores that the next matmul needs.
"""

from contextlib import AbstractContextManager, nullcontext

import torch

from toolkit.engine.outputs import SchedulerOutput
from toolkit_kernels.openmp import limit_openmp_threads

# Of query-key pairs times threads: from here on, parallel attention gains more than the spinning costs.
MIN_PARALLEL_WORK = 2**19


def limit_torch_threads(scheduler_output: SchedulerOutput) -> AbstractContextManager[None]:
    num_threads, counts = torch.get_num_threads(), scheduler_output.num_scheduled_tokens.astype(int)
    num_pairs = counts @ (scheduler_output.num_computed_tokens + counts)
    return nullcontext() if num_pairs * num_threads >= MIN_PARALLEL_WORK else limit_openmp_threads(1)
