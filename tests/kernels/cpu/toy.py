"""A small decoder with edge-case shapes that runs on any backend, and other test helpers."""

import os
import subprocess
import sys
from dataclasses import dataclass, replace

import numpy as np
import torch

from tests.support import ROOT
from toolkit_kernels.cpu import host, lm_head
from toolkit_kernels.cpu.isa import MICROKERNEL_CONFIGS
from toolkit_kernels.interface import BLOCK_SIZE, AttentionShape, BatchLimits, ForwardBatch, Rope, Weight
from toolkit_kernels.sampling import SamplingMetadata

# Every ISA is tested on every host, except avx512bf16, which LLVM cannot lower without the instruction.
TEST_ISAS = [
    *host.get_native_isas(),
    *(
        isa
        for isa in ("emulated", "avx512int16", "avx512", "avx2int16", "avx2", "neon")
        if isa not in host.get_native_isas()
    ),
]
# The fastest native ISA that does not quantize bf16 weights.
FLOAT_ISA = next(isa for isa in host.get_native_isas() if not MICROKERNEL_CONFIGS[isa].use_int16_weights)
NUM_SEQS, BLOCKS_PER_SEQ = 4, 20


@dataclass(frozen=True)
class ToyConfig:
    hidden_size: int = 75
    intermediate_size: int = 99
    vocab_size: int = 131
    heads: AttentionShape = AttentionShape(6, 2, 40)  # noqa: RUF009
    sliding_window: int = 0
    has_optional_tensors: bool = False  # biases, QK norms and a query scale


TOY_CONFIGS = {
    "unaligned": ToyConfig(),
    "aligned": ToyConfig(64, 128, 256, AttentionShape(4, 4, 64)),
    "window": ToyConfig(sliding_window=45, has_optional_tensors=True),
    "wide": ToyConfig(530, 1025, 40, AttentionShape(2, 1, 6)),
    "long window": ToyConfig(33, 17, 31, AttentionShape(1, 1, 2), sliding_window=300),
    "large group": ToyConfig(
        48, 40, 50, AttentionShape(26, 1, 18), sliding_window=1, has_optional_tensors=True
    ),
}


