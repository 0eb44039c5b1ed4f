"""The operations of experts, Gemma, gpt-oss and Qwen3.5 with edge-case shapes, on any backend."""

from functools import partial

import numpy as np
import torch

from toolkit_kernels.activation import GEGLU, SIGMOID_GATE, SWIGLU, GatedActivation
from toolkit_kernels.experts import ExpertMatrices, ExpertWeights, Routing
from toolkit_kernels.interface import (
    BLOCK_SIZE,
    AttentionShape,
    BatchLimits,
    ForwardBatch,
    ResidualStream,
    Rope,
    SoftmaxOptions,
    Weight,
)
from toolkit_kernels.recurrent import (
    MAX_STATE_LAG,
    DeltaNetShape,
    DeltaNetWeights,
    RecurrentCache,
    RecurrentTask,
)

NUM_SEQS, SEQ_LEN = 3, 288
VOCAB_SIZE = NUM_SEQS * SEQ_LEN  # a token for each position of each sequence
CLAMPED_SWIGLU = GatedActivation("clamped_silu", alpha=1.702, limit=1.5)


class CaseRunner:
    """Captures `case(runner, batch)`, which returns activations and their width. Inputs are embeddings."""

    def __init__(self, kernels, case, copy_tensor=lambda tensor: tensor):
        self.kernels, self.copy_tensor = kernels, copy_tensor
        self._persistent, self._state_positions = {}, [0] * NUM_SEQS

        def forward(batch):
            # The reference backend calls this at each step, and must get the same weights and caches.
            self.generator, self._call_index = torch.Generator().manual_seed(0), 0
            x, width = case(self, batch)
            identity = self.create_once(lambda: kernels.pack_weight(Weight(torch.eye(width))))
            if case is trace_soft_capped_logits:
                return kernels.compute_soft_capped_logits(batch, x, identity, 1.5)
            return kernels.compute_logits(batch, x, identity)

        limits = BatchLimits(SEQ_LEN, NUM_SEQS, SEQ_LEN, SEQ_LEN // BLOCK_SIZE, has_recurrent_state=True)
        self.replay = kernels.capture_forward(forward, limits)

    def create_once(self, create):
        self._call_index += 1
        if self._call_index not in self._persistent:
            self._persistent[self._call_index] = create()
        return self._persistent[self._call_index]

    def make_random(self, *size, scale=1.0):
        values = torch.randn(size, generator=self.generator) * scale
        return self.copy_tensor(values.bfloat16().half().float())

    def make_input(self, batch, width):
        """Exact in every dtype, including int8, so that all backends select the same experts."""
        table = torch.randint(-127, 128, (VOCAB_SIZE, width), generator=self.generator) / 64
        table[torch.arange(VOCAB_SIZE), torch.arange(VOCAB_SIZE) % width] = -127 / 64
        return self.kernels.embed(batch, self.create_once(lambda: self.kernels.pack_weight(Weight(table))))

    def run_step(self, *chunks, lag=1):
        """Each chunk is (sequence, start, end). The stored recurrent state ends `lag` tokens earlier."""
        sequences = np.concatenate([np.full(end - start, sequence) for sequence, start, end in chunks])
        positions = np.concatenate([np.arange(start, end) for _, start, end in chunks])
        starts, tasks = np.cumsum([0] + [end - start for _, start, end in chunks]), []
        for first_token, (sequence, start, end) in zip(starts, chunks, strict=False):
            previous = self._state_positions[sequence]
            self._state_positions[sequence] = commit = max(previous, end - min(lag, MAX_STATE_LAG))
            tasks.append(RecurrentTask(end - start, first_token, start, sequence, previous, commit))
        slots = sequences * SEQ_LEN + positions
        block_tables = np.arange(VOCAB_SIZE // BLOCK_SIZE).reshape(NUM_SEQS, -1)[[row[0] for row in chunks]]
        arrays = slots, positions, slots[None], starts, block_tables[None], np.arange(len(slots)), tasks
        return self.replay(ForwardBatch(*(np.array(array, np.int32) for array in arrays))).float().clone()


def trace_activation(runner, batch, activation):
    gate, up = runner.kernels.multiply(runner.make_input(batch, 40), 3), runner.make_input(batch, 64)
    return runner.kernels.gated_activation(gate, up, activation, 37, up_offset=27), 37


def trace_norms(runner, batch):
    kernels, (x, addend) = runner.kernels, (runner.make_input(batch, 57) for _ in range(2))
    stream = ResidualStream(kernels.rms_norm_add(x, runner.make_random(19), 1e-3, addend, 0.7), x)
    kernels.add_residual(addend, stream)
    normalized = kernels.rms_norm(stream, runner.make_random(57), 1e-6)  # not fp32 on every ISA
    return kernels.rms_norm_add(normalized, runner.make_random(57), 1e-6, None), 57


def trace_soft_capped_logits(runner, batch):
    return runner.make_input(batch, 45), 45


def trace_attention(runner, batch, shape, num_pairs, pair_offset=None, window=None, **options):
    """With a second layer that shares the KV cache, and a gate on its output."""
    kernels, head_dim, width = runner.kernels, shape.head_dim, shape.num_heads * shape.head_dim
    angles = torch.arange(SEQ_LEN)[:, None] * 0.8 ** torch.arange(num_pairs)
    rope = Rope(runner.copy_tensor(torch.cat([angles.cos(), angles.sin()], 1)), pair_offset=pair_offset)
    norms = runner.make_random(head_dim), runner.make_random(head_dim)
    softmax = SoftmaxOptions(**options, sinks=runner.make_random(shape.num_heads, scale=3))
    cache = runner.create_once(lambda: kernels.allocate_kv_cache(VOCAB_SIZE // BLOCK_SIZE, shape))
    qkv = runner.make_input(batch, width + 2 * shape.num_kv_heads * head_dim)
    queries = kernels.apply_rope_and_store_kv(
        batch, qkv, shape, rope, norms, 1e-6, cache, normalize_values=True
    )
    gate = kernels.paged_attention(batch, queries, shape, cache, window, softmax=softmax)
    queries = kernels.apply_rope_to_queries(
        batch, runner.make_input(batch, width), shape, rope, norms[0], 1e-6
    )
    attended = kernels.paged_attention(
        batch, queries, shape, cache, window, softmax=SoftmaxOptions(**options)
    )
    return kernels.gated_activation(gate, attended, SIGMOID_GATE, width), width


def trace_experts(runner, batch, format, sizes, num_experts, activation, has_bias=False, **routing):
    kernels, (hidden_size, intermediate_size) = runner.kernels, sizes

    def make_matrices(out_features, in_features):
        size = num_experts, out_features
        bias = runner.make_random(*size) if has_bias else None
        if format == "mxfp4":
            values, scales = (
                torch.randint(*bounds, (*size, in_features // divisor), generator=runner.generator).byte()
                for *bounds, divisor in ((0, 256, 2), (118, 124, 32))
            )
            return ExpertMatrices(values, bias, scales)
        values = runner.make_random(*size, in_features, scale=in_features**-0.5)
        if format == "float":
            return ExpertMatrices(values, bias)
        scales = runner.make_random(*size, -(-in_features // 128)).round().clamp(-1, 1).exp2() / 16
        return ExpertMatrices((16 * values).to(torch.float8_e4m3fn), bias, scales)

    weights = ExpertWeights(
        make_matrices(2 * intermediate_size, hidden_size), make_matrices(hidden_size, intermediate_size)
    )
    experts = runner.create_once(lambda: kernels.pack_experts(weights))
    routing = Routing(**routing, expert_scales=runner.make_random(num_experts) if format == "fp8" else None)
    stream, norm = ResidualStream(runner.make_input(batch, hidden_size)), runner.make_random(hidden_size)
    x, logits = kernels.rms_norm(stream, norm, 1e-6), runner.make_input(batch, num_experts)
    return kernels.mixture_of_experts(batch, x, logits, experts, routing, activation), hidden_size


def trace_delta_net(runner, batch, shape):
    num_heads, width = shape.num_value_heads, shape.num_value_heads * shape.value_dim
    weights = DeltaNetWeights(
        conv=runner.make_random(shape.conv_kernel_size, shape.num_conv_channels),
        decay_rate=runner.copy_tensor(-torch.logspace(-2, 1, num_heads)),
        dt_bias=runner.make_random(num_heads),
        norm=runner.make_random(shape.value_dim),
        eps=1e-4,
    )
    sizes = (num_heads, shape.key_dim, shape.value_dim), (shape.ring_length, shape.ring_width)
    cache = runner.create_once(
        lambda: RecurrentCache(
            *(runner.copy_tensor(torch.full((NUM_SEQS, *size), torch.nan)) for size in sizes)
        )
    )
    qkvz, beta_decay = (
        runner.make_input(batch, size) for size in (shape.num_conv_channels + width, 2 * num_heads)
    )
    return runner.kernels.gated_delta_net(batch, qkvz, beta_decay, shape, weights, cache), width


CASES = {
    **{
        activation.name: partial(trace_activation, activation=activation)
        for activation in (SWIGLU, GEGLU, CLAMPED_SWIGLU)
    },
    "norms": trace_norms,
    "soft-capped logits": trace_soft_capped_logits,
    "partial rope": partial(
        trace_attention, shape=AttentionShape(6, 2, 40), num_pairs=5, window=45, scale=0.3
    ),
    "large heads": partial(
        trace_attention, shape=AttentionShape(2, 1, 512), num_pairs=64, pair_offset=256, soft_cap=2.0
    ),
    "shared experts": partial(
        trace_experts,
        format="float",
        sizes=(75, 33),
        num_experts=19,
        activation=SWIGLU,
        top_k=4,
        num_shared_experts=2,
    ),
    "fp8 experts": partial(
        trace_experts,
        format="fp8",
        sizes=(130, 20),
        num_experts=2,
        activation=GEGLU,
        top_k=1,
        renormalize=False,
    ),
    "mxfp4 experts": partial(
        trace_experts,
        format="mxfp4",
        sizes=(544, 32),
        num_experts=3,
        activation=CLAMPED_SWIGLU,
        has_bias=True,
        top_k=3,
    ),
    "delta net": partial(trace_delta_net, shape=DeltaNetShape(2, 6, 19, 37, 4)),
    "aligned delta net": partial(trace_delta_net, shape=DeltaNetShape(1, 1, 64, 32, 2)),
}
