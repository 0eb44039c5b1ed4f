"""Forward passes: accuracy against the reference backend, and batch invariance."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from tests.kernels.cpu.toy import FLOAT_ISA, TEST_ISAS, TOY_CONFIGS, ToyModel
from toolkit_kernels.cpu import NumbaKernels, host
from toolkit_kernels.reference import TorchKernels

STEPS = [
    [(0, 0, 1)],
    [(1, 0, 37), (0, 1, 290), (2, 0, 2)],
    [(0, 290, 291), (1, 37, 38), (2, 2, 9)],
    [(0, 291, 600), (3, 0, 32)],
    [(3, 32, 33), (0, 600, 601)],
]
# Each ISA is compiled for each dtype, so non-native ISAs run only bf16, where they differ most.
SETTINGS = [(torch.bfloat16, tile) for tile in TEST_ISAS] + [
    (dtype, tile) for dtype in (torch.float16, torch.float32) for tile in host.get_native_isas()[:1]
]
# RMS error of logits of magnitude 1: a few rounding errors of the KV cache's dtype.
RMS_TOLERANCES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 1.5e-2}


def compute_logits(kernels, config_name, **options):
    toy = ToyModel(kernels, TOY_CONFIGS[config_name], **options)
    return torch.cat([toy.run_step(*chunks) for chunks in STEPS])


@cache
def get_reference_logits(config_name):
    return compute_logits(TorchKernels(torch.float32), config_name)


def fill_with_nan(cache):
    cache.buffer[:] = 0xFF  # NaN in every dtype


@pytest.mark.parametrize("config_name", TOY_CONFIGS)
@pytest.mark.parametrize(("dtype", "tile"), SETTINGS, ids=str)
def test_logits_match_the_reference_with_nan_in_unwritten_slots(dtype, tile, config_name):
    errors = compute_logits(
        NumbaKernels(dtype, 2, tile=tile), config_name, prepare_cache=fill_with_nan
    ) - get_reference_logits(config_name)
    assert errors.square().mean().sqrt() < RMS_TOLERANCES[dtype]
    assert errors.abs().max() < 20 * RMS_TOLERANCES[dtype]


@pytest.mark.parametrize("config_name", ["unaligned", "window", "long window"])
@pytest.mark.parametrize(("dtype", "tile"), SETTINGS, ids=str)
def test_logits_are_bitwise_batch_invariant(dtype, tile, config_name):
    length = 560
    unbatched_logits = ToyModel(NumbaKernels(dtype, 1, tile=tile), TOY_CONFIGS[config_name]).run_step(
        (0, 0, length)
    )
    toy = ToyModel(NumbaKernels(dtype, 3, tile=tile), TOY_CONFIGS[config_name], prepare_cache=fill_with_nan)
    rng, num_computed, other_position = np.random.default_rng(0), 0, 0
    while num_computed < length:
        end = min(length, num_computed + rng.choice([1, 1, 1, 2, 3, 5, 8, 13, 70]))
        num_other_tokens = rng.integers(1, 9)
        logits = toy.run_step((1, other_position, other_position + num_other_tokens), (0, num_computed, end))[
            num_other_tokens:
        ]
        assert torch.equal(logits, unbatched_logits[num_computed:end])
        num_computed, other_position = end, other_position + num_other_tokens
    # Recomputing a cached token gives the same logits, and does not corrupt later tokens.
    assert torch.equal(toy.run_step((0, 100, 101)), unbatched_logits[100:101])
    assert torch.equal(toy.run_step((0, 102, 140)), unbatched_logits[102:140])


def test_sequence_reads_shared_blocks_written_in_the_same_step():
    toy = ToyModel(NumbaKernels(torch.bfloat16, 2), TOY_CONFIGS["unaligned"], prepare_cache=fill_with_nan)
    toy.token_ids[1], toy.block_table[1, :2] = toy.token_ids[0], toy.block_table[0, :2]
    logits = toy.run_step((1, 64, 70), (0, 0, 70))
    assert torch.equal(logits[:6], logits[-6:])


@pytest.mark.parametrize("config_name", ["unaligned", "window", "long window", "large group"])
def test_any_subset_of_logits_is_bitwise_equal_and_leaves_the_same_cache(config_name):
    full, pruned = (
        ToyModel(NumbaKernels(torch.bfloat16, 2), TOY_CONFIGS[config_name], prepare_cache=fill_with_nan)
        for _ in range(2)
    )
    rng = np.random.default_rng(0)
    for chunks in STEPS:
        all_logits = full.run_step(*chunks)
        for fraction in (0.9, 0.3, 0.02, 0):
            rows = np.flatnonzero(rng.random(len(all_logits)) < fraction).astype(np.int32)
            batch = replace(pruned.build_batch(*chunks), logits_indices=rows)
            assert torch.equal(pruned.replay(batch), all_logits[rows])
        for (*_, expected), (*_, actual) in zip(full.layers, pruned.layers, strict=True):
            assert np.array_equal(actual.buffer, expected.buffer)


def test_operations_after_the_last_cache_write_skip_tokens_without_logits():
    kernels = NumbaKernels(torch.bfloat16, 2)
    toy = ToyModel(kernels, TOY_CONFIGS["aligned"])
    with kernels.profile() as spans:
        toy.replay(replace(toy.build_batch((0, 0, 9)), logits_indices=np.array([3, 8], np.int32)))
    last_write = max(index for index, span in enumerate(spans) if span.name == "rope_write")
    assert {span.rows for span in spans[: last_write + 1]} == {9}
    assert {span.rows for span in spans[last_write + 1 :]} == {2}


def test_descending_logits_indices_raise():
    toy = ToyModel(NumbaKernels(torch.bfloat16, 1), TOY_CONFIGS["unaligned"])
    with pytest.raises(ValueError, match="logits_indices must be ascending"):
        toy.replay(replace(toy.build_batch((0, 0, 9)), logits_indices=np.array([8, 3], np.int32)))


def test_int8_logits_are_within_tolerance():
    errors = compute_logits(
        NumbaKernels(torch.bfloat16, 2, quantization="int8"), "window"
    ) - get_reference_logits("window")
    assert 1e-3 < errors.square().mean().sqrt() < 3e-2


def test_profile_records_every_operation_in_order():
    kernels = NumbaKernels(torch.bfloat16, 2, tile=FLOAT_ISA)
    toy = ToyModel(kernels, TOY_CONFIGS["aligned"])
    with kernels.profile() as spans:
        toy.run_step((0, 0, 5))
    toy.run_step((0, 5, 6))
    layer = ["add_norm", "linear 64x768", "rope_write", "attend", "linear 256x64"]
    layer += ["add_norm", "linear 64x256", "swiglu", "linear 128x64"]
    assert [span.name for span in spans] == ["embed", *layer, *layer, "add_norm", "gather", "logits"]
    assert all(span.rows == 5 and span.seconds >= 0 for span in spans)
    assert spans[0].start < spans[-1].start


@pytest.mark.parametrize(
    "field", ["input_ids", "positions", "slot_mapping", "block_tables", "logits_indices"]
)
@pytest.mark.parametrize("value", [-1, 10**6])
def test_out_of_range_index_raises_and_preserves_state(field, value):
    toy = ToyModel(NumbaKernels(torch.bfloat16, 1), TOY_CONFIGS["unaligned"])
    before, batch = toy.run_step((0, 0, 3)), toy.build_batch((0, 0, 3))
    getattr(batch, field).flat[-1] = value
    with pytest.raises(IndexError, match=field):
        toy.replay(batch)
    assert torch.equal(toy.run_step((0, 0, 3)), before)


def test_batch_over_max_num_batched_tokens_raises():
    toy = ToyModel(NumbaKernels(torch.bfloat16, 1), TOY_CONFIGS["unaligned"])
    with pytest.raises(ValueError, match="700 input_ids, but the limit is 640"):
        toy.run_step((0, 0, 350), (1, 0, 350))
