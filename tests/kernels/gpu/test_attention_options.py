"""Attention beyond Llama's: softmax options, partial rotary embedding, an FP8 cache and batch invariance."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.kernels.gpu.shared import TOLERANCE, create_kernels
from toolkit.bench.kernel_cases import make_attention_case, make_batch, randn
from toolkit_kernels.gpu import attention_config, attention_plan
from toolkit_kernels.gpu.e4m3 import FP8_DTYPE
from toolkit_kernels.gpu.settings import KernelSettings
from toolkit_kernels.interface import AttentionShape, Rope, SoftmaxOptions
from toolkit_kernels.reference import TorchKernels
from toolkit_kernels.reference.fallback import ReferenceFallback

pytestmark = pytest.mark.gpu

FP8_CACHE, INVARIANT = KernelSettings(kv_cache_dtype="fp8"), KernelSettings(batch_invariant=True)
slow = pytest.mark.slow


@pytest.mark.parametrize("settings", [None, INVARIANT], ids=["default", "invariant"])
def test_scale_soft_cap_and_sinks(monkeypatch, settings):
    """The first sequence is split, so both kernels apply the sinks."""
    monkeypatch.setattr(attention_plan, "SEGMENT_SIZE", 64)
    case = make_attention_case("", [(130, 1), (0, 3)], AttentionShape(2, 1, 16), use_softmax_options=True)
    assert case.compute_error(create_kernels(settings=settings)) < TOLERANCE[torch.float32]


@slow
@pytest.mark.parametrize("capability", [80, None])
@pytest.mark.parametrize("mode", ["decode", "prefill", "invariant"])
@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
def test_every_attention_tile_matches_the_reference(monkeypatch, head_dim, mode, capability):
    monkeypatch.setattr(attention_config, "MIN_PREFILL_TOKENS", 1 if mode == "prefill" else 1000)
    overrides = {"capability": capability} if capability else {}
    kernels = create_kernels(torch.float16, INVARIANT if mode == "invariant" else None, **overrides)
    case = make_attention_case("", [(270, 18)], AttentionShape(8, 1, head_dim), sliding_window=260)
    assert case.compute_error(kernels) < TOLERANCE[torch.float16]


def test_head_dim_above_the_limit_is_rejected():
    with pytest.raises(ValueError, match=r"head_dim is 520, .* at most 512"):
        make_attention_case("", [(0, 1)], AttentionShape(1, 1, 520)).compute_error(create_kernels())


@pytest.mark.parametrize(("num_rotated", "pair_offset"), [(8, None), (6, 12), (24, None)])
def test_partial_rope_value_norm_and_shared_kv(num_rotated, pair_offset):
    shape, batch = AttentionShape(3, 2, 24), make_batch([(30, 2), (0, 1)])

    def run(kernels):
        rope = Rope(randn(kernels, 32, num_rotated), randn(kernels, 32), pair_offset)
        norms = randn(kernels, 24, seed=2), randn(kernels, 24, seed=3)
        cache = kernels.allocate_kv_cache(3, shape)
        device_batch, qkv = kernels.prepare_batch(batch), randn(kernels, 3, 7 * 24)
        return (
            kernels.apply_rope_and_store_kv(device_batch, qkv, shape, rope, norms, 0.1, cache, 0, True),
            kernels.read_kv_cache(cache, device_batch.get_slot_mapping(0)),
            kernels.apply_rope_to_queries(device_batch, randn(kernels, 3, 72), shape, rope, norms[0], 0.1),
        )

    kernels = create_kernels()
    torch.testing.assert_close(run(kernels), run(TorchKernels(kernels.dtype, kernels.device)))


def test_fp8_cache_rounds_to_nearest_even_and_saturates():
    """Every e4m3 value, every midpoint, the neighbours of both, and values out of range."""
    kernels, shape = create_kernels(settings=FP8_CACHE), AttentionShape(1, 1, 512)
    exact = torch.arange(127, dtype=torch.uint8).view(FP8_DTYPE).float()
    points = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, torch.tensor([464, 500, 1e9])])
    values = torch.cat([points, points * (1 + 2**-22), points * (1 - 2**-22)])
    values = torch.cat([values, -values]).view(3, 512).to(kernels.device)
    cache, rope = kernels.allocate_kv_cache(2, shape), Rope(values.new_zeros(3, 512))
    assert cache.nbytes == 2 * 32 * 2 * 512
    batch = kernels.prepare_batch(make_batch([(0, 3)]))
    slots, expected = batch.get_slot_mapping(0), values.clamp(-448, 448).to(FP8_DTYPE).float()[:, None]
    with kernels.runtime.activate():
        kernels.apply_rope_and_store_kv(batch, values.repeat(1, 3), shape, rope, None, 0.0, cache)
        kernels.copy_blocks([cache], np.int32([1]), np.int32([0]))
        assert kernels.read_kv_cache(cache, slots - 32)[1].float().equal(expected)
        kernels.write_kv_cache(cache, slots, values[:, None], -values[:, None])
        assert kernels.read_kv_cache(cache, slots)[1].float().equal(-expected)


@pytest.mark.parametrize(("dtype", "capability"), [(torch.float32, 80), (torch.bfloat16, None)], ids=str)
def test_attention_on_an_fp8_cache_matches_the_reference_on_the_same_cache(dtype, capability):
    kernels = create_kernels(dtype, FP8_CACHE, **{"capability": capability} if capability else {})
    shape, spans = AttentionShape(4, 2, 16), [(70, 2), (0, 3)]
    cache = kernels.allocate_kv_cache(5, shape)
    cache.view(torch.int8).fill_(127)  # NaN
    history = kernels.prepare_batch(make_batch([(0, 72), (0, 3)]))
    keys, values = randn(kernels, 2, 75, 2, 16)
    kernels.write_kv_cache(cache, history.get_slot_mapping(0), keys, values / 50)  # many are subnormal
    arguments = kernels.prepare_batch(make_batch(spans)), randn(kernels, 5, 64, seed=1), shape, cache, None
    with kernels.runtime.activate():
        actual, expected = (
            kernels.paged_attention(*arguments),
            ReferenceFallback.paged_attention(kernels, *arguments),
        )
    assert (actual - expected).norm() < TOLERANCE[dtype] * expected.norm()


@pytest.mark.parametrize(
    ("dtype", "window", "segment_size"),
    [
        (torch.float32, None, 64),
        (torch.float16, 70, 64),
        pytest.param(torch.float32, 70, 64, marks=slow),
        pytest.param(torch.bfloat16, None, 512, marks=slow),
    ],
    ids=str,
)
def test_batch_invariant_attention_is_bitwise_equal(monkeypatch, dtype, window, segment_size):
    """Decode, drafts and prefill, with and without splits, on both sides of a segment's boundary."""
    monkeypatch.setattr(attention_plan, "SEGMENT_SIZE", segment_size)
    shape, boundary = AttentionShape(2, 1, 16), 3 * segment_size
    kernels = create_kernels(dtype, INVARIANT)
    history, cache = make_batch([(0, boundary + 4)]), kernels.allocate_kv_cache(boundary // 32 + 2, shape)
    slots = torch.from_numpy(history.slot_mapping[0]).to(kernels.device)
    kernels.write_kv_cache(cache.fill_(torch.nan), slots, *randn(kernels, 2, len(slots), 1, 16))
    queries, softmax = randn(kernels, len(slots), 32, seed=1), SoftmaxOptions(sinks=randn(kernels, 2).float())

    def run(spans, num_sms):
        """Every span belongs to the same sequence."""
        kernels.runtime.num_sms = num_sms
        batch = replace(make_batch(spans), block_tables=history.block_tables.repeat(len(spans), 1))
        device_batch = kernels.prepare_batch(batch)
        with kernels.runtime.activate():
            out = kernels.paged_attention(
                device_batch, queries[batch.positions], shape, cache, window, 0, softmax
            )
        return out[-5:], device_batch.attention_plans[shape].num_merges.item()

    expected, num_merges = run([(boundary - 35, 39)], num_sms=0)
    assert num_merges == 0 and expected.isfinite().all()
    for spans, num_sms in [([(boundary - 1, 5)], 1), ([(boundary - 1, 1), (boundary, 4)], 8)]:
        actual, num_merges = run(spans, num_sms)
        assert num_merges == 5 and actual.equal(expected)
