"""Opens a model for the transformers backend, plans its memory and creates its model runner."""

import os
from dataclasses import replace
from typing import Any

import torch

from toolkit import hub
from toolkit.engine import hardware
from toolkit.engine.config import EngineConfig
from toolkit.engine.kv_cache_config import CPU_MEMORY_FRACTION
from toolkit.engine.kv_cache_manager import KVCacheManager, get_num_blocks
from toolkit.engine.model_executor import ModelExecutor, get_batch_limits
from toolkit.engine.sequence import SequenceState
from toolkit.engine.transformers_runner import OwnCacheModelRunner, PagedModelRunner
from toolkit.errors import LoadError, TokenglassError
from toolkit.models.transformers_adapter.checkpoint import (
    TransformersCheckpoint,
    open_transformers_checkpoint,
    wrap_loaded_model,
)
from toolkit.models.transformers_adapter.kernel_attention import create_kernel_factory
from toolkit.models.transformers_adapter.packed_linear import pack_linear_layers
from toolkit.models.transformers_adapter.paged_attention import PagedKVCache, PagedModel
from toolkit.models.transformers_adapter.selection import ExecutionPlan, select_execution_plan
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit_kernels.interface import BLOCK_SIZE, BatchLimits, KernelBackend


class SharedWeightsCacheManager(KVCacheManager):
    """Empties the prefix cache whenever the model's owner may have changed what the model computes.

    A write through `.data`, or a change in a hook's state, leaves no trace. So a prefix is shared only
    between requests that overlap in time, and with the forks that score its continuations.
    """

    def __init__(self, num_blocks: int, model: torch.nn.Module) -> None:
        super().__init__([num_blocks], [None])
        self._model, self._weights_version = model, 0

    def allocate_sequence(self, sequence: SequenceState, token_budget: int) -> bool:
        version = sum(weight._version for weight in self._model.parameters() if not weight.is_inference())
        is_fork = 0 < sequence.fork_length < len(sequence.token_ids)
        if version != self._weights_version or (self.num_free_blocks == self.num_blocks and not is_fork):
            self._weights_version = version
            self.reset_prefix_cache()
        return super().allocate_sequence(sequence, token_budget)


def open_transformers_model(model: Any, config: EngineConfig) -> tuple[TransformersCheckpoint, Tokenizer]:
    _check_settings(config)

    def open_resolved(resolved: hub.ResolvedSource) -> tuple[TransformersCheckpoint, Tokenizer]:
        checkpoint = open_transformers_checkpoint(os.fspath(model), resolved)
        source = config.tokenizer
        return checkpoint, load_tokenizer(
            (checkpoint.snapshot or model) if source is None or source == model else source,
            mode=config.tokenizer_mode,
        )

    if isinstance(model, str | os.PathLike):
        return hub.load_revision(model, config.revision, open_resolved)
    if not isinstance(model, torch.nn.Module):
        raise LoadError(
            f"transformers needs a hub id, a directory or a loaded model, not a {type(model).__name__}."
        )
    checkpoint = wrap_loaded_model(model)
    if config.revision is not None:
        raise LoadError(f"revision={config.revision!r} cannot apply to a model that is already loaded.")
    if (
        config.dtype != "auto"
        and hardware.DTYPES.get(str(config.dtype), config.dtype) != checkpoint.config.dtype
    ):
        raise LoadError(
            f"dtype={config.dtype!r} cannot apply to a model loaded in {checkpoint.config.dtype}."
        )
    if config.tokenizer is not None:
        return checkpoint, load_tokenizer(config.tokenizer, mode=config.tokenizer_mode)
    if not model.name_or_path:
        raise LoadError("This model was not loaded from a hub id or a directory, so it needs tokenizer=.")
    commit = getattr(model.config, "_commit_hash", None)
    return checkpoint, load_tokenizer(checkpoint.source, revision=commit, mode=config.tokenizer_mode)