class ToyModel:
    """Two layers. Its weights are exact in bf16 and fp16, so all dtypes compute the same function."""

    def __init__(self, kernels, config, prepare_cache=lambda cache: None, copy_tensor=lambda tensor: tensor):
        self.kernels, self.config = kernels, config
        generator = torch.Generator().manual_seed(0)
        heads, num_positions = config.heads, BLOCKS_PER_SEQ * BLOCK_SIZE

        def make_random(*size, scale=1.0):
            return (torch.randn(size, generator=generator) * scale).bfloat16().half().float()

        def make_packed_weight(out_features, in_features, bias=config.has_optional_tensors):
            return kernels.pack_weight(
                Weight(
                    make_random(out_features, in_features, scale=in_features**-0.5),
                    make_random(out_features) if bias else None,
                )
            )

        angles = torch.arange(num_positions)[:, None] * 0.8 ** torch.arange(heads.head_dim // 2)
        query_scale = (
            copy_tensor(1 + torch.arange(num_positions) / 999) if config.has_optional_tensors else None
        )
        self.rope = Rope(copy_tensor(torch.cat([angles.cos(), angles.sin()], dim=1)), query_scale)
        self.embedding = make_packed_weight(config.vocab_size, config.hidden_size, bias=False)
        self.norm = copy_tensor(1 + make_random(config.hidden_size, scale=0.2))
        self.head_norms = (
            tuple(map(copy_tensor, 1 + make_random(2, heads.head_dim, scale=0.2)))
            if config.has_optional_tensors
            else None
        )
        self.layers = [
            (
                make_packed_weight(
                    (heads.num_heads + 2 * heads.num_kv_heads) * heads.head_dim, config.hidden_size
                ),
                make_packed_weight(config.hidden_size, heads.num_heads * heads.head_dim),
                make_packed_weight(2 * config.intermediate_size, config.hidden_size),
                make_packed_weight(config.hidden_size, config.intermediate_size),
                kernels.allocate_kv_cache(NUM_SEQS * BLOCKS_PER_SEQ, heads),
            )
            for _ in range(2)
        ]
        for *_, cache in self.layers:
            prepare_cache(cache)
        self.block_table = (
            np.random.default_rng(0).permutation(NUM_SEQS * BLOCKS_PER_SEQ).reshape(NUM_SEQS, -1)
        )
        self.token_ids = np.random.default_rng(1).integers(config.vocab_size, size=(NUM_SEQS, num_positions))
        self.replay = kernels.capture_forward(
            self.forward, BatchLimits(num_positions, NUM_SEQS, num_positions, BLOCKS_PER_SEQ)
        )

    def forward(self, batch):
        kernels, heads = self.kernels, self.config.heads
        residual, update = kernels.embed(batch, self.embedding), None
        for qkv, o_proj, gate_up, down, cache in self.layers:
            x = kernels.linear(kernels.fused_add_rms_norm(update, residual, self.norm, 1e-5), qkv)
            x = kernels.apply_rope_and_store_kv(batch, x, heads, self.rope, self.head_norms, 1e-5, cache)
            update = kernels.linear(
                kernels.paged_attention(batch, x, heads, cache, self.config.sliding_window or None), o_proj
            )
            x = kernels.linear(kernels.fused_add_rms_norm(update, residual, self.norm, 1e-5), gate_up)
            update = kernels.linear(kernels.silu_and_mul(x), down)
        return kernels.compute_logits(
            batch, kernels.fused_add_rms_norm(update, residual, self.norm, 1e-5), self.embedding
        )

    def build_batch(self, *chunks):
        """Each chunk is (sequence, start, end). The batch requests logits for every token."""
        sequence_indices = np.concatenate([np.full(end - start, sequence) for sequence, start, end in chunks])
        positions = np.concatenate([np.arange(start, end) for _, start, end in chunks])
        width = positions.max() // BLOCK_SIZE + 1
        arrays = (
            self.token_ids[sequence_indices, positions],
            positions,
            self.block_table[None, sequence_indices, positions // BLOCK_SIZE] * BLOCK_SIZE
            + positions % BLOCK_SIZE,
            np.cumsum([0] + [end - start for _, start, end in chunks]),
            self.block_table[None, [sequence for sequence, _, _ in chunks], :width],
            np.arange(len(positions)),
        )
        return ForwardBatch(*(array.astype(np.int32) for array in arrays))

    def run_step(self, *chunks):
        return self.replay(self.build_batch(*chunks)).float().clone()


def make_random_metadata(num_samples, num_logits, vocab_size, use_defaults=False):
    """Random sampling parameters, or with `use_defaults`, temperature 1 and no other processing."""
    rng = np.random.default_rng(num_samples + vocab_size)

    def draw_choices(dtype, *choices, size=num_samples):
        return rng.choice(choices[:1] if use_defaults else choices, size).astype(dtype)

    penalty_counts = np.minimum(draw_choices(np.int32, 0, 0, 1, 9), vocab_size)
    penalty_token_ids = [i for size in penalty_counts for i in rng.choice(vocab_size, size, replace=False)]
    allowed = rng.random((3, -(-vocab_size // 32) * 32)) < np.array([[0.03], [0.5], [0.98]])
    return SamplingMetadata(
        logits_indices=rng.integers(num_logits, size=num_samples, dtype=np.int32),
        target_token_ids=draw_choices(np.int32, -1, -1, -1, -1, 0, vocab_size - 1),
        temperature=draw_choices(np.float32, 1, 0, 0.3, 0.7, 2),
        top_k=draw_choices(np.int32, 0, 0, 0, 1, 5, 50, vocab_size - 1, vocab_size + 1),
        top_p=draw_choices(np.float32, 1, 1, 1e-9, 0.3137, 0.9013, 0.9931),
        min_p=draw_choices(np.float32, 0, 0, 0, 0.05, 1),
        rng_keys=rng.integers(2**32, size=(num_samples, 2), dtype=np.uint32),
        num_logprobs=draw_choices(np.int32, -1, 0, 1, 5, 20),
        use_processed_logprobs=draw_choices(np.int32, 0, 1),
        bitmask_indices=draw_choices(np.int32, -1, -1, 0, 1, 2),
        grammar_bitmask=np.packbits(allowed, axis=1, bitorder="little").view(np.int32),
        penalty_offsets=np.cumsum([0, *penalty_counts], dtype=np.int32),
        penalty_token_ids=np.array(penalty_token_ids, np.int32),
        repetition_penalties=draw_choices(np.float32, 1, 1.3, 0.6, size=len(penalty_token_ids)),
        logit_biases=draw_choices(np.float32, 0, -np.inf, -2.5, 7, size=len(penalty_token_ids)),
    )


def make_greedy_metadata(vocab_size, num_rows):
    return replace(
        make_random_metadata(num_rows, num_rows, vocab_size, use_defaults=True),
        logits_indices=np.arange(num_rows, dtype=np.int32),
        temperature=np.zeros(num_rows, np.float32),
    )


def enable_sketch(monkeypatch):
    """For LM heads of any size, and any top-k."""
    monkeypatch.setattr(lm_head, "MIN_SKETCH_WEIGHTS", 0)
    monkeypatch.setattr(lm_head, "MIN_SKETCH_FEATURES", 0)
    monkeypatch.setattr(lm_head, "NUM_SAMPLES_BEFORE_SKETCH", 0)
    monkeypatch.setattr(lm_head, "PANELS_PER_TOP_TOKEN", 0)
    monkeypatch.setattr(lm_head, "MAX_LAZY_FRACTION", 1.5)


def run_python(code, **environment):
    """Run code in a new process, which must succeed. Returns its stderr."""
    command = [sys.executable, "-X", "faulthandler", "-c", code]
    process = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr
    return process.stderr
