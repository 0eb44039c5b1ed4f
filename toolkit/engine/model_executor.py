"""What loading a model gives the engine's core, whichever backend runs it."""

from dataclasses import dataclass
from typing import Any

from toolkit.engine import hardware
from toolkit.engine.config import EngineConfig
from toolkit.engine.kv_cache_manager import KVCacheManager, get_num_blocks
from toolkit.errors import LoadError
from toolkit_kernels.interface import BatchLimits, KernelBackend


@dataclass(frozen=True)
class ModelExecutor:
    runner: Any
    kernels: KernelBackend
    kv_cache_manager: KVCacheManager
    limits: BatchLimits
    max_model_len: int  # that the KV cache supports
    vocab_size: int  # the width of the logits
    num_hidden_states: int
    supports_drafts: bool = True


def get_device_defaults(kernels: KernelBackend) -> hardware.DeviceDefaults:
    return hardware.GPU_DEFAULTS if kernels.device.type == "cuda" else hardware.CPU_DEFAULTS


def get_batch_limits(
    max_positions: int, kernels: KernelBackend, config: EngineConfig
) -> tuple[BatchLimits, int]:
    """The limits and the `max_model_len` that the settings ask for. The KV cache may lower the length."""
    max_model_len = config.max_model_len or max_positions
    if max_model_len > max_positions:
        raise LoadError(
            f"max_model_len is {max_model_len:,}, but this model has {max_positions:,} positions."
        )
    defaults = get_device_defaults(kernels)
    max_num_seqs = config.max_running or defaults.max_num_seqs
    limits = BatchLimits(
        max_num_batched_tokens=config.max_step_tokens or defaults.max_num_batched_tokens,
        max_num_seqs=max_num_seqs,
        max_num_logits=2 * max_num_seqs + 16,  # the surplus is for draft tokens and prompt logprobs
        max_blocks_per_seq=get_num_blocks(max_model_len),
    )
    return limits, max_model_len
