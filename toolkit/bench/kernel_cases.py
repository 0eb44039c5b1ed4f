"""Random inputs for each GPU kernel. A case runs on both the Triton and the reference backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toolkit_kernels.gpu import TritonKernels
from toolkit_kernels.gpu.sampling import build_greedy_metadata
from toolkit_kernels.interface import BLOCK_SIZE, AttentionShape, ForwardBatch, Rope, SoftmaxOptions, Weight
from toolkit_kernels.reference import TorchKernels
from toolkit_kernels.reference.operations import FP8_BLOCK
from toolkit_kernels.sampling import SamplingMetadata

Backend = TritonKernels | TorchKernels
SequenceSpan = tuple[int, int]  # a sequence's numbers of cached tokens and of new tokens
KernelCall = Callable[[], Tensor]
EPS = 1e-6


@dataclass(frozen=True)
class KernelCase:
    """`num_bytes` and `flops` are lower bounds for any implementation, with 16-bit activations."""

    name: str
    prepare: Callable[[Any], KernelCall]  # allocates the inputs on a backend
    num_bytes: int
    flops: int = 0
    prepare_baseline: Callable[[Any], KernelCall] | None = None  # is timed instead of the reference
    tolerance_factor: int = 1  # above 1 where several stages round to 16 bits

    def compute_error(self, kernels: TritonKernels) -> float:
        """The relative L2 error against the reference, or NaN if the Triton result contains NaN."""
        with kernels.runtime.activate():
            actual = self.prepare(kernels)().double()
            expected = self.prepare(TorchKernels(kernels.dtype, kernels.device))().double()
        return float((actual - expected).norm() / expected.norm())


def make_batch(spans: Sequence[SequenceSpan], *, vocab_size: int = 1, seed: int = 0) -> ForwardBatch:
    """Sequences in shuffled blocks, none of them block 0. Each needs the logits of its last token."""
    rng = np.random.default_rng(seed)
    block_counts = [-(-(num_cached + num_new) // BLOCK_SIZE) for num_cached, num_new in spans]
    block_table = np.zeros((len(spans), max(block_counts)), np.int32)
    is_allocated = np.arange(max(block_counts)) < np.array(block_counts)[:, None]
    block_table[is_allocated] = 1 + rng.permutation(sum(block_counts))
    positions = np.concatenate(
        [np.arange(num_cached, num_cached + num_new, dtype=np.int32) for num_cached, num_new in spans]
    )
    query_start_loc = np.cumsum([0, *(num_new for _, num_new in spans)], dtype=np.int32)
    seq_indices = np.arange(len(spans)).repeat(np.diff(query_start_loc))
    slot_mapping = block_table[seq_indices, positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    input_ids = rng.integers(vocab_size, size=len(positions), dtype=np.int32)
    return ForwardBatch(
        input_ids, positions, slot_mapping[None], query_start_loc, block_table[None], query_start_loc[1:] - 1
    )


def randn(kernels: Backend, *shape: int, seed: int = 0) -> Tensor:
    generator = torch.Generator(kernels.device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=kernels.device).to(kernels.dtype)


def make_norm_weight(kernels: Backend, size: int, seed: int) -> Tensor:
    return 1 + randn(kernels, size, seed=seed).float() / 4


def _make_rope(kernels: Backend, batch: ForwardBatch, head_dim: int, use_query_scale: bool = False) -> Rope:
    num_positions = int(batch.positions.max()) + 1
    angles = 3 * randn(kernels, num_positions, head_dim // 2, seed=1).float()
    query_scale = make_norm_weight(kernels, num_positions, 2) if use_query_scale else None
    return Rope(torch.cat([angles.cos(), angles.sin()], 1), query_scale)


def _allocate_nan_cache(kernels: Backend, batch: ForwardBatch, shape: AttentionShape) -> Tensor:
    return kernels.allocate_kv_cache(int(batch.block_tables.max()) + 1, shape).fill_(torch.nan)


def make_rms_norm_case(num_tokens: int, width: int) -> KernelCase:
    def prepare(kernels: Any) -> KernelCall:
        update, residual = randn(kernels, num_tokens, width), randn(kernels, num_tokens, width, seed=1)
        norm_weight = make_norm_weight(kernels, width, 2)
        return lambda: kernels.fused_add_rms_norm(update, residual, norm_weight, EPS)

    return KernelCase(f"fused_add_rms_norm {num_tokens}x{width}", prepare, 8 * num_tokens * width + 4 * width)


def make_silu_and_mul_case(num_tokens: int, width: int) -> KernelCase:
    def prepare(kernels: Any) -> KernelCall:
        gate_up = 3 * randn(kernels, num_tokens, 2 * width)
        return lambda: kernels.silu_and_mul(gate_up)

    return KernelCase(f"silu_and_mul {num_tokens}x{width}", prepare, 6 * num_tokens * width)


def make_rope_case(
    spans: Sequence[SequenceSpan],
    shape: AttentionShape,
    use_qk_norm: bool = True,
    use_query_scale: bool = False,
) -> KernelCase:
    batch, width = make_batch(spans), (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim
    num_tokens = len(batch.input_ids)

    def prepare(kernels: Any) -> KernelCall:
        cache = _allocate_nan_cache(kernels, batch, shape)
        rope = _make_rope(kernels, batch, shape.head_dim, use_query_scale)
        qk_norms = (
            (make_norm_weight(kernels, shape.head_dim, 3), make_norm_weight(kernels, shape.head_dim, 4))
            if use_qk_norm
            else None
        )
        device_batch, qkv = kernels.prepare_batch(batch), randn(kernels, num_tokens, width)
        return lambda: kernels.apply_rope_and_store_kv(device_batch, qkv, shape, rope, qk_norms, EPS, cache)

    return KernelCase(
        f"rope_and_store_kv {num_tokens}x{width}", prepare, 4 * num_tokens * (width + shape.head_dim)
    )


def make_attention_case(
    name: str,
    spans: Sequence[SequenceSpan],
    shape: AttentionShape,
    sliding_window: int = 0,
    use_softmax_options: bool = False,
) -> KernelCase:
    """Each backend fills its own cache, whose unused slots hold NaN."""
    batch = make_batch(spans)
    history = make_batch([(0, num_cached + num_new) for num_cached, num_new in spans])
    num_tokens, width = len(batch.input_ids), shape.num_heads * shape.head_dim

    def prepare(kernels: Any) -> KernelCall:
        cache = _allocate_nan_cache(kernels, history, shape)
        rope = _make_rope(kernels, history, shape.head_dim)
        qkv = randn(kernels, len(history.input_ids), width + 2 * shape.num_kv_heads * shape.head_dim)
        kernels.apply_rope_and_store_kv(kernels.prepare_batch(history), qkv, shape, rope, None, EPS, cache)
        device_batch, queries = kernels.prepare_batch(batch), 2 * randn(kernels, num_tokens, width, seed=5)
        sinks = 2 * randn(kernels, shape.num_heads, seed=6).float()
        softmax = SoftmaxOptions(0.2, 3.0, sinks) if use_softmax_options else None
        window = sliding_window or None
        return lambda: kernels.paged_attention(device_batch, queries, shape, cache, window, 0, softmax)

    max_context = sliding_window or len(history.input_ids)
    num_keys = sum(min(num_cached, max_context - 1) + num_new for num_cached, num_new in spans)
    num_qk_pairs = int(np.minimum(batch.positions + 1, max_context).sum())
    return KernelCase(
        f"paged_attention {name}",
        prepare,
        4 * (num_keys * shape.num_kv_heads * shape.head_dim + num_tokens * width),
        4 * num_qk_pairs * width,
    )


@lru_cache(maxsize=1)
def make_fp8_weight(
    out_features: int, in_features: int, scaling: str = "block", bias: bool = False
) -> Weight:
    """Random e4m3 values except NaN. A scale covers a "block", a block's "row_group", or a whole "row"."""
    generator = torch.Generator().manual_seed(0)
    bits = torch.randint(256, (out_features, in_features), generator=generator, dtype=torch.uint8)
    bits.masked_fill_(bits & 127 == 127, 0)
    num_scale_columns = 1 if scaling == "row" else -(-in_features // FP8_BLOCK)
    scales = 0.5 + torch.rand(out_features, num_scale_columns, generator=generator)
    scales /= 100 * in_features**0.5
    if scaling == "block":
        scales = scales[::FP8_BLOCK].repeat_interleave(FP8_BLOCK, 0)[:out_features]
    biases = torch.randn(out_features, generator=generator) if bias else None
    return Weight(bits.view(torch.float8_e4m3fn), biases, scales)


def make_fp8_linear_case(
    num_tokens: int, out_features: int, in_features: int, scaling: str = "block", bias: bool = False
) -> KernelCase:
    """The reference multiplies the dequantized weight, so its time is that of cuBLAS in 16 bits."""

    def prepare(kernels: Any) -> KernelCall:
        # FP8 values whose groups have the scale 1 / 128, so that quantizing them loses nothing.
        x = (128 * randn(kernels, num_tokens, in_features)).clamp(-448, 448)
        x[:, ::FP8_BLOCK] = 448
        x = x.to(torch.float8_e4m3fn).to(kernels.dtype) / 128
        packed_weight = kernels.pack_weight(make_fp8_weight(out_features, in_features, scaling, bias))
        return lambda: kernels.linear(x, packed_weight)

    num_bytes = out_features * in_features + 2 * num_tokens * (out_features + in_features)
    return KernelCase(
        f"fp8_linear {num_tokens}x{in_features}->{out_features}",
        prepare,
        num_bytes,
        2 * num_tokens * out_features * in_features,
    )


def make_sampling(num_rows: int, **params: Any) -> SamplingMetadata:
    """Greedy except for `params`: fields of SamplingMetadata, as arrays or as one value for all rows."""
    base = replace(
        build_greedy_metadata(num_rows),
        rng_keys=np.random.default_rng(0).integers(2**32, size=(num_rows, 2), dtype=np.uint32),
    )
    arrays = {name: np.array(value, getattr(base, name).dtype) for name, value in params.items()}
    return replace(
        base, **{name: array if array.ndim else np.full(num_rows, array) for name, array in arrays.items()}
    )


def make_sampling_case(
    name: str, num_rows: int, vocab_size: int, logit_std: float = 3, **params: Any
) -> KernelCase:
    """Half of the token ids are masked. A small `logit_std` is the threshold search's worst case."""
    bitmask = np.random.default_rng(1).integers(-(2**31), 2**31, (num_rows, -(-vocab_size // 32)))
    metadata = make_sampling(num_rows, grammar_bitmask=bitmask, bitmask_indices=range(num_rows), **params)

    def prepare(kernels: Any) -> KernelCall:
        logits = logit_std * randn(kernels, num_rows, vocab_size)
        return lambda: torch.from_numpy(kernels.sample(logits, metadata).result().token_ids)

    def prepare_baseline(kernels: Any) -> KernelCall:
        logits = logit_std * randn(kernels, num_rows, vocab_size)
        is_masked = randn(kernels, num_rows, vocab_size, seed=1) > 0
        return lambda: _sample_with_sort(logits.masked_fill(is_masked, -torch.inf), **params).cpu()

    num_bytes = 2 * num_rows * vocab_size + metadata.grammar_bitmask.nbytes
    return KernelCase(
        f"sample {num_rows}x{vocab_size} {name}", prepare, num_bytes, prepare_baseline=prepare_baseline
    )


def _sample_with_sort(
    x: Tensor, temperature: float = 0, top_k: int = 0, top_p: float = 1, num_logprobs: int = 0
) -> Tensor:
    """The usual PyTorch sampler on the GPU. The reference runs on the host, so it is not a fair baseline."""
    if num_logprobs:
        x.float().log_softmax(1).topk(num_logprobs)
    if temperature == 0:
        return x.argmax(1)
    sorted_logits, token_ids = x.topk(top_k) if top_k else x.sort(descending=True)
    probs = (sorted_logits.float() / temperature).softmax(1)
    probs.masked_fill_(probs.cumsum(1) - probs >= top_p, 0)
    return token_ids.gather(1, (probs / torch.empty_like(probs).exponential_()).argmax(1, keepdim=True))
