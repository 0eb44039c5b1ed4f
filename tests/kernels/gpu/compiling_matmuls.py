"""Compiles every matmul variant that the tuner may choose, without a GPU.

`python -m tests.kernels.gpu.compiling_matmuls 90 bfloat16 dense` prints a report on each as JSON.
"""

import json
import sys
from itertools import product

import torch

from tests.kernels.gpu.compiling import CompileOnlyDevice, compile_instead_of_launching, describe_kernel
from toolkit_kernels.gpu import TritonKernels
from toolkit_kernels.gpu.matmul_configs import CUBLAS, TOKEN_BUCKETS, list_candidates
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.interface import ResidualStream, Weight

SIZE = 4096


def make_weight(weight_format):
    """For example "dense", "dense bias", "w8a16", "w8a8" or "w8a8 static"."""
    bias = torch.empty(SIZE) if "bias" in weight_format else None
    values = torch.empty(SIZE, SIZE, dtype=torch.float8_e4m3fn, device="meta")
    if "dense" in weight_format:
        return Weight(values, bias)
    if "static" in weight_format:
        return Weight(values, bias, torch.ones(SIZE, 1), input_scale=0.05)
    return Weight(values, bias, torch.ones(SIZE, SIZE // 128))


def main(capability, dtype, weight_format):
    compiled = compile_instead_of_launching(capability)
    kernels = TritonKernels(getattr(torch, dtype), CompileOnlyDevice(capability))
    weight, selector = kernels.pack_weight(make_weight(weight_format)), kernels.matmul_selector
    norm_weight = torch.empty(SIZE, device="meta")
    for batch_invariant, bucket in product([False, True], TOKEN_BUCKETS):
        kernels.settings = KernelSettings(batch_invariant, fp8_activations="w8a8" in weight_format)
        problem = selector.get_problem("linear", weight, kernels.settings)
        x = torch.empty(bucket, SIZE, dtype=kernels.dtype, device="meta")
        for config in set(
            list_candidates(problem, bucket, kernels.dtype, kernels.runtime, batch_invariant)
        ) - {CUBLAS}:
            selector.select_config = lambda *arguments, config=config: config
            kernels.linear(x, weight)
            kernels.rms_norm_linear(ResidualStream(x), norm_weight, 1e-6, weight)
            kernels.rms_norm_linear_silu_and_mul(ResidualStream(x), norm_weight, 1e-6, weight)
            kernels.linear_add_residual(x, weight, ResidualStream(x))
    print(json.dumps({"kernels": list(map(describe_kernel, compiled.values()))}))


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
