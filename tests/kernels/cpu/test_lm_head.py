"""A sample from the sketch's bounds, or from the allowed panels alone, equals that from all the logits."""

from dataclasses import fields

import numpy as np
import pytest
import torch

from tests.kernels.cpu.toy import FLOAT_ISA, enable_sketch, make_greedy_metadata, make_random_metadata
from toolkit_kernels.cpu import NumbaKernels, backend, lm_head, packing
from toolkit_kernels.interface import BatchLimits, ForwardBatch, Weight
from toolkit_kernels.sampling import SamplingMetadata

NUM_ROWS = 4
SETTINGS = {
    "default": (torch.bfloat16, None),
    "bf16 weights": (torch.bfloat16, FLOAT_ISA),
    "bf16 activations": (torch.bfloat16, "emulated"),
    "fp32": (torch.float32, None),
}


def make_weights(kind, vocab_size, hidden_size):
    generator = torch.Generator().manual_seed(vocab_size)
    weights = torch.randn(vocab_size, hidden_size, generator=generator) * hidden_size**-0.5
    if kind == "shared features":
        weights[:, :3] += torch.tensor([40.0, -7.0, 0.5])
    elif kind == "outliers":  # which make the bounds useless
        weights[torch.arange(vocab_size), torch.randint(hidden_size, (vocab_size,), generator=generator)] *= (
            300
        )
    elif kind == "duplicates":
        weights = weights[torch.arange(vocab_size) % 5]
    elif kind == "unused features":
        weights[:, ::2], weights[1::2], weights[-1, 0] = 0, 0, 3
    elif kind == "zeros":
        weights.zero_()
    return weights


def capture_lm_head(kernels, weights, inputs, soft_cap=0):
    """Returns a function that runs the layers on `inputs`, and returns the lazy logits."""
    table, packed = kernels.pack_weight(Weight(inputs)), kernels.pack_weight(Weight(weights))
    forward = kernels.capture_forward(
        lambda batch: kernels.compute_soft_capped_logits(
            batch, kernels.embed(batch, table), packed, soft_cap
        ),
        BatchLimits(len(inputs), 1, len(inputs), 1),
    )
    ids, starts = np.arange(len(inputs), dtype=np.int32), np.int32([0, len(inputs)])
    return lambda: forward.run_layers(ForwardBatch(ids, ids, ids[None], starts, ids[None, None, :1], ids))


def select_row(metadata, row):
    start, end = metadata.penalty_offsets[row : row + 2]
    values = {field.name: getattr(metadata, field.name)[row : row + 1] for field in fields(SamplingMetadata)}
    for name in ("penalty_token_ids", "repetition_penalties", "logit_biases"):
        values[name] = getattr(metadata, name)[start:end]
    values |= {"grammar_bitmask": metadata.grammar_bitmask, "penalty_offsets": np.int32([0, end - start])}
    return SamplingMetadata(**values)


def get_bounds(logits, vocab_size):
    """The buffer after a greedy sample, which has refined only the best panels."""
    logits.sample(make_greedy_metadata(vocab_size, NUM_ROWS))
    return logits._out.read_rows().clone()


@pytest.mark.parametrize("soft_cap", [0, 1.5])
@pytest.mark.parametrize(
    "kind", ["normal", "shared features", "outliers", "duplicates", "unused features", "zeros"]
)
@pytest.mark.parametrize("setting", SETTINGS)
def test_lazy_samples_equal_those_from_all_logits(setting, kind, soft_cap, monkeypatch):
    enable_sketch(monkeypatch)
    monkeypatch.setattr(backend, "MIN_INT12_WEIGHTS", 100_000)
    dtype, tile = SETTINGS[setting]
    kernels = NumbaKernels(dtype, 2, tile=tile)
    for vocab_size, hidden_size in ((2065, 75), (131, 530)):
        inputs = make_weights("normal", NUM_ROWS, hidden_size) * torch.tensor([[60.0], [20], [1e-3], [0]])
        run_layers = capture_lm_head(kernels, make_weights(kind, vocab_size, hidden_size), inputs, soft_cap)
        exact = run_layers().compute_all().clone()
        assert (get_bounds(run_layers(), vocab_size) >= exact).all()

        metadata = make_random_metadata(300, NUM_ROWS, vocab_size)
        metadata.num_logprobs[np.arange(300) % 10 > 0] = -1
        expected = kernels.sample(exact, metadata)
        for row in range(300):
            if row % 3 == 0:  # the other rounds find the buffer as the previous one left it
                logits = run_layers()
            actual = logits.sample(select_row(metadata, row))
            assert actual.token_ids[0] == expected.token_ids[row], select_row(metadata, row)
            if metadata.num_logprobs[row] >= 0:
                assert actual.logprobs[0] == expected.logprobs[row]
        assert torch.equal(logits.compute_all(), exact)


