"""The KL divergence of the FP8 modes."""

import math

import pytest
import torch

pytest.importorskip("triton")

from toolkit.bench.gpu.fp8_divergence import compute_divergence, compute_logits
from toolkit.models.synthetic import SMALL, random_checkpoint


def test_divergence_is_from_the_first_distribution_to_the_second():
    first, second = torch.tensor([[0.6, 0.4], [0.9, 0.1]]), torch.tensor([[0.2, 0.8], [0.9, 0.1]])
    expected = (0.6 * math.log(3) + 0.4 * math.log(0.5)) / 2
    assert compute_divergence(first.log(), second.log() + 7) == pytest.approx((expected, 0.5), abs=1e-5)


def test_each_fp8_mode_adds_a_small_divergence():
    checkpoint = random_checkpoint("Qwen3-8B", **SMALL | {"vocab_size": 301})
    original, weight_only, both = (
        compute_logits(checkpoint, range(40), *mode) for mode in ((False, False), (True, False), (True, True))
    )
    assert 1e-5 < compute_divergence(original, weight_only)[0] < 0.02
    assert 1e-5 < compute_divergence(weight_only, both)[0] < 0.02
