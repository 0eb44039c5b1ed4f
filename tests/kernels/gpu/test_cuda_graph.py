"""Capture and replay, with CUDA graphs on a GPU and with the fake CUDA runtime otherwise."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

from tests.engine.simulated_pipeline import resolve_penalties
from tests.kernels.gpu.fake_cuda import FakeCudaRuntime
from tests.kernels.gpu.shared import INTERPRETED, capture_small_model, requires_gpu
from toolkit.bench.kernel_cases import make_batch, make_sampling, randn
from toolkit_kernels.gpu import TritonKernels, cuda_graph
from toolkit_kernels.gpu.cuda_graph import get_capture_sizes
from toolkit_kernels.interface import BatchLimits, ForwardBatch, Weight
from toolkit_kernels.pipelining import PipelinedSamplingMetadata
from toolkit_kernels.reference import TorchKernels

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
requires_fake_cuda = pytest.mark.skipif(
    not INTERPRETED, reason="the fake CUDA runtime runs on the interpreter"
)
NO_LOGITS_INDICES = np.zeros(0, np.int32)


@pytest.fixture
def fake_cuda(monkeypatch):
    return FakeCudaRuntime(monkeypatch) if INTERPRETED else None


@pytest.fixture
def kernels(fake_cuda):
    return TritonKernels(torch.float32, fake_cuda and fake_cuda.device)


def iter_step_batches(full_batch, *schedule):
    """Each entry of `schedule` gives a step's token count for each sequence. Every token gets logits."""
    next_indices = full_batch.query_start_loc[:-1].copy()
    for counts in map(np.array, schedule):
        active = counts.nonzero()[0]
        token_indices = np.concatenate(
            [np.arange(next_indices[s], next_indices[s] + counts[s]) for s in active]
        )
        next_indices += counts
        query_start_loc = np.cumsum([0, *counts[active]], dtype=np.int32)
        num_blocks = full_batch.positions[token_indices].max() // 32 + 1
        block_tables = full_batch.block_tables[:, active, :num_blocks]
        logits_indices = np.arange(len(token_indices), dtype=np.int32)
        yield ForwardBatch(
            full_batch.input_ids[token_indices],
            full_batch.positions[token_indices],
            full_batch.slot_mapping[:, token_indices],
            query_start_loc,
            block_tables,
            logits_indices,
        )


@pytest.mark.parametrize("name", ["Ministral-3-8B", "Qwen3-8B-FP8"])
def test_replay_matches_reference_and_padding_writes_no_slot(kernels, name):
    """One graph runs a prefill, then drafts with a decode, on a thread that did not capture it."""
    limits = BatchLimits(max_num_batched_tokens=6, max_num_seqs=3, max_num_logits=6, max_blocks_per_seq=2)
    forward, caches = capture_small_model(kernels, limits, name, num_hidden_layers=1)
    assert caches[0].isnan().all()
    reference_forward, _ = capture_small_model(
        TorchKernels(kernels.dtype, kernels.device), limits, name, num_hidden_layers=1
    )
    full_batch = make_batch([(0, 11), (0, 5), (0, 4)], vocab_size=301)
    with ThreadPoolExecutor(1) as executor:
        for batch in iter_step_batches(full_batch, (5, 0, 0), (1, 3, 2), (3, 1, 1), (1, 1, 1), (1, 0, 0)):
            torch.testing.assert_close(
                executor.submit(forward, batch).result(), reference_forward(batch), atol=1e-4, rtol=0
            )
    written_slots = caches[0].isfinite().any(3).any(1).flatten().nonzero().flatten()
    assert written_slots.tolist() == sorted(full_batch.slot_mapping[0])


def test_one_graph_handles_unsplit_and_split_kv(kernels):
    limits = BatchLimits(max_num_batched_tokens=1, max_num_seqs=1, max_num_logits=1, max_blocks_per_seq=9)
    forward, [cache] = capture_small_model(kernels, limits, num_hidden_layers=1)
    reference_forward, [reference_cache] = capture_small_model(
        TorchKernels(kernels.dtype, kernels.device), limits, num_hidden_layers=1
    )
    reference_cache.copy_(cache.normal_().unflatten(1, (2, -1)).permute(1, 0, 3, 2, 4).flatten(1, 2))
    for num_cached in (3, 270, 40):
        batch = make_batch([(num_cached, 1)], vocab_size=301, seed=num_cached)
        torch.testing.assert_close(forward(batch), reference_forward(batch), atol=1e-4, rtol=0)