def load_transformers_executor(checkpoint: TransformersCheckpoint, config: EngineConfig) -> ModelExecutor:
    is_shared = checkpoint.device is not None
    kernels = _create_kernels(checkpoint, config)
    limits, max_model_len = get_batch_limits(checkpoint.config.max_positions, kernels, config)
    weight_bytes = 0 if is_shared else checkpoint.config.num_parameters * kernels.dtype.itemsize
    free_bytes = hardware.get_free_memory(kernels.device, config.gpu_memory_utilization)
    if weight_bytes > free_bytes and not checkpoint.is_quantized:
        raise LoadError(
            f"Out of memory: the weights need {weight_bytes / 2**30:,.2f} GiB, "
            f"but {max(free_bytes, 0) / 2**30:,.2f} GiB is free."
        )
    try:
        model = checkpoint.load_model(kernels.dtype, kernels.device)
        is_packed = not is_shared and 2 * weight_bytes < free_bytes and pack_linear_layers(model, kernels)
        plan = select_execution_plan(model, checkpoint.config.vocab_size)
    except TokenglassError:
        raise
    except Exception as error:  # the first forward pass is where a model rejects a dtype or a config
        raise LoadError(
            f"transformers cannot run this model: {type(error).__name__}: {error!s:.300}"
        ) from error

    num_blocks = _get_num_cache_blocks(plan, kernels, limits, config)
    max_model_len = min(max_model_len, num_blocks * BLOCK_SIZE)
    limits = replace(limits, max_blocks_per_seq=get_num_blocks(max_model_len))
    runner: PagedModelRunner | OwnCacheModelRunner
    if isinstance(plan.model, PagedModel):
        kv_cache = PagedKVCache(num_blocks, create_kernel_factory(kernels, limits) if is_packed else None)
        runner = PagedModelRunner(plan.model, kv_cache, is_packed)
        manager = (
            SharedWeightsCacheManager(num_blocks, model)
            if is_shared
            else KVCacheManager([num_blocks], [None])
        )
    else:
        runner = OwnCacheModelRunner(plan.model, plan.vocab_size, kernels.device, is_packed)
        manager = KVCacheManager([num_blocks], [None], enable_prefix_caching=False)
    return ModelExecutor(
        runner=runner,
        kernels=kernels,
        kv_cache_manager=manager,
        limits=limits,
        max_model_len=max_model_len,
        vocab_size=plan.vocab_size,
        num_hidden_states=plan.num_hidden_states,
        supports_drafts=isinstance(runner, PagedModelRunner),
    )


def _check_settings(config: EngineConfig) -> None:
    defaults = EngineConfig()
    for name in ("quantization", "kv_cache_dtype", "batch_invariant", "fp8_activations"):
        if (value := getattr(config, name)) != getattr(defaults, name):
            raise LoadError(f"The transformers backend does not support {name}={value!r}.")
    if config.checkpoint_format not in ("auto", "hf"):
        raise LoadError(
            f"The transformers backend cannot read checkpoint_format={config.checkpoint_format!r}."
        )


def _create_kernels(checkpoint: TransformersCheckpoint, config: EngineConfig) -> KernelBackend:
    """They sample, so they must be on the model's device."""
    dtype = checkpoint.config.dtype if config.dtype == "auto" else config.dtype
    device = checkpoint.device
    if device is not None and torch.cuda.is_available():
        if device.type == "cpu":
            return hardware.create_kernels("cpu", dtype, config)
        if device.index not in (None, torch.cuda.current_device()):
            raise LoadError(f"The model is on {device}; call torch.cuda.set_device({device.index}) first.")
    return hardware.create_kernels(hardware.select_backend("auto"), dtype, config)


def _get_num_cache_blocks(
    plan: ExecutionPlan, kernels: KernelBackend, limits: BatchLimits, config: EngineConfig
) -> int:
    """From the memory that the loaded weights leave."""
    free_bytes = hardware.get_free_memory(kernels.device, config.gpu_memory_utilization)
    # A batch of the model's own caches is a copy of them.
    free_bytes -= (
        2 * limits.max_num_seqs * plan.bytes_per_sequence + 12 * limits.max_num_logits * plan.vocab_size
    )
    block_bytes = max(plan.bytes_per_token, 1) * BLOCK_SIZE * (1 if isinstance(plan.model, PagedModel) else 3)
    min_blocks = get_num_blocks(config.kv_cache_tokens or config.max_model_len or 1)
    if min_blocks * block_bytes > free_bytes:
        raise LoadError(
            f"Out of memory: a cache of {min_blocks * BLOCK_SIZE:,} tokens does not fit "
            "beside the weights; lower kv_cache_tokens, max_model_len or max_running."
        )
    if config.kv_cache_tokens:
        return min_blocks
    # The activations of an arbitrary architecture are unknown, and a loaded model's owner needs memory too.
    fraction = 0.5 if kernels.device.type == "cuda" else CPU_MEMORY_FRACTION
    max_blocks = limits.max_num_seqs * limits.max_blocks_per_seq
    return max(min_blocks, min(max_blocks, int(free_bytes * fraction) // block_bytes))
