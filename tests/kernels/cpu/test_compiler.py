"""The cache of compiled kernels, in fresh processes."""

import platform
import shutil
from pathlib import Path

import pytest

import toolkit_kernels
from tests.kernels.cpu.toy import run_python

COMPILE_SCRIPT = "from toolkit_kernels.cpu import compiler, matrix; compiler.compile_kernel(matrix.linear)"


def test_cache_supports_a_read_only_package_and_is_invalidated_by_any_source_change(tmp_path):
    package = tmp_path / "toolkit_kernels"
    shutil.copytree(
        Path(toolkit_kernels.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    (package / "cpu/__pycache__").touch()  # unlike file permissions, this also blocks root

    def triggers_compilation(home):
        settings = {"PYTHONPATH": str(tmp_path), "HOME": str(home), "XDG_CACHE_HOME": str(home)}
        return (
            run_python(COMPILE_SCRIPT, NUMBA_CACHE_DIR="", **settings).count("Compiling the CPU kernels") == 1
        )

    assert triggers_compilation(tmp_path / "home")
    assert not triggers_compilation(tmp_path / "home")
    with (package / "cpu/formats.py").open("a") as source:
        source.write("# A file that the kernel only imports.\n")
    assert triggers_compilation(tmp_path / "home")
    assert triggers_compilation(package / "cpu/__pycache__")  # no writable cache directory


EMBED_SCRIPT = """
import sys, torch
from toolkit_kernels.cpu import NumbaKernels, compiler, packing
from toolkit_kernels.interface import Weight
%s
values = torch.randn(40, 8)
packed = NumbaKernels(torch.float32).pack_weight(Weight(values))
assert torch.equal(packing.unpack_weight(packed).values, values)
print("numba.np.linalg" in sys.modules, file=sys.stderr)
"""


def test_cached_kernel_runs_without_numbas_registries():
    run_python(EMBED_SCRIPT % "")  # fills the cache
    assert run_python(EMBED_SCRIPT % "").split() == ["False"]
    # If Numba's internals change, its public API loads the same cache, and the registries.
    assert run_python(EMBED_SCRIPT % "compiler.caching = None").split() == ["True"]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="Numba compiles for its own architecture only")
@pytest.mark.parametrize("cpu", ["znver5", "sapphirerapids"])
def test_every_kernel_compiles_for_avx512(tmp_path, cpu):
    run_python(
        """
import torch
from tests.kernels.cpu.operation_cases import CASES, CaseRunner
from tests.kernels.cpu.toy import TOY_CONFIGS, ToyModel
from toolkit_kernels.cpu import NumbaKernels
for dtype, quantization in [(torch.bfloat16, None), (torch.float16, None), (torch.float32, "int8")]:
    kernels = NumbaKernels(dtype, 1, quantization=quantization, tile="avx512bf16")
    ToyModel(kernels, TOY_CONFIGS["window"])  # traced, but never run
    for case in CASES.values():
        CaseRunner(kernels, case)
""",
        NUMBA_CPU_NAME=cpu,
        NUMBA_CPU_FEATURES="+avx512f,+avx512bw,+avx512bf16",
        NUMBA_CACHE_DIR=str(tmp_path),
    )