def test_bounds_hold_and_are_tight_for_inputs_along_the_rounding_error(monkeypatch):
    """Such an input reaches the Cauchy-Schwarz bound, which a random one misses by a factor of 20."""
    enable_sketch(monkeypatch)
    kernels, weights = NumbaKernels(torch.float32), make_weights("normal", 4096, 512)
    logits = capture_lm_head(kernels, weights, weights[:NUM_ROWS])()
    logits.sample(make_greedy_metadata(4096, NUM_ROWS))
    means, deviations = torch.from_numpy(logits._sketch.statistics)
    errors = (weights - means) / deviations - packing.unpack_weight(logits._sketch.weight).values
    run_layers = capture_lm_head(kernels, weights, errors[:NUM_ROWS] / deviations)
    gaps = get_bounds(run_layers(), 4096) - run_layers().compute_all()
    assert (gaps >= 0).all()
    assert (gaps.diagonal() < 0.1 * gaps.median(dim=1).values).all()


@pytest.fixture(scope="module")
def large_head():
    kernels = NumbaKernels(torch.bfloat16, 2)
    weights, inputs = make_weights("shared features", 16384, 256), make_weights("normal", 2, 256) * 50
    run_layers = capture_lm_head(kernels, weights, inputs)
    with kernels.profile() as spans:
        for _ in range(lm_head.NUM_SAMPLES_BEFORE_SKETCH):
            run_layers().sample(make_greedy_metadata(16384, 2))
    assert "sketch" not in {span.name for span in spans}
    return kernels, run_layers


@pytest.mark.parametrize(
    ("changes", "expected_operation"),
    [
        ({}, "sketch"),
        ({"temperature": 1}, "sketch"),
        ({"temperature": 1, "top_k": 20, "top_p": 0.9}, "sketch"),
        ({"bitmask_indices": 1}, "sketch"),
        ({"bitmask_indices": 0}, None),
        ({"bitmask_indices": 0, "temperature": 1, "top_p": 0.9}, None),
        ({"temperature": 1, "top_p": 0.9}, "logits"),
        ({"temperature": 1, "top_k": 1000}, "logits"),
        ({"num_logprobs": 0}, "logits"),
        ({"logits_indices": 0}, "logits"),
    ],
)
def test_a_sample_reads_only_the_weights_that_it_needs(large_head, changes, expected_operation):
    kernels, run_layers = large_head
    metadata = make_greedy_metadata(16384, 2)
    metadata.grammar_bitmask[0, 9:] = 0
    for name, value in changes.items():
        getattr(metadata, name)[:] = value
    with kernels.profile() as spans:
        actual = run_layers().sample(metadata)
    assert {span.name for span in spans} & {"sketch", "logits"} == {expected_operation} - {None}
    assert (
        actual.token_ids.tolist() == kernels.sample(run_layers().compute_all(), metadata).token_ids.tolist()
    )


def test_a_greedy_sample_computes_few_exact_logits(large_head):
    _, run_layers = large_head
    logits = run_layers()
    logits.sample(make_greedy_metadata(16384, 2))
    assert (logits._out.read_rows().clone() == logits.compute_all()).float().mean() < 0.03


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("corrupts_weights", [False, True])
def test_a_value_that_is_not_finite_gives_no_token(value, corrupts_weights, monkeypatch):
    enable_sketch(monkeypatch)
    weights, inputs = make_weights("normal", 5000, 64), make_weights("normal", NUM_ROWS, 64)
    (weights if corrupts_weights else inputs)[1, 7] = value
    logits = capture_lm_head(NumbaKernels(torch.float32), weights, inputs)()
    has_token = logits.sample(make_greedy_metadata(5000, NUM_ROWS)).token_ids >= 0
    assert has_token.tolist() == ([False] * 4 if corrupts_weights else [True, False, True, True])


def test_get_sketch_bytes_equals_the_allocated_size(large_head):
    kernels, run_layers = large_head
    logits = run_layers()
    logits.sample(make_greedy_metadata(16384, 2))
    sketch = logits._sketch
    assert kernels.get_sketch_bytes(16384, 256) == sketch.weight.streams.nbytes + 128 + sketch.errors.nbytes
    assert kernels.get_sketch_bytes(1000, 256) == 0
    assert NumbaKernels(torch.bfloat16, quantization="int8").get_sketch_bytes(16384, 256) == 0
