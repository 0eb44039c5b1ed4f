"""The compiled code of each family's forward pass, for three GPU architectures. No GPU is needed."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from tests.kernels.gpu.test_compiled import MAX_SHARED_MEMORY_KIB, has_instruction
from tests.support import ROOT

EXPERT_KERNELS = {"route_tokens", "expert_matmul", "combine_experts"}
DELTA_NET_KERNELS = {
    "causal_conv",
    "prepare_chunks",
    "scan_chunks",
    "delta_rule",
    "gated_norm_and_store_inputs",
}
GEMMA_KERNELS = {"rms_norm_add", "gated_activation", "soft_cap"}
MODEL_KERNELS = {
    "Qwen3-0.6B": set(),
    "Qwen3-8B": set(),
    "Qwen3-32B-FP8": set(),
    "Qwen3-30B-A3B": EXPERT_KERNELS,
    "Qwen3-30B-A3B-FP8": EXPERT_KERNELS,
    "Qwen3.5-27B": DELTA_NET_KERNELS,
    "Qwen3.5-35B-A3B": DELTA_NET_KERNELS | EXPERT_KERNELS,
    "Gemma-4-E2B": GEMMA_KERNELS,
    "Gemma-4-26B-A4B": GEMMA_KERNELS | EXPERT_KERNELS,
    "Mixtral-8x7B": EXPERT_KERNELS,
    "gpt-oss-20b": EXPERT_KERNELS,
}
PIPELINED_KERNELS = {"paged_attention", "expert_matmul", "scan_chunks"}
parametrize_capability = pytest.mark.parametrize("capability", MAX_SHARED_MEMORY_KIB, ids="sm_{}".format)


def assert_compiles_cleanly(capability, model, expected_names, *options):
    command = [sys.executable, "-m", "tests.kernels.gpu.compiling_families", str(capability), model, *options]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0 and "triton" not in process.stderr, process.stderr
    kernels = json.loads(process.stdout)
    assert {kernel["name"] for kernel in kernels} >= expected_names
    for kernel in kernels:
        assert kernel["spilled_bytes"] == 0 and kernel["wgmma_hazards"] == [], kernel
        assert kernel["shared_memory_bytes"] <= 1024 * MAX_SHARED_MEMORY_KIB[capability], kernel
        assert set(kernel["before_pdl_wait"] or []) <= {"LDG"}, kernel  # only weights may be loaded there
        if kernel["name"] in PIPELINED_KERNELS:
            assert has_instruction(kernel, "wgmma.mma_async", "mma.sync"), kernel
            assert has_instruction(kernel, "cp.async.cg"), kernel


def test_expert_and_delta_net_kernels_compile_for_decode():
    names = EXPERT_KERNELS | DELTA_NET_KERNELS - {"prepare_chunks", "scan_chunks"}
    assert_compiles_cleanly(90, "Qwen3.5-35B-A3B", names, "--sizes", "1", "--kernels", "|".join(names))


@pytest.mark.slow
@parametrize_capability
@pytest.mark.parametrize("model", MODEL_KERNELS)
def test_every_launch_of_a_model_compiles(model, capability):
    assert_compiles_cleanly(capability, model, MODEL_KERNELS[model] | {"paged_attention"})


@pytest.mark.slow
@parametrize_capability
@pytest.mark.parametrize("model", ["Qwen3-30B-A3B-FP8", "Gemma-4-26B-A4B", "gpt-oss-20b"])
@pytest.mark.parametrize(
    "settings",
    [
        {"batch_invariant": True},
        {"kv_cache_dtype": "fp8"},
        {"batch_invariant": True, "kv_cache_dtype": "fp8"},
    ],
    ids="+".join,
)
def test_attention_compiles_with_each_setting(settings, model, capability):
    """The models have heads of 64, 128, 256 and 512."""
    options = "--settings", json.dumps(settings), "--kernels", "rope|attention|merge"
    assert_compiles_cleanly(capability, model, {"paged_attention"}, *options)
