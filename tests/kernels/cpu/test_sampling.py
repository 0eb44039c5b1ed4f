"""The sampling kernel against the reference, which sorts."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.kernels.cpu.toy import make_random_metadata
from toolkit_kernels.cpu import NumbaKernels
from toolkit_kernels.reference import TorchKernels


@pytest.fixture(scope="module")
def kernels():
    return NumbaKernels(torch.bfloat16, 2)


def assert_matches_reference(kernels, logits, metadata):
    before = logits.clone()
    actual, expected = (
        backend.sample(logits, metadata).result() for backend in (kernels, TorchKernels(torch.float32))
    )
    torch.testing.assert_close(logits, before, rtol=0, atol=0, equal_nan=True)
    np.testing.assert_array_equal(actual.token_ids, expected.token_ids)
    np.testing.assert_array_equal(actual.top_token_ids, expected.top_token_ids)
    np.testing.assert_allclose(actual.logprobs, expected.logprobs, rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(actual.top_logprobs, expected.top_logprobs, rtol=1e-5, atol=1e-4)
    return actual


def make_random_logits(rows, vocab_size, std=3.0):
    return torch.from_numpy(np.random.default_rng(vocab_size).normal(0, std, (rows, vocab_size))).float()


@pytest.mark.parametrize("vocab_size", [1, 2, 15, 16, 33, 131, 1000])
@pytest.mark.parametrize("std", [0.05, 3, 40])
def test_random_parameter_combinations(kernels, vocab_size, std):
    assert_matches_reference(
        kernels, make_random_logits(7, vocab_size, std), make_random_metadata(120, 7, vocab_size)
    )


def test_realistic_vocab_size(kernels):
    assert_matches_reference(kernels, make_random_logits(4, 49153), make_random_metadata(40, 4, 49153))


@pytest.mark.parametrize("std", [0, 0.4, 3])
def test_ties(kernels, std):
    assert_matches_reference(
        kernels, make_random_logits(5, 203, std).round(), make_random_metadata(150, 5, 203)
    )


def test_gumbel_noise_bound_never_prunes_the_argmax(kernels):
    default_metadata = make_random_metadata(1500, 3, 300, use_defaults=True)
    token_ids = assert_matches_reference(
        kernels, make_random_logits(3, 300, std=0.5), default_metadata
    ).token_ids
    assert len(set(token_ids)) > 250


@pytest.mark.parametrize("temperature", [1e-30, 1e-6, 1e6])
def test_extreme_temperatures(kernels, temperature):
    default_metadata = make_random_metadata(30, 3, 300, use_defaults=True)
    assert_matches_reference(
        kernels,
        make_random_logits(3, 300),
        replace(default_metadata, temperature=np.full(30, temperature, np.float32)),
    )


def test_rows_with_no_allowed_token(kernels):
    logits, metadata = make_random_logits(4, 70), make_random_metadata(80, 4, 70)
    logits[0, 69], logits[1], logits[2, ::2] = torch.nan, -torch.inf, -torch.inf
    metadata.grammar_bitmask[0] = 0
    token_ids = assert_matches_reference(kernels, logits, metadata).token_ids
    assert (token_ids[(metadata.logits_indices < 2) | (metadata.bitmask_indices == 0)] == -1).all()
    assert (token_ids >= 0).any()


def test_logits_of_another_dtype_or_layout(kernels):
    logits, metadata = make_random_logits(40, 40), make_random_metadata(30, 40, 40)
    assert_matches_reference(kernels, logits.bfloat16(), metadata)
    assert_matches_reference(kernels, logits.T, metadata)


def test_empty_batch(kernels):
    assert (
        len(assert_matches_reference(kernels, torch.zeros(0, 50), make_random_metadata(0, 1, 50)).token_ids)
        == 0
    )


@pytest.mark.parametrize(
    "field", ["logits_indices", "target_token_ids", "penalty_token_ids", "bitmask_indices"]
)
def test_out_of_range_index_raises(kernels, field):
    metadata = make_random_metadata(20, 2, 50)
    getattr(metadata, field)[0] = 50
    with pytest.raises(IndexError, match="outside"):
        kernels.sample(make_random_logits(2, 50), metadata)
