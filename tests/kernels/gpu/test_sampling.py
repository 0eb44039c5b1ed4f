"""The sampling kernels against the sort-based reference."""

import numpy as np
import pytest
import torch

from tests.kernels.gpu.shared import DTYPES, INTERPRETED, create_kernels
from toolkit.bench.kernel_cases import make_sampling
from toolkit_kernels.gpu import sampling as gpu_sampling
from toolkit_kernels.reference.sampling import compute_gumbel_noise, sample

pytestmark = pytest.mark.gpu


def sample_and_compare(logits, metadata):
    kernels, logits = create_kernels(), torch.as_tensor(logits)
    device_logits = logits.to(kernels.device, copy=True)
    actual, expected = kernels.sample(device_logits, metadata).result(), sample(logits, metadata)
    torch.testing.assert_close(device_logits.cpu(), logits, rtol=0, atol=0, equal_nan=True)
    np.testing.assert_array_equal(actual.token_ids, expected.token_ids)
    np.testing.assert_array_equal(actual.top_token_ids, expected.top_token_ids)
    np.testing.assert_allclose(actual.logprobs, expected.logprobs, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(actual.top_logprobs, expected.top_logprobs, rtol=1e-5, atol=1e-5)
    return actual


def make_bitmask(vocab_size, *allowed_ids):
    bits = np.zeros(vocab_size + -vocab_size % 32, np.uint8)
    bits[list(allowed_ids)] = 1
    return np.packbits(bits, bitorder="little").view(np.int32)


def make_random_metadata(rng, num_rows, vocab_size):
    def choose(*values):
        return rng.choice(values, num_rows)

    penalty_ids = [rng.permutation(vocab_size)[:n] for n in choose(0, 0, 3, 700)]
    num_penalties, num_words = sum(map(len, penalty_ids)), -(-vocab_size // 32)
    return make_sampling(
        num_rows,
        logits_indices=rng.integers(3, size=num_rows),
        target_token_ids=choose(-1, -1, -1, vocab_size - 1),
        temperature=choose(0, 0.3, 1, 1, 20),
        top_k=choose(0, 0, 1, 7, 300, vocab_size, 10**9),
        top_p=choose(1, 1, 0.9, 0.37, 1e-9),
        min_p=choose(0, 0, 0, 0.05, 1),
        rng_keys=rng.integers(2**32, size=(num_rows, 2)),
        num_logprobs=choose(-1, -1, 0, 4),
        use_processed_logprobs=choose(0, 1),
        bitmask_indices=choose(-1, 0, 1),
        grammar_bitmask=[
            rng.integers(-(2**31), 2**31, num_words),
            make_bitmask(vocab_size, 0, vocab_size // 2, vocab_size - 1),
        ],
        penalty_offsets=np.cumsum([0, *map(len, penalty_ids)]),
        penalty_token_ids=np.concatenate(penalty_ids),
        repetition_penalties=rng.choice([1, 1.3, 0.5], num_penalties),
        logit_biases=rng.choice([0, 2, -1, -np.inf], num_penalties),
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("vocab_size", [1, 33, 2500])
def test_random_sampling_parameters(dtype, vocab_size):
    rng = np.random.default_rng([vocab_size, DTYPES.index(dtype)])
    logits = torch.tensor(rng.normal(size=(3, vocab_size)) * [[0.3], [2], [9]]).to(dtype)
    sample_and_compare(logits, make_random_metadata(rng, 16 if INTERPRETED else 200, vocab_size))


def test_full_vocabulary_with_flat_logits():
    logits = torch.randn(1, 151_936, generator=torch.Generator().manual_seed(0)).bfloat16()
    sample_and_compare(
        logits,
        make_sampling(1, temperature=1, top_k=5000, top_p=0.5, num_logprobs=20, use_processed_logprobs=1),
    )


def test_thresholds_keep_ties_and_the_lower_id_ranks_first():
    logits = torch.zeros(1, 400)
    logits[0, [399, 130, 131, 5]], logits[0, [7, 260]] = 9, 8
    params = {"temperature": [0, 1, 1, 1, 1], "top_k": [1, 1, 5, 0, 0], "top_p": [1, 1, 1, 0.1, 1]}
    actual = sample_and_compare(
        logits,
        make_sampling(
            5, logits_indices=0, min_p=[0, 0, 0, 0, 1], num_logprobs=7, use_processed_logprobs=1, **params
        ),
    )
    assert actual.token_ids[0] == 5
    assert actual.top_token_ids[0].tolist() == [5, 130, 131, 399, 7, 260, 0]
    assert (actual.top_token_ids >= 0).sum(1).tolist() == [7, 4, 6, 4, 4]


def test_threshold_search_handles_adjacent_floats_and_large_gaps():
    logits = torch.full((2, 200), -3e38)
    logits[0, :9] = 1 + torch.arange(9) * 2.0**-23
    logits[1, :9] = -(1e4 ** torch.arange(9.0))
    actual = sample_and_compare(
        logits, make_sampling(2, temperature=1, top_k=4, num_logprobs=9, use_processed_logprobs=1)
    )
    assert (actual.top_token_ids >= 0).sum(1).tolist() == [4, 4]


def test_rows_without_a_valid_token_do_not_affect_other_rows():
    logits = torch.zeros(5, 300)
    logits[1, 299], logits[2, 4], logits[3] = torch.nan, torch.inf, -torch.inf
    bitmask = [make_bitmask(300), make_bitmask(300, 17)]
    metadata = make_sampling(
        5,
        temperature=1,
        top_p=0.5,
        num_logprobs=2,
        grammar_bitmask=bitmask,
        bitmask_indices=[0, 1, -1, -1, 1],
    )
    assert sample_and_compare(logits, metadata).token_ids.tolist() == [-1, -1, -1, -1, 17]


def test_gumbel_noise_matches_the_reference():
    """The logits cancel the noise except for a small margin, so each id needs the exact noise to win."""
    metadata = make_sampling(8, temperature=1, rng_keys=[[2**32 - 1, 2**31]] * 8)
    expected_ids = list(range(0, 2000, 285))
    noise = compute_gumbel_noise(metadata.rng_keys[0], 2000)
    expected_ids[:2] = int(noise.argmax()), int(noise.argmin())
    logits = -noise.repeat(8, 1)
    logits[range(8), expected_ids] += 1e-5
    assert sample_and_compare(logits, metadata).token_ids.tolist() == expected_ids


def test_more_rows_than_one_launch_takes(monkeypatch):
    monkeypatch.setattr(gpu_sampling, "MAX_ROWS_PER_LAUNCH", 3)
    rng = np.random.default_rng(5)
    sample_and_compare(rng.normal(size=(3, 70)).astype(np.float32), make_random_metadata(rng, 8, 70))
