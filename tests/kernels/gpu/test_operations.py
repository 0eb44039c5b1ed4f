"""The forward pass's kernels against the reference, at edge-case shapes."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.kernels.gpu.shared import DTYPES, TOLERANCE, create_kernels
from toolkit.bench import kernel_cases as cases
from toolkit_kernels.gpu.attention_config import AttentionConfig
from toolkit_kernels.gpu.attention_plan import MAX_KV_SPLITS, SplitKVPlanner
from toolkit_kernels.interface import BLOCK_SIZE, AttentionShape, Rope
from toolkit_kernels.reference import TorchKernels

pytestmark = pytest.mark.gpu
parametrize_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def assert_matches_reference(case, kernels):
    assert case.compute_error(kernels) < TOLERANCE[kernels.dtype]


@parametrize_dtype
@pytest.mark.parametrize("width", [1, 77, 576, 5120])
def test_rms_norm_and_silu_and_mul(dtype, width):
    assert_matches_reference(cases.make_rms_norm_case(3, width), create_kernels(dtype))
    assert_matches_reference(cases.make_silu_and_mul_case(3, width), create_kernels(dtype))


def test_norm_updates_the_residual_only_when_given_an_update():
    kernels = create_kernels()
    update, before = cases.randn(kernels, 3, 77), cases.randn(kernels, 3, 77, seed=1)
    residual, norm_weight = before.clone(), cases.randn(kernels, 77, seed=2)
    out = kernels.fused_add_rms_norm(None, residual, norm_weight, 0.5)
    assert residual.equal(before)
    torch.testing.assert_close(
        out, TorchKernels(torch.float32).fused_add_rms_norm(None, before, norm_weight, 0.5)
    )
    kernels.fused_add_rms_norm(update, residual, norm_weight, 0.5)
    assert residual.equal(before + update)


def test_silu_and_mul_is_finite_for_extreme_gates():
    kernels = create_kernels()
    with kernels.runtime.activate():
        out = kernels.silu_and_mul(torch.tensor([[-1e4, 1e4, 2, 2]], device=kernels.device))
    assert out.tolist() == [pytest.approx([0, 2e4])]


@parametrize_dtype
@pytest.mark.parametrize(
    ("shape", "use_qk_norm", "use_query_scale"),
    [
        (AttentionShape(9, 3, 64), False, False),
        (AttentionShape(14, 2, 80), True, True),
        (AttentionShape(1, 1, 6), True, False),
    ],
)
def test_rope(dtype, shape, use_qk_norm, use_query_scale):
    assert_matches_reference(
        cases.make_rope_case([(30, 3), (0, 1)], shape, use_qk_norm, use_query_scale), create_kernels(dtype)
    )


def test_rope_writes_the_same_cache_slots_as_the_reference():
    kernels = create_kernels()
    shape = AttentionShape(20, 5, 24)
    batch = cases.make_batch([(30, 3), (0, 1), (70, 1)])
    reference = TorchKernels(kernels.dtype, kernels.device)
    qkv = cases.randn(kernels, 5, 30 * 24)
    rope = Rope(cases.randn(kernels, 71, 24, seed=1), cases.randn(kernels, 71))
    qk_norms = cases.randn(kernels, 24, seed=2), cases.randn(kernels, 24, seed=3)
    cache = kernels.allocate_kv_cache(7, shape).fill_(7)
    expected = reference.allocate_kv_cache(7, shape).fill_(7)
    kernels.apply_rope_and_store_kv(kernels.prepare_batch(batch), qkv, shape, rope, qk_norms, 1e-6, cache)
    reference.apply_rope_and_store_kv(
        reference.prepare_batch(batch), qkv, shape, rope, qk_norms, 1e-6, expected
    )
    torch.testing.assert_close(cache.unflatten(1, (2, 5)).permute(1, 0, 3, 2, 4).flatten(1, 2), expected)


MIXED_SPANS = [(0, 19), (0, 1), (61, 5)]


@parametrize_dtype
@pytest.mark.parametrize(
    "shape",
    [AttentionShape(4, 1, 128), AttentionShape(7, 1, 40), AttentionShape(2, 2, 6), AttentionShape(2, 1, 256)],
    ids=str,
)
def test_attention_mixes_prefill_and_decode(dtype, shape):
    assert_matches_reference(cases.make_attention_case("", MIXED_SPANS, shape), create_kernels(dtype))


@pytest.mark.parametrize("sliding_window", [1, 2, 32, 33, 2**31 - 1])
def test_sliding_window_attention(sliding_window):
    assert_matches_reference(
        cases.make_attention_case("", MIXED_SPANS, AttentionShape(3, 1, 16), sliding_window), create_kernels()
    )


def test_attention_with_more_query_heads_than_tile_rows():
    assert_matches_reference(
        cases.make_attention_case("", [(3, 2)], AttentionShape(71, 1, 16)), create_kernels(torch.float16)
    )


@pytest.mark.parametrize("sliding_window", [0, 3, 100])
def test_split_kv_attention(sliding_window):
    """A narrow window leaves some splits empty, and masks all of a split's keys for some rows."""
    kernels, shape, spans = create_kernels(num_sms=16), AttentionShape(4, 2, 16), [(5, 1), (127, 4), (130, 1)]
    assert_matches_reference(cases.make_attention_case("", spans, shape, sliding_window), kernels)
    assert kernels.prepare_batch(cases.make_batch(spans)).attention_plans[shape].num_merges.item() == 5


