"""The 12-bit weight code, against the int16 weights that it encodes."""

import re

import pytest
import torch

from tests.kernels.cpu.test_matrix import apply_to_rows, get_allocated_bytes, make_random
from tests.kernels.cpu.test_microkernel import X86, compile_inner_loops
from tests.kernels.cpu.test_quantization import run_linear
from toolkit_kernels.cpu import NumbaKernels, backend, host, packing
from toolkit_kernels.cpu.formats import INT12, INT16, QUANT_GROUP_SIZE
from toolkit_kernels.cpu.int12 import MAX_MAGNITUDE
from toolkit_kernels.cpu.memory import ArenaAllocator
from toolkit_kernels.interface import Weight

pytestmark = pytest.mark.skipif("avx2" not in host.get_cpu_features(), reason="decoding needs AVX2")


def test_every_integer_of_eight_significant_bits_is_exact(monkeypatch):
    monkeypatch.setattr(backend, "MIN_INT12_WEIGHTS", 0)
    integers = torch.arange(-MAX_MAGNITUDE, MAX_MAGNITUDE + 1).bfloat16().unique().float()
    # The largest magnitude gives every channel a scale of 1.
    weight = torch.stack([integers, integers.flip(0), torch.full_like(integers, MAX_MAGNITUDE)], dim=1)
    assert torch.equal(
        apply_to_rows(NumbaKernels(torch.bfloat16, 1, tile="avx2int16"), Weight(weight)), weight
    )
    assert torch.equal(run_linear(torch.eye(3), weight).round(), weight.T)


@pytest.mark.parametrize("size", [(1, 1), (33, 7), (70, 9001)])
def test_unpacked_weights_equal_those_of_int16(size):
    weight = Weight(make_random(*size) ** 3 * 10 ** make_random(size[0], 1))
    expected, actual = (
        packing.unpack_weight(packing.pack_weight(weight, dtype_code, 8, ArenaAllocator())).values
        for dtype_code in (INT16, INT12)
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("tile", ["avx2int16", "avx512int16"])
@pytest.mark.parametrize("in_features", [1, 75, QUANT_GROUP_SIZE, 2 * QUANT_GROUP_SIZE + 75])
def test_products_equal_those_of_int16_for_every_row_count(tile, in_features, monkeypatch):
    x, weight, bias = make_random(300, in_features), make_random(77, in_features) ** 3, make_random(77)
    expected = run_linear(x, weight, bias=bias)
    monkeypatch.setattr(backend, "MIN_INT12_WEIGHTS", 0)
    for num_rows in (*range(1, 18), 23, 300):
        assert torch.equal(run_linear(x[:num_rows], weight, tile, bias), expected[:num_rows]), num_rows


def test_a_large_matrix_takes_three_quarters_of_its_bf16_size():
    kernels, values = NumbaKernels(torch.bfloat16, 1, tile="avx2int16"), make_random(1024, 2048)
    num_bytes = get_allocated_bytes(kernels.pack_weight(Weight(values)))
    assert num_bytes == kernels.get_packed_bytes(Weight(values.to("meta")))
    assert num_bytes < 0.755 * 2 * values.numel()


@pytest.mark.parametrize(
    ("isa", "cpu"),
    [("avx2int16", "znver3"), pytest.param("avx512int16", "icelake-server", marks=pytest.mark.slow)],
)
def test_inner_loops_prefetch_and_store_no_vector_to_a_spill_slot(isa, cpu):
    loops = compile_inner_loops(isa, INT12, X86, cpu)
    assert sum("vpmaddubsw" in loop for loop in loops) >= 6
    for loop in loops:
        assert re.search("vpmaddwd|vpdpwssd", loop) and "prefetch" in loop
        assert not re.search(r"[yz]mm\d+, -?\d*\(%rsp\)", loop), loop
