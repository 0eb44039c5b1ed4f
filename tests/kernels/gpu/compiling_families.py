"""Compiles the forward pass of any preset without a GPU. `compiling.py` explains the separate process.

`python -m tests.kernels.gpu.compiling_families 90 gpt-oss-20b` prints a report on each kernel as JSON.
"""

import argparse
import json
import re
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
import triton

from tests.kernels.gpu.compiling import (
    LIMITS,
    CompileOnlyDevice,
    compile_instead_of_launching,
    describe_kernel,
)
from toolkit.models import get_kv_cache_groups, load_model
from toolkit.models.synthetic import random_checkpoint
from toolkit.models.tensors import FP8, MXFP4
from toolkit_kernels.gpu import TritonKernels
from toolkit_kernels.gpu.cuda_graph import get_capture_sizes
from toolkit_kernels.gpu.device_batch import DeviceBatch
from toolkit_kernels.gpu.settings import KernelSettings


def load_meta_model(kernels, name):
    """One layer of each type."""
    checkpoint = random_checkpoint(name, num_hidden_layers=2)
    with checkpoint.open_tensors() as tensors:
        for key, stored in tensors.items():
            if len(stored.shape) >= 2:
                dtype = {FP8: torch.float8_e4m3fn, MXFP4: torch.uint8}.get(stored.dtype, torch.float32)
                read = partial(torch.empty, stored.shape, dtype=dtype, device="meta")
                tensors[key] = replace(stored, read=read)
    return load_model(
        replace(checkpoint, open_tensors=lambda: nullcontext(tensors)), kernels, 64, progress=False
    )


def skip_other_kernels(pattern):
    run = triton.JITFunction.run

    def run_if_selected(kernel, *args, **kwargs):
        if re.search(pattern, kernel.__name__):
            run(kernel, *args, **kwargs)

    triton.JITFunction.run = run_if_selected


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("capability", type=int)
    parser.add_argument("model")
    parser.add_argument("--settings", type=json.loads, default={})
    parser.add_argument("--kernels", default="", help="a regular expression for their names")
    parser.add_argument(
        "--sizes", type=int, nargs="+", default=get_capture_sizes(LIMITS.max_num_batched_tokens)
    )
    arguments = parser.parse_args()

    compiled = compile_instead_of_launching(arguments.capability)
    torch.Tensor.equal = lambda a, b: True  # on meta tensors, packing finds that FP8 rows share scales
    skip_other_kernels(arguments.kernels)
    kernels = TritonKernels(torch.bfloat16, CompileOnlyDevice(arguments.capability))
    kernels.settings = KernelSettings(**arguments.settings)
    model = load_meta_model(kernels, arguments.model)
    num_groups = len(get_kv_cache_groups(model.config))
    caches, recurrent_state = model.allocate_kv_caches([100] * num_groups), model.allocate_recurrent_state(8)
    limits = replace(LIMITS, num_kv_cache_groups=num_groups, has_recurrent_state=recurrent_state is not None)
    for size in arguments.sizes:
        batch = DeviceBatch(kernels.runtime, size, limits, kernels.create_attention_planners(size))
        model.forward(batch, caches)(len(batch.logits_indices))
    print(json.dumps(list(map(describe_kernel, compiled.values()))))


if __name__ == "__main__":
    main()
