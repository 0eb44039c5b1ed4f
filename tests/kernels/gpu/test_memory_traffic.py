"""Memory traffic. Decode is memory-bound, so each weight and each cached value must be read exactly once."""

import numpy as np
import pytest
import torch

from tests.kernels.gpu.shared import INTERPRETED, create_kernels
from toolkit.bench import kernel_cases as cases
from toolkit_kernels.interface import AttentionShape, ResidualStream, Weight

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="only the interpreter shows each load")


@pytest.fixture
def get_read_counts(monkeypatch):
    """For each element of a tensor, how often kernels have loaded it."""
    from triton.runtime.interpreter import interpreter_builder

    load, addresses = interpreter_builder.create_masked_load, []

    def spy(pointers, mask, *args, **kwargs):
        addresses.append(pointers.data[mask.data].astype(np.int64))
        return load(pointers, mask, *args, **kwargs)

    def count_reads(tensor):
        offsets = (np.concatenate(addresses) - tensor.data_ptr()) // tensor.itemsize
        in_range_offsets = offsets[(offsets >= 0) & (offsets < tensor.numel())]
        return np.bincount(in_range_offsets, minlength=tensor.numel())

    monkeypatch.setattr(interpreter_builder, "create_masked_load", spy)
    return count_reads


@pytest.mark.parametrize(("window", "num_keys"), [(0, 203 + 6), (50, 52 + 6)])
def test_attention_reads_each_attended_key_and_value_once(get_read_counts, window, num_keys):
    """One read serves all query heads of a KV head and three query tokens, also with split-KV."""
    kernels, shape = create_kernels(torch.float16), AttentionShape(4, 1, 16)
    cache = kernels.allocate_kv_cache(9, shape).zero_()
    device_batch = kernels.prepare_batch(cases.make_batch([(200, 3), (5, 1)]))
    with kernels.runtime.activate():
        kernels.paged_attention(device_batch, cases.randn(kernels, 4, 64), shape, cache, window or None)
    assert (get_read_counts(cache).max(), get_read_counts(cache).sum()) == (1, num_keys * 2 * shape.head_dim)


@pytest.mark.parametrize("num_tokens", [1, 64])
@pytest.mark.parametrize("capability", [80, 90], ids=["weight-only", "FP8 activations"])
def test_fp8_linear_reads_each_weight_once(get_read_counts, capability, num_tokens):
    kernels = create_kernels(torch.float16, capability=capability)
    packed_weight = kernels.pack_weight(cases.make_fp8_weight(64, 1024))
    kernels.linear(cases.randn(kernels, num_tokens, 1024), packed_weight)
    assert (get_read_counts(packed_weight.qweight) == 1).all()


def test_fused_mlp_reads_each_weight_once(get_read_counts):
    kernels = create_kernels(torch.float16)
    gate_up, down = (kernels.pack_weight(Weight(torch.ones(shape))) for shape in ((128, 64), (64, 64)))
    stream = ResidualStream(cases.randn(kernels, 32, 64))
    hidden = kernels.rms_norm_linear_silu_and_mul(stream, torch.ones(64) / 64, 1e-6, gate_up)
    kernels.linear_add_residual(hidden, down, stream)
    assert (get_read_counts(gate_up.values) == 1).all() and (get_read_counts(down.values) == 1).all()


def test_sampling_reads_the_logits_once(get_read_counts):
    kernels = create_kernels()
    logits = cases.randn(kernels, 1, 3000)
    kernels.sample(logits, cases.make_sampling(1, temperature=1, top_k=20, top_p=0.5))
    assert (get_read_counts(logits) == 1).all()
