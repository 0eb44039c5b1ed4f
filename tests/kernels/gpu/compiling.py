"""Compiles the backend's kernels at a model's shapes without a GPU, by running it on meta tensors.

`python -m tests.kernels.gpu.compiling 90 Qwen3-8B-FP8 bfloat16` prints a report on each kernel as JSON. It
needs a process of its own: Triton cannot compile where it was imported as an interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.gpu.pdl_hazards import find_opcodes_before_wait
from tests.kernels.gpu.wgmma_hazards import disassemble, find_hazards
from toolkit.bench.kernel_cases import make_batch, make_sampling
from toolkit.models import load_model
from toolkit.models.synthetic import random_checkpoint
from toolkit_kernels.gpu import TritonKernels
from toolkit_kernels.gpu.device import CudaDevice, InterpreterDevice
from toolkit_kernels.interface import BatchLimits

NUM_SMS = {80: 108, 89: 128, 90: 132}  # A100, RTX 4090, H100
LIMITS = BatchLimits(
    max_num_batched_tokens=4096, max_num_seqs=256, max_num_logits=528, max_blocks_per_seq=1280
)


class CompileOnlyDevice(InterpreterDevice):
    warm_up = CudaDevice.warm_up

    def __init__(self, capability):
        super().__init__(capability, NUM_SMS[capability])
        self.torch_device = torch.device("meta")

    def capture_graphs(self, functions):
        for function in functions:
            function()
        return list(functions)


def compile_instead_of_launching(capability):
    """Returns a dict that collects the compiled kernels by hash."""
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    compiled, run = {}, triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    torch.Tensor.cpu = lambda tensor: torch.zeros_like(tensor, device="cpu")
    return compiled


def make_meta_checkpoint(name):
    checkpoint = random_checkpoint(name, num_hidden_layers=1)
    with checkpoint.open_tensors() as tensors:
        for key, stored in tensors.items():
            if key.endswith(".weight") and len(stored.shape) == 2:
                dtype = torch.float8_e4m3fn if stored.dtype != "F32" else torch.bfloat16
                tensors[key] = replace(
                    stored, read=partial(torch.empty, stored.shape, dtype=dtype, device="meta")
                )
    return replace(checkpoint, open_tensors=lambda: nullcontext(tensors))


def capture_model(kernels, name):
    checkpoint = make_meta_checkpoint(name)
    model = load_model(checkpoint, kernels, 64, progress=False)
    caches = model.allocate_kv_caches([20_000])
    return kernels.capture_forward(lambda batch: model.forward(batch, caches), LIMITS)


def run_sample_steps(kernels, forward):
    """Covers Triton's specializations: integers that are 1, multiples of 16 or neither, and empty arrays."""
    for spans in ([(0, 1)], [(9000, 1)] * 16, [(70, 3)] * 7, [(0, 4001)], [(5, 1)] * 256):
        logits = forward(make_batch(spans))
        for num_rows, num_logprobs in ((1, -1), (3, 15), (16, 20), (257, 0)):
            kernels.sample(logits, make_sampling(num_rows, logits_indices=0, num_logprobs=num_logprobs))
            kernels.sample(
                logits,
                make_sampling(
                    num_rows, logits_indices=0, grammar_bitmask=[[1] * 4748], penalty_token_ids=[1] * num_rows
                ),
            )


def describe_kernel(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", subprocess.check_output(command, text=True)))
        code = disassemble(file.name) if kernel.metadata.target.arch == 90 else ([], {})
    names = kernel.src.fn.arg_names
    return {
        "name": kernel.name.removesuffix("_kernel"),
        "constants": {names[path[0]]: value for path, value in kernel.src.constants.items()},
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "wgmma_hazards": find_hazards(*code),
        "before_pdl_wait": find_opcodes_before_wait(*code) if kernel.metadata.launch_pdl else None,
        "shared_memory_bytes": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(r"\b(?:ld|st|cp|mma|wgmma|cvt)\.[\w.:]+", kernel.asm["ptx"]))),
    }


def main(capability, model, dtype):
    compiled = compile_instead_of_launching(capability)
    kernels = TritonKernels(getattr(torch, dtype), CompileOnlyDevice(capability))
    forward = capture_model(kernels, model)
    num_compiled_at_startup = len(compiled)
    run_sample_steps(kernels, forward)
    print(
        json.dumps(
            {
                "num_recompilations": len(compiled) - num_compiled_at_startup,
                "kernels": list(map(describe_kernel, compiled.values())),
            }
        )
    )


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
