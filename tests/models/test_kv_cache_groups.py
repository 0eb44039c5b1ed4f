"""Models whose layers differ in their KV cache, on all three backends."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.kernels.gpu.shared import TritonKernels
from tests.models.oracle import (
    IDS,
    assert_same,
    compute_hf_logits,
    edit_json,
    edit_tensors,
    write_small_checkpoint,
)
from tests.models.paged_runner import PagedRunner
from toolkit.bench.kernel_cases import make_sampling
from toolkit.models import KVCacheGroup, KVCacheSpec, get_kv_cache_groups, load_model, open_checkpoint
from toolkit.models.families import Family
from toolkit.models.layers import Attention, DecoderLayer, GatedMLP
from toolkit.models.registry import FAMILIES
from toolkit.models.synthetic import SMALL, random_checkpoint
from toolkit_kernels.cpu import NumbaKernels
from toolkit_kernels.interface import AttentionShape
from toolkit_kernels.reference import TorchKernels

pytestmark = pytest.mark.filterwarnings("error:.*not writable")

MIXED = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}


@pytest.fixture(params=[TorchKernels, NumbaKernels, pytest.param(TritonKernels, marks=pytest.mark.gpu)])
def kernels(request):
    return request.param(torch.float32)


def load_mixed_model(kernels):
    checkpoint = random_checkpoint(
        "Ministral-8B", **SMALL | MIXED | {"num_hidden_layers": 3, "vocab_size": 300}
    )
    return load_model(checkpoint, kernels, 128, progress=False)


def test_groups_follow_the_order_of_first_layers_and_state_their_size():
    model = load_mixed_model(TorchKernels(torch.bfloat16))
    groups, shape = get_kv_cache_groups(model.config), AttentionShape(4, 2, 32)
    assert groups == (KVCacheGroup(KVCacheSpec(shape, 7), 2), KVCacheGroup(KVCacheSpec(shape, None), 1))
    allocated = [sum(cache.nbytes for cache in caches) for caches in model.allocate_kv_caches([3, 5])]
    assert allocated == [
        3 * groups[0].get_block_bytes(torch.bfloat16),
        5 * groups[1].get_block_bytes(torch.bfloat16),
    ]
    with pytest.raises(ValueError, match="has 1 entries, but the model has 2 KV cache groups"):
        model.allocate_kv_caches([3])


def test_mixed_layers_with_freed_blocks_match_transformers(tmp_path, kernels):
    directory = write_small_checkpoint(tmp_path, "ministral", num_hidden_layers=3, **MIXED)
    sequences = [IDS[:41], IDS[50:56]]
    runner = PagedRunner(load_model(open_checkpoint(directory), kernels, 128, False), sequences, 40)
    # At position 37 the window still includes the first block's last token, and at 38 that block is freed.
    logits = runner.run_steps([(37, 3), (1, 1), (2, 1), (1, 1)])
    assert runner.num_freed_entries == 1
    assert_same(logits, torch.cat([compute_hf_logits(directory, ids) for ids in sequences]))


@pytest.mark.parametrize("backend_class", [NumbaKernels, TritonKernels])
def test_group_count_mismatch_raises(backend_class):
    runner = PagedRunner(load_mixed_model(backend_class(torch.float32)), [IDS[:2]], 2)
    batch = runner.build_batch([2])
    with pytest.raises(ValueError, match="block_tables has 1 groups, but num_kv_cache_groups is 2"):
        runner.forward(replace(batch, block_tables=batch.block_tables[:1]))


def test_cpu_checks_block_ids_against_their_own_group():
    runner = PagedRunner(load_mixed_model(NumbaKernels(torch.float32)), [IDS[:2]], 2)
    batch = runner.build_batch([2])
    with pytest.raises(IndexError, match="block_tables"):
        runner.forward(replace(batch, block_tables=batch.block_tables[::-1].copy()))


def test_copy_blocks_reads_all_sources_first(kernels):
    cache, shape = kernels.allocate_kv_cache(3, AttentionShape(2, 2, 6)), (96, 2, 6)
    slots, keys = torch.arange(96, device=kernels.device), torch.randn(shape, device=kernels.device)
    kernels.write_kv_cache(cache, slots, keys, -keys)
    sources, targets = (np.frombuffer(np.int32(ids).tobytes(), np.int32) for ids in ([0, 1], [1, 2]))
    kernels.copy_blocks([cache], sources, targets)
    expected = torch.cat([keys[:32], keys[:64]])
    torch.testing.assert_close(kernels.read_kv_cache(cache, slots), (expected, -expected), rtol=0, atol=0)


def test_sampling_accepts_read_only_arrays(kernels):
    penalties = {"penalty_token_ids": [0], "repetition_penalties": [2], "logit_biases": [-1]}
    metadata = make_sampling(1, penalty_offsets=[0, 1], bitmask_indices=0, grammar_bitmask=[[5]], **penalties)
    for name in metadata.__slots__:
        getattr(metadata, name).flags.writeable = False
    logits = torch.tensor([[4.0, 9.0, 1.5]], device=kernels.device)
    assert kernels.sample(logits, metadata).result().token_ids.tolist() == [2]


class GeluMLP(GatedMLP):
    """No backend has a kernel for its activation. It adds its output twice, as parallel branches would."""

    def forward(self, context, stream, norm):
        kernels, weights = context.kernels, context.weights
        gate_up = kernels.rms_norm_linear(
            stream, weights.norms[norm], norm.eps, weights.packed[self.gate_up_proj]
        )
        hidden_states = kernels.run_reference(gelu_and_mul, gate_up)
        for _ in range(2):
            kernels.linear_add_residual(hidden_states, weights.packed[self.down_proj], stream)


def gelu_and_mul(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return F.gelu(gate) * up


def test_new_family_with_its_own_activation_runs_on_every_backend(tmp_path, monkeypatch, kernels):
    """The oracle is transformers' Llama with GELU and doubled down projections."""

    def build_layer(config, index):
        prefix = f"layers.{index}"
        attention = Attention(config, f"{prefix}.self_attn", config.heads)
        return DecoderLayer(config, prefix, attention, GeluMLP(config, f"{prefix}.mlp"))

    monkeypatch.setitem(FAMILIES, "gelu", Family(build_layer, FAMILIES["llama"].config_defaults))
    model_directory = write_small_checkpoint(tmp_path / "model", model_type="gelu")
    reference_directory = write_small_checkpoint(tmp_path / "reference")
    edit_json(reference_directory / "config.json", hidden_act="gelu")
    tensors = load_file(reference_directory / "model.safetensors")
    edit_tensors(
        reference_directory / "model.safetensors",
        {name: 2 * tensors[name] for name in tensors if "down_" in name},
    )
    runner = PagedRunner(load_model(open_checkpoint(model_directory), kernels, 32, False), [IDS[:6]], 5)
    assert_same(runner.run_steps([(5,), (1,)]), compute_hf_logits(reference_directory, IDS[:6]))


@pytest.mark.parametrize("backend_class", [NumbaKernels, pytest.param(TritonKernels, marks=pytest.mark.gpu)])
def test_layers_with_different_attention_shapes_match_the_reference(monkeypatch, backend_class):
    shapes = [AttentionShape(2, 2, 16), AttentionShape(8, 1, 24)]

    def build_layer(config, index):
        prefix = f"layers.{index}"
        attention = Attention(config, f"{prefix}.self_attn", shapes[index])
        return DecoderLayer(config, prefix, attention, GatedMLP(config, f"{prefix}.mlp"))

    monkeypatch.setitem(FAMILIES, "varied", Family(build_layer, FAMILIES["llama"].config_defaults))
    checkpoint = random_checkpoint("SmolLM2-135M", **SMALL, model_type="varied", vocab_size=300)
    assert [group.spec.attention_shape for group in get_kv_cache_groups(checkpoint.config)] == shapes
    actual, expected = (
        PagedRunner(
            load_model(checkpoint, backend(torch.float32), 32, False), [IDS[:9], IDS[9:12]], 9
        ).run_steps([(7, 2), (2, 1)])
        for backend in (backend_class, TorchKernels)
    )
    assert_same(actual, expected)
