"""The throughput of one engine step, compared with the machine's roofline."""

import timeit
from collections.abc import Sequence

import numpy as np
import pandas as pd

from toolkit.bench.machine import measure_peak_rates
from toolkit.bench.models import ModelSize
from toolkit.engine.engine import Engine

NUM_REPEATS = 3


def roofline(engine: Engine, step_sizes: Sequence[int] = (1, 2, 4, 8, 16, 32, 64, 128, 512)) -> pd.DataFrame:
    """Tokens per second for each step size, with the memory-bound and compute-bound limits."""
    rates, size = measure_peak_rates(engine.kernels), ModelSize.from_engine(engine)
    rng = np.random.default_rng()

    def time_step(num_tokens: int) -> float:
        uncached_ids = rng.integers(len(engine.tokenizer), size=num_tokens).tolist()
        request = engine.prepare(uncached_ids, max_tokens=1, temperature=0)
        return timeit.timeit(lambda: engine.run([request]), number=1)

    rows = {
        num_tokens: {
            "measured": num_tokens / min(time_step(num_tokens) for _ in range(NUM_REPEATS)),
            "memory limit": num_tokens * rates.bandwidth / size.weight_bytes,
            "arithmetic limit": num_tokens
            * rates.flops
            / (num_tokens * size.layer_flops + size.lm_head_flops),
        }
        for num_tokens in step_sizes
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("tokens in the step")
