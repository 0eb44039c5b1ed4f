"""The GEMM microkernel: its results on the host, and its assembly for other CPUs."""

import ctypes
import re
from itertools import product

import numpy as np
import pytest
import torch
from llvmlite import binding as llvm
from llvmlite import ir

from tests.kernels.cpu.toy import TEST_ISAS
from toolkit_kernels.cpu import host, packing
from toolkit_kernels.cpu.formats import (
    BF16,
    DTYPES,
    FP16,
    FP32,
    INT8,
    INT16,
    MXFP4_FLOAT,
    MXFP4_INTEGER,
    PANEL_WIDTH,
)
from toolkit_kernels.cpu.isa import get_microkernel_config
from toolkit_kernels.cpu.memory import ArenaAllocator
from toolkit_kernels.cpu.microkernel import emit_microkernel, get_microkernel
from toolkit_kernels.cpu.microkernel_codegen import GemmArgs
from toolkit_kernels.interface import Weight

FLOAT_DTYPE_CODES = (FP32, BF16, FP16)


def run_gemm(isa, dtype_code, x, weight, c_in):
    """c_in + x @ weight.T, with NaN padding beyond k and around the result."""
    microkernel, (m, k) = get_microkernel(isa, dtype_code), x.shape
    packed = packing.pack_weight(Weight(weight), dtype_code, microkernel.strip_width, ArenaAllocator())
    layout = packed.layout
    if dtype_code == BF16 and k % 2:
        packed.streams[:, : layout.stride].view(np.uint16)[:, 1 - 2 * microkernel.strip_width :: 2] = 0xFFFF
    padded = torch.full((m + 1, k + 3), torch.nan, dtype=DTYPES[microkernel.activation_dtype_code])
    padded[:m, :k] = x
    out = torch.full((m + 1, PANEL_WIDTH + 1), torch.nan)
    args = GemmArgs(
        padded.data_ptr(), padded.stride(0) * padded.itemsize, m, layout.address, layout.strip_stride,
        layout.strip_width, k, c_in.data_ptr(), 4 * PANEL_WIDTH, out.data_ptr(), 4 * out.stride(0),
        prefetch_address=0,
    )  # fmt: skip
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(args))(microkernel.function)(*args)
    assert out[m].isnan().all() and out[:, PANEL_WIDTH].isnan().all()
    return out[:m, :PANEL_WIDTH]


@pytest.mark.parametrize(
    ("isa", "dtype_code"),
    sorted({*product(host.get_native_isas(), FLOAT_DTYPE_CODES), *product(TEST_ISAS, [BF16])}),
)
def test_small_integer_gemm_is_exact_for_every_row_count(isa, dtype_code):
    generator = torch.Generator().manual_seed(0)
    for m, k in product([*range(20), 49], [1, 2, 7, 64]):
        x, weight, c_in = (
            torch.randint(-127, 128, size, generator=generator).float()
            for size in [(m, k), (PANEL_WIDTH, k), (m, PANEL_WIDTH)]
        )
        assert torch.equal(run_gemm(isa, dtype_code, x, weight, c_in), c_in + x @ weight.T), (m, k)


def test_emulation_matches_intels_specification_of_vdpbf16ps():
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(size, 50, generator=generator).bfloat16().float() for size in (9, PANEL_WIDTH))
    x[0] *= 2.0**-130  # denormal
    x, expected = x.bfloat16().float(), torch.zeros(9, PANEL_WIDTH)
    for k in range(50):  # products of two bf16 are exact in fp32, so only the sums round
        factor = x[:, k ^ 1, None]
        expected += torch.where(factor.abs() < 2.0**-126, 0, factor) * weight[:, k ^ 1]
    assert torch.equal(run_gemm("emulated", BF16, x, weight, torch.zeros(9, PANEL_WIDTH)), expected)


