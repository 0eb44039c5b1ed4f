"""Sizes the KV cache's block pools from the memory that the weights leave, before any weight is read."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from toolkit.engine.config import EngineConfig
from toolkit.engine.kv_cache_manager import get_num_blocks
from toolkit.engine.recurrent_state import RecurrentStateConfig
from toolkit.errors import LoadError
from toolkit.models import Checkpoint, ModelConfig, get_kv_cache_groups
from toolkit.models.layers import GatedDeltaNet, RotaryEmbedding
from toolkit.models.registry import build_architecture
from toolkit.models.weight_shapes import get_max_activation_width, get_state_slot_bytes
from toolkit_kernels.interface import BLOCK_SIZE, BatchLimits, KernelBackend
from toolkit_kernels.recurrent import MAX_STATE_LAG

CPU_MEMORY_FRACTION = 0.25  # of the free memory, since a CPU host runs other programs too
RECURRENT_STATE_FRACTION = 0.5  # of the cache's memory, at most
MIN_SNAPSHOT_INTERVAL = 8 * BLOCK_SIZE
SPLIT_ATTENTION_ROWS = 4096  # of partial results that the GPU's attention keeps, at most


@dataclass(frozen=True)
class KVCacheConfig:
    num_blocks: list[int]  # for each KV cache group
    sliding_windows: list[int | None]  # for each KV cache group
    max_sequence_length: int  # of a sequence that has the cache to itself
    recurrent_state: RecurrentStateConfig | None = None

    @property
    def num_state_slots(self) -> int:
        return self.recurrent_state.num_slots if self.recurrent_state else 0


def compute_kv_cache_config(
    checkpoint: Checkpoint, kernels: KernelBackend, limits: BatchLimits, config: EngineConfig, free_bytes: int
) -> KVCacheConfig:
    model_config, groups = checkpoint.config, get_kv_cache_groups(checkpoint.config)
    windows = [group.spec.sliding_window for group in groups]
    weight_bytes = checkpoint.weight_bytes(kernels)
    slot_bytes = get_state_slot_bytes(model_config, kernels.recurrent_input_dtype)
    step_bytes = _estimate_step_bytes(model_config, kernels, limits)
    available_bytes = free_bytes - weight_bytes - step_bytes

    def get_pool_sizes(capacity_blocks: int, num_seqs: int) -> list[int]:
        """A sliding-window pool needs only `num_seqs` windows, each misaligned, and one step's tokens."""
        step_blocks = get_num_blocks(limits.max_num_batched_tokens)
        return [
            capacity_blocks
            if window is None
            else min(capacity_blocks, num_seqs * (get_num_blocks(window) + 2) + step_blocks)
            for window in windows
        ]

    def get_cache_bytes(capacity_blocks: int, num_seqs: int) -> int:
        sizes = get_pool_sizes(capacity_blocks, num_seqs)
        return sum(
            size * group.get_block_bytes(kernels.kv_cache_dtype)
            for size, group in zip(sizes, groups, strict=True)
        )

    min_blocks = get_num_blocks(config.kv_cache_tokens or config.max_model_len or 1)
    if (min_cache_bytes := get_cache_bytes(min_blocks, 1)) > available_bytes:
        raise LoadError(
            f"Out of memory: the weights need {_format_gib(weight_bytes)}, a step {_format_gib(step_bytes)} "
            f"and a KV cache of {min_blocks * BLOCK_SIZE:,} tokens {_format_gib(min_cache_bytes)}, "
            f"but {_format_gib(max(free_bytes, 0))} is free."
        )
    if config.kv_cache_tokens:
        max_blocks, budget_bytes = min_blocks, available_bytes
    else:
        max_blocks = limits.max_num_seqs * limits.max_blocks_per_seq
        budget_bytes = (
            available_bytes if kernels.device.type == "cuda" else int(available_bytes * CPU_MEMORY_FRACTION)
        )
    recurrent_state = None
    if slot_bytes:
        spare_bytes = min(budget_bytes * RECURRENT_STATE_FRACTION, budget_bytes - min_cache_bytes)
        # A snapshot for each running sequence. One that ends a full step does not shorten any step.
        num_slots = min(2 * limits.max_num_seqs + 1, 1 + int(max(spare_bytes, 0)) // slot_bytes)
        interval = max(MIN_SNAPSHOT_INTERVAL, get_num_blocks(limits.max_num_batched_tokens) * BLOCK_SIZE)
        recurrent_state = RecurrentStateConfig(num_slots, interval)
        budget_bytes -= (num_slots - 1) * slot_bytes
    # If one whole context does not fit, sliding-window pools give up concurrency for it. Beside full
    # attention they keep half of the memory, unless the requested capacity needs more.
    context_blocks = max(min_blocks, min(max_blocks, limits.max_blocks_per_seq))
    full_attention_bytes = context_blocks * sum(
        group.get_block_bytes(kernels.kv_cache_dtype) for group in groups if group.spec.sliding_window is None
    )
    max_sliding_bytes = max(budget_bytes - full_attention_bytes, budget_bytes // 2)
    num_seqs = limits.max_num_seqs
    while num_seqs > 1 and (
        get_cache_bytes(context_blocks, num_seqs) - full_attention_bytes > max_sliding_bytes
        or get_cache_bytes(min_blocks, num_seqs) > budget_bytes
    ):
        num_seqs //= 2
    capacity_blocks = max(
        min_blocks,
        bisect_right(
            range(1, max_blocks + 1), budget_bytes, key=lambda blocks: get_cache_bytes(blocks, num_seqs)
        ),
    )
    return KVCacheConfig(
        get_pool_sizes(capacity_blocks, num_seqs), windows, capacity_blocks * BLOCK_SIZE, recurrent_state
    )


def split_free_memory(
    checkpoints: Sequence[Checkpoint], kernels: KernelBackend, limits: BatchLimits, free_bytes: int
) -> list[int]:
    """Each model's `free_bytes`: its weights and step, and a part of the rest that holds as many tokens."""
    configs = [checkpoint.config for checkpoint in checkpoints]
    fixed_sizes = [
        checkpoint.weight_bytes(kernels) + _estimate_step_bytes(checkpoint.config, kernels, limits)
        for checkpoint in checkpoints
    ]
    if (cache_bytes := free_bytes - sum(fixed_sizes)) < 0:
        raise LoadError(
            f"Out of memory: the model and draft_model need {' and '.join(map(_format_gib, fixed_sizes))} "
            f"without their KV caches, but {_format_gib(max(free_bytes, 0))} is free."
        )
    block_sizes = [
        sum(group.get_block_bytes(kernels.kv_cache_dtype) for group in get_kv_cache_groups(config))
        for config in configs
    ]
    return [
        fixed_bytes + cache_bytes * block_bytes // sum(block_sizes)
        for fixed_bytes, block_bytes in zip(fixed_sizes, block_sizes, strict=True)
    ]


def _estimate_step_bytes(config: ModelConfig, kernels: KernelBackend, limits: BatchLimits) -> int:
    """An upper bound on one layer's activations, the logits with the sampler's copy, and the RoPE tables."""
    architecture, width = build_architecture(config), get_max_activation_width(config)
    num_floats = 4 * limits.max_num_batched_tokens * (config.hidden_size + width)
    num_floats += 2 * limits.max_num_logits * config.vocab_size
    rotary_widths = (
        int(rotary.head_dim * rotary.settings.partial_rotary_factor)
        for rotary in set(architecture.find_modules(RotaryEmbedding))
    )
    num_floats += limits.max_blocks_per_seq * BLOCK_SIZE * sum(rotary_widths)
    if kernels.device.type == "cuda":
        shapes = (spec.attention_shape for spec in architecture.group_attention_layers())
        num_floats += SPLIT_ATTENTION_ROWS * max(shape.num_heads * shape.head_dim for shape in shapes)
        if any(architecture.find_modules(GatedDeltaNet)):  # replayed tokens have activations too
            num_floats += MAX_STATE_LAG * limits.max_num_seqs * width
    # A sequence cannot run without one slot of recurrent state.
    return 4 * num_floats + get_state_slot_bytes(config, kernels.recurrent_input_dtype)


def _format_gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:,.2f} GiB"
