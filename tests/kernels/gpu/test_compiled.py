"""The compiled code of every launch of Qwen3-8B, for three GPU architectures. No GPU is needed."""

import json
import os
import re
import subprocess
import sys
from itertools import product

import pytest

pytest.importorskip("triton")

from tests.kernels.gpu.pdl_hazards import find_opcodes_before_wait
from tests.kernels.gpu.wgmma_hazards import find_hazards
from tests.support import ROOT

MAX_SHARED_MEMORY_KIB = {80: 163, 89: 99, 90: 227}  # for one thread block
KERNEL_NAMES = {
    "resolve_placeholders",
    "fused_add_rms_norm",
    "rope_and_store_kv",
    "paged_attention",
    "merge_kv_splits",
    "matmul",
    "reduce_logits",
    "select_token",
}


# Ampere dequantizes the weights of a large batch for cuBLAS, which has no SwiGLU epilogue.
FP8_KERNEL_NAMES = {80: {"fp8_dequantize", "silu_and_mul"}, 89: {"fp8_quantize"}, 90: {"fp8_quantize"}}


def compile_model(capability, *arguments, module="compiling"):
    command = [sys.executable, "-m", f"tests.kernels.gpu.{module}", str(capability), *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout) | {"capability": capability, "warnings": process.stderr}


@pytest.fixture(scope="module", params=MAX_SHARED_MEMORY_KIB, ids="sm_{}".format)
def report(request):
    """With the configs that precede tuning."""
    return compile_model(request.param, "Qwen3-8B-FP8", "bfloat16")


def get_kernels(report, *names):
    return [kernel for kernel in report["kernels"] if kernel["name"] in names]


def has_instruction(kernel, *prefixes):
    return any(instruction.startswith(prefixes) for instruction in kernel["instructions"])


def test_all_kernels_compile_at_startup_and_never_recompile(report):
    assert {kernel["name"] for kernel in report["kernels"]} == KERNEL_NAMES | FP8_KERNEL_NAMES[
        report["capability"]
    ]
    assert report["num_recompilations"] == 0
    assert "triton" not in report["warnings"]


def assert_no_kernel_spills_or_has_a_hazard(report):
    for kernel in report["kernels"]:
        assert kernel["spilled_bytes"] == 0, kernel
        assert kernel["shared_memory_bytes"] <= 1024 * MAX_SHARED_MEMORY_KIB[report["capability"]], kernel
        assert kernel["wgmma_hazards"] == [], kernel
        assert not kernel["before_pdl_wait"], kernel


def test_no_kernel_spills_exceeds_shared_memory_or_has_a_wgmma_or_pdl_hazard(report):
    assert_no_kernel_spills_or_has_a_hazard(report)


def test_every_kernel_of_a_layer_uses_pdl_on_hopper_only(report):
    for kernel in get_kernels(report, "matmul", "rope_and_store_kv", "paged_attention", "merge_kv_splits"):
        assert (kernel["before_pdl_wait"] is not None) == (report["capability"] == 90), kernel


def test_pdl_search_finds_a_store_on_a_branch_around_the_wait():
    code = [
        ("0000", "@P0 ", "BRA", ["`(.L_x_0)"]),
        ("0010", None, "ACQBULK", [""]),
        ("0020", None, "LDG.E", ["R0", "[R2.64]"]),
        ("0030", None, "STG.E", ["[R2.64]", "R0"]),
        ("0040", None, "EXIT", [""]),
    ]
    assert find_opcodes_before_wait(code, {".L_x_0": 3}) == ["EXIT", "STG"]
    assert find_opcodes_before_wait(code[1:], {}) == []


@pytest.mark.parametrize(("pending_count", "expected"), [("0x1", ["0000 F2FP R5, R8, R9"]), ("0x0", [])])
def test_hazard_search_follows_a_loop_into_its_next_iteration(pending_count, expected):
    loop = [
        ("0000", None, "F2FP", ["R5", "R8", "R9"]),
        ("0010", None, "HGMMA.64x128x16.F32.BF16", ["R24", "R4", "gdesc[UR4]", "R24", "gsb0"]),
        ("0020", None, "WARPGROUP.DEPBAR.LE", ["gsb0", pending_count]),
        ("0030", "@P0 ", "BRA", ["`(.L_x_0)"]),
        ("0040", None, "EXIT", [""]),
    ]
    assert find_hazards(loop, {".L_x_0": 0}) == expected


def test_loads_are_16_bytes_wide(report):
    for kernel in get_kernels(
        report, *KERNEL_NAMES - {"resolve_placeholders"}, *FP8_KERNEL_NAMES[report["capability"]]
    ):
        assert has_instruction(kernel, "ld.global.v4", "cp.async.cg"), kernel
    for kernel in get_kernels(
        report,
        "fused_add_rms_norm",
        "rope_and_store_kv",
        "silu_and_mul",
        "paged_attention",
        "matmul",
        "fp8_quantize",
        "fp8_dequantize",
    ):
        assert not has_instruction(kernel, "ld.global.b16", "ld.global.b8", "st.global.b16"), kernel


def test_matmuls_use_tensor_cores_and_asynchronous_copies(report):
    for kernel in get_kernels(report, "paged_attention", "matmul"):
        # matmul computes the transposed product, so its left operand has BLOCK_N rows.
        num_rows = kernel["constants"]["BLOCK_N" if kernel["name"] == "matmul" else "BLOCK_M"]
        uses_wgmma = report["capability"] == 90 and num_rows >= 64
        assert has_instruction(kernel, "wgmma.mma_async" if uses_wgmma else "mma.sync"), kernel
        assert has_instruction(kernel, "cp.async.cg"), kernel


def test_matmuls_multiply_in_fp8_from_sm_89(report):
    for kernel in get_kernels(report, "matmul"):
        has_fp8_product = any(re.match(r"(wg)?mma.*e4m3\.e4m3", name) for name in kernel["instructions"])
        assert has_fp8_product == (report["capability"] >= 89), kernel


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "dtype", "weight_format"),
    [
        *product(MAX_SHARED_MEMORY_KIB, ["bfloat16"], ["dense", "w8a16"]),
        *product([89, 90], ["bfloat16"], ["w8a8", "w8a8 static"]),
        (90, "float16", "dense bias"),
        (89, "float32", "w8a16"),
    ],
)
def test_every_matmul_variant_of_the_tuner_compiles_cleanly(capability, dtype, weight_format):
    report = compile_model(capability, dtype, weight_format, module="compiling_matmuls")
    assert_no_kernel_spills_or_has_a_hazard(report)
    for kernel in get_kernels(report, "matmul") if weight_format == "w8a16" else ():
        assert has_instruction(kernel, "cvt.rn.f16x2.e4m3x2") == (capability >= 89), kernel


@pytest.mark.slow
def test_bf16_model_compiles_cleanly_for_hopper():
    report = compile_model(90, "Qwen3-8B", "bfloat16")
    assert_no_kernel_spills_or_has_a_hazard(report)
    assert report["num_recompilations"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        ("SmolLM2-135M", "bfloat16"),
        ("Qwen2.5-7B", "float16"),
        ("Ministral-3-8B-FP8", "bfloat16"),
        ("Qwen3-8B-FP8", "float32"),
    ],
)
def test_other_models_fit_the_shared_memory_of_sm_89(model, dtype):
    report = compile_model(89, model, dtype)
    assert report["num_recompilations"] == 0
    assert (
        max(kernel["shared_memory_bytes"] for kernel in report["kernels"]) <= 1024 * MAX_SHARED_MEMORY_KIB[89]
    )