@requires_fake_cuda
def test_fake_cuda_freezes_host_values_at_capture(kernels):
    factor, limits = 1, BatchLimits(1, 1, 1, 1)
    forward = kernels.capture_forward(
        lambda batch: lambda num_logits, x=(batch.input_ids[:, None] + 1.0) * factor: x, limits
    )
    factor = 5
    assert forward(replace(make_batch([(0, 1)]), input_ids=np.array([6], np.int32))).item() == 7
    with pytest.raises(AssertionError, match="waits for the device"):
        kernels.capture_forward(lambda batch: batch.input_ids.item(), limits)


@requires_fake_cuda
def test_step_has_the_expected_launches_copies_and_synchronizations(kernels, fake_cuda):
    forward, _ = capture_small_model(kernels, BatchLimits(2, 2, 2, 1))
    per_layer = {
        "matmul_kernel": 4,
        "rope_and_store_kv_kernel": 1,
        "paged_attention_kernel": 1,
        "merge_kv_splits_kernel": 1,
    }
    # The norm's kernel gives the embedding's sums of squares, and the final norm.
    expected = Counter(per_layer) + Counter(per_layer) + Counter(index_select=2, fused_add_rms_norm_kernel=2)
    expected["resolve_placeholders_kernel"] = 1
    lm_head, sampler = ["linear", "copy_"], ["zero_", "reduce_logits_kernel", "select_token_kernel"]
    assert [Counter(graph) for graph in fake_cuda.graphs[:2]] == [expected] * 2
    assert fake_cuda.graphs[2:] == [lm_head] * 2 + [sampler] * 2

    fake_cuda.events.clear()
    first, second = iter_step_batches(make_batch([(0, 3)], vocab_size=301), [2], [1])
    assert forward(replace(first, logits_indices=NO_LOGITS_INDICES)).shape == (0, 301)
    assert fake_cuda.events == ["upload", "replay"]
    metadata = make_sampling(1, temperature=1, top_k=5, top_p=0.5, num_logprobs=3)
    pending = forward.sample(forward(second, metadata), metadata)
    assert fake_cuda.events[2:] == ["upload", "replay", "replay", "replay", "download", "record"]
    fake_cuda.events.clear()
    assert pending.result().token_ids[0] >= 0
    assert fake_cuda.events == ["wait"]
    # Nothing waited for the first upload, so it might still have been in flight during the others.
    assert all(source.equal(snapshot) for source, snapshot in fake_cuda.uploads)


@requires_fake_cuda
@pytest.mark.parametrize("name", ["Qwen3-8B-FP8", pytest.param("Ministral-3-8B-FP8", marks=pytest.mark.slow)])
def test_a_layer_takes_seven_launches_at_32_tokens(fake_cuda, monkeypatch, name):
    monkeypatch.setattr("toolkit_kernels.gpu.backend.get_capture_sizes", lambda max_size: [max_size])
    monkeypatch.setattr(cuda_graph.CUDAGraphRunner, "_run_sampler", lambda runner, exponent: None)
    kernels, sizes = (
        TritonKernels(torch.float16, fake_cuda.device),
        {"num_attention_heads": 2, "intermediate_size": 32},
    )
    capture_small_model(kernels, BatchLimits(32, 1, 32, 1), name, **sizes)
    launches = fake_cuda.graphs[0]
    first_layer, second_layer = (index for index, kernel in enumerate(launches) if "rope" in kernel)
    assert second_layer - first_layer == 7