def compile_inner_loops(isa, dtype_code, triple, cpu):
    """The assembly of each innermost loop, as compiled for a processor."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    signature = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(GemmArgs._fields))
    function = ir.Function(ir.Module(), signature, "gemm")
    function.module.triple = triple
    builder = ir.IRBuilder(function.append_basic_block())
    emit_microkernel(builder, isa, dtype_code, GemmArgs(*function.args))
    builder.ret_void()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, opt=3)
    module = llvm.parse_assembly(str(function.module))
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(module, passes)
    loop_pattern = r"^(\.LBB\w+):\n((?:\t.*\n)*?\t(?:j|b\.|cb)\w+\t.*\1\n)"
    return [body for _, body in re.findall(loop_pattern, machine.emit_assembly(module), re.MULTILINE)]


SPILL_PATTERN = r"[yz]mm.*%rsp|%rsp.*[yz]mm|\bq\d+.*\[sp"
X86, ARM = "x86_64-linux-gnu", "aarch64-linux-gnu"


@pytest.mark.parametrize(
    ("isa", "dtype_code", "triple", "cpu", "instruction", "max_count"),
    [
        ("avx512bf16", BF16, X86, "znver4", r"vdpbf16ps.*zmm", 16),
        ("avx512bf16", BF16, X86, "znver5", r"vdpbf16ps.*zmm", 16),
        ("avx512bf16", BF16, X86, "sapphirerapids", r"vdpbf16ps.*zmm", 16),
        ("avx512bf16", FP16, X86, "sapphirerapids", r"vfmadd.*zmm", 24),
        ("avx512bf16", INT8, X86, "znver5", r"vpdpwssd.*zmm", 12),
        ("avx512int16", INT16, X86, "skylake-avx512", r"vpmaddwd.*zmm", 12),
        ("avx512int16", INT16, X86, "icelake-server", r"(vpmaddwd|vpdpwssd).*zmm", 12),
        ("avx2int16", INT16, X86, "znver3", r"vpmaddwd.*ymm", 12),
        ("avx2int16", INT16, X86, "haswell", r"vpmaddwd.*ymm", 12),
        ("avx2int16", INT8, X86, "znver3", r"vpmaddwd.*ymm", 12),
        ("avx512", BF16, X86, "skylake-avx512", r"vfmadd.*zmm", 24),
        ("avx2", BF16, X86, "znver3", r"vfmadd.*ymm", 24),
        ("avx2", FP32, X86, "haswell", r"vfmadd.*ymm", 24),
        ("neon", BF16, ARM, "neoverse-n1", r"fmla.*\.4s", 48),
        ("neon", FP32, ARM, "neoverse-v2", r"fmla.*\.4s", 48),
        ("neon", INT8, ARM, "neoverse-n1", r"smlal", 32),
        ("neon", FP16, ARM, "neoverse-v2", r"fmla.*\.4s", 48),
    ],
)
def test_inner_loops_use_the_expected_instruction_without_spills(
    isa, dtype_code, triple, cpu, instruction, max_count
):
    loops = compile_inner_loops(isa, dtype_code, triple, cpu)
    counts = [len(re.findall(instruction, loop)) for loop in loops]
    assert len(loops) >= get_microkernel_config(isa, dtype_code).max_rows
    assert min(counts) > 0 and max(counts) == max_count
    for loop in loops:
        assert re.search("prefetch|prfm", loop)
        assert not re.search(SPILL_PATTERN, loop), loop


@pytest.mark.parametrize(
    ("isa", "dtype_code", "triple", "cpu", "lookup"),
    [
        ("avx2int16", MXFP4_INTEGER, X86, "znver3", r"vpshufb.*ymm"),
        pytest.param("avx2", MXFP4_FLOAT, X86, "haswell", r"vpshufb.*ymm", marks=pytest.mark.slow),
        pytest.param("avx512bf16", MXFP4_INTEGER, X86, "znver5", r"vpshufb.*zmm", marks=pytest.mark.slow),
        pytest.param("neon", MXFP4_FLOAT, ARM, "neoverse-v2", "tbl", marks=pytest.mark.slow),
    ],
)
def test_mxfp4_inner_loops_decode_with_a_byte_shuffle_without_spills(isa, dtype_code, triple, cpu, lookup):
    loops = compile_inner_loops(isa, dtype_code, triple, cpu)
    assert len(loops) >= get_microkernel_config(isa, dtype_code).max_rows
    for loop in loops:
        assert re.search(lookup, loop)
        assert not re.search(SPILL_PATTERN, loop), loop


@pytest.mark.parametrize("cpu", ["znver3", "haswell"])
def test_int16_inner_loops_have_no_address_arithmetic(cpu):
    for loop in compile_inner_loops("avx2int16", INT16, X86, cpu):
        assert not re.search(r"\tlea|\timul|%rsp", loop), loop