def test_attention_with_cache_offsets_beyond_int32():
    """The cache takes 4 GiB on a GPU. On a CPU, untouched pages are never allocated."""
    kernels = create_kernels(torch.float16)
    shape = AttentionShape(1, 1, 128)
    batch = cases.make_batch([(0, 2)])
    last_block_id = 2**31 // (2 * BLOCK_SIZE * shape.head_dim) + 1
    batch.block_tables[:] = last_block_id
    batch.slot_mapping[:] = last_block_id * BLOCK_SIZE + np.arange(2)
    cache, device_batch = kernels.allocate_kv_cache(last_block_id + 1, shape), kernels.prepare_batch(batch)
    qkv, rope = cases.randn(kernels, 2, 384), Rope(torch.zeros(2, 128, device=kernels.device))
    with kernels.runtime.activate():
        out = kernels.paged_attention(
            device_batch,
            kernels.apply_rope_and_store_kv(device_batch, qkv, shape, rope, None, 0.0, cache),
            shape,
            cache,
            None,
        )
    assert cache[last_block_id, 1, :2].equal(qkv[:, 256:])
    torch.testing.assert_close(out, torch.stack([qkv[0, 256:], qkv[:, 256:].mean(0)]))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 40_000), st.integers(1, 70)), min_size=1, max_size=12),
    st.integers(1, 64),
    st.integers(1, 264),
    st.sampled_from([None, 64, 512]),
)
def test_attention_plan_covers_every_token_and_fits_its_buffers(spans, tile_size, num_sms, segment_size):
    batch = cases.make_batch(spans)
    planner = SplitKVPlanner(AttentionConfig(tile_size, 64, 64, 64, 4, 5), num_sms, segment_size)
    tasks, merges = planner.build_plan(batch)
    assert len(tasks) <= planner.get_max_num_tasks(len(batch.input_ids), len(spans))
    split_counts, expected_merges = np.zeros_like(batch.input_ids), {}
    for task in tasks.tolist():
        num_tokens, first_token, first_position, table_offset, split_index, num_splits, first_row = task
        seq_index = table_offset // batch.block_tables.shape[2]
        seq_start, seq_end = batch.query_start_loc[seq_index : seq_index + 2]
        assert seq_start <= first_token < first_token + num_tokens <= seq_end
        assert first_position == batch.positions[first_token]
        assert num_tokens <= tile_size and num_splits <= MAX_KV_SPLITS
        assert (split_counts[first_token : first_token + num_tokens] == split_index).all()
        split_counts[first_token : first_token + num_tokens] += 1
        num_partials = -(-(first_position + num_tokens) // segment_size) if segment_size else num_splits
        for offset in range(num_tokens if num_splits > 1 else 0):
            merge = [first_position + offset, first_row + offset, num_tokens, num_partials]
            expected_merges[first_token + offset] = merge
    assert split_counts.all()
    assert {token: merge for token, *merge in merges.tolist()} == expected_merges
    rows = [row + stride * i for *_, row, stride, count in merges.tolist() for i in range(count)]
    assert len(set(rows)) == len(rows) and max(rows, default=0) < planner.max_partial_rows


def test_num_kv_splits_depends_on_the_batch_shape():
    def get_split_counts(spans):
        planner = SplitKVPlanner.create(
            sum(num_new for _, num_new in spans), AttentionShape(32, 8, 128), torch.bfloat16, num_sms=132
        )
        return sorted(set(planner.build_plan(cases.make_batch(spans))[0][:, 5].tolist()))

    for spans in ([(100, 1)], [(2000, 1)] * 64, [(0, 2048)]):
        assert get_split_counts(spans) == [1]
    assert get_split_counts([(8000, 1)]) == [32]
    assert get_split_counts([(30_000, 1)] + [(100, 1)] * 63) == [1, 28]