@pytest.mark.parametrize("capacity_words", [1000, 0], ids=["graph", "metadata exceeds the buffer"])
def test_placeholders_equal_the_tokens_that_the_previous_step_sampled(kernels, monkeypatch, capacity_words):
    """In the input ids, and in the penalties of a token that has an entry and of one that has none."""
    monkeypatch.setattr(cuda_graph, "METADATA_CAPACITY_WORDS", capacity_words)
    limits = BatchLimits(3, 3, 3, 1)
    forward, _ = capture_small_model(kernels, limits, num_hidden_layers=1)
    reference_kernels = TorchKernels(kernels.dtype, kernels.device)
    reference_forward, _ = capture_small_model(reference_kernels, limits, num_hidden_layers=1)
    first, second = iter_step_batches(make_batch([(0, 2)] * 3, vocab_size=301), [1] * 3, [1] * 3)
    token_ids, placeholder_ids = np.array([7, 8, 9], np.int32), np.array([-3, -1, -2], np.int32)
    first_metadata = make_sampling(3, target_token_ids=token_ids)
    metadata = PipelinedSamplingMetadata.from_metadata(
        make_sampling(
            3,
            num_logprobs=20,
            use_processed_logprobs=1,
            penalty_offsets=[0, 3, 4, 6],
            penalty_token_ids=[9, 5, -3, 7, 5, -2],
            repetition_penalties=[1, 1.5, 2, 1, 1, 3],
            logit_biases=[11, 10, 12, 13, 10, 17],
        ),
        placeholder_ids * np.array([1, 0, 1], np.int32),
        np.arange(6, dtype=np.float32) + 8,
    )
    forward.sample(forward(first, first_metadata), first_metadata)
    actual = forward.sample(forward(replace(second, input_ids=placeholder_ids), metadata), metadata).result()

    reference_forward(first)
    logits = reference_forward(replace(second, input_ids=token_ids[[2, 0, 1]]))
    expected = reference_kernels.sample(logits, resolve_penalties(metadata, token_ids)).result()
    assert actual.token_ids.tolist() == expected.token_ids.tolist() == [5, 7, 8]
    np.testing.assert_array_equal(actual.top_token_ids, expected.top_token_ids)
    np.testing.assert_allclose(actual.top_logprobs, expected.top_logprobs, atol=1e-4)


def test_pending_samples_keep_their_own_results(kernels):
    """Without the event, the fake runtime's pinned buffer would still hold invalid values."""
    logits = torch.eye(3, 50, device=kernels.device)
    metadata = make_sampling(1)
    pending = []
    for row in range(3):
        metadata.logits_indices[0] = row
        pending.append(kernels.sample(logits, metadata))
    assert [samples.result().token_ids.item() for samples in reversed(pending)] == [2, 1, 0]


@requires_gpu
def test_only_the_result_of_sampling_waits_for_the_gpu(kernels):
    forward, _ = capture_small_model(kernels, BatchLimits(4, 2, 2, 1))
    batch, metadata = make_batch([(0, 2), (0, 1)]), make_sampling(2, temperature=1, top_p=0.5, num_logprobs=3)
    torch.cuda._sleep(10**8)  # cycles; the first step then allocates as much pinned memory as the second
    expected = forward.sample(forward(batch, metadata), metadata).result().token_ids
    torch.cuda._sleep(2 * 10**9)
    pending = forward.sample(forward(batch, metadata), metadata)
    assert not torch.cuda.current_stream().query()
    assert pending.result().token_ids.tolist() == expected.tolist()


@requires_gpu
def test_steps_queued_on_a_busy_gpu_keep_their_inputs(kernels):
    limits = BatchLimits(4, 1, 4, 5)
    forward, _ = capture_small_model(kernels, limits)
    reference_forward, _ = capture_small_model(TorchKernels(kernels.dtype, kernels.device), limits)
    batches = list(iter_step_batches(make_batch([(0, 150)], vocab_size=301), *[[3]] * 50))
    torch.cuda._sleep(10**9)  # cycles
    logits = [forward(batch).clone() for batch in batches]
    torch.testing.assert_close(logits, [reference_forward(batch) for batch in batches], atol=1e-4, rtol=0)


@requires_gpu
def test_graphs_stay_valid_after_cublas_workspaces_are_cleared():
    """`torch.compile` does this around its own captures. A matmul with a large K uses the workspace."""
    kernels = TritonKernels(torch.bfloat16)
    x, weight = randn(kernels, 16, 32768), Weight(randn(kernels, 256, 32768, seed=1))
    with kernels.runtime.activate():
        [replay] = kernels.runtime.capture_graphs([lambda: kernels.linear(x, weight)])
        before = replay().clone()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        assert replay().equal(before)


@pytest.mark.parametrize("max_size", [1, 3, 32, 100, 4096, 10_000])
def test_capture_sizes_bound_the_graph_count_and_the_padding(max_size):
    sizes = get_capture_sizes(max_size)
    assert (sizes[0], sizes[-1]) == (1, max_size) and len(sizes) < 64
    assert all(0 < after - before <= max(32, before / 8) for before, after in pairwise(sizes))
