"""Selects a model's backend, loads the model on it, and connects the stages of an `EngineCore`."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from toolkit.engine import hardware
from toolkit.engine.config import EngineConfig
from toolkit.engine.core import EngineCore
from toolkit.engine.draft_loading import name_draft_model_in_errors, open_draft_model
from toolkit.engine.draft_model import DraftModel
from toolkit.engine.kv_cache_config import compute_kv_cache_config, split_free_memory
from toolkit.engine.kv_cache_manager import KVCacheManager, get_num_blocks
from toolkit.engine.model_drafter import ModelDrafter
from toolkit.engine.model_executor import ModelExecutor, get_batch_limits, get_device_defaults
from toolkit.engine.model_runner import ModelRunner
from toolkit.engine.sampler import Sampler
from toolkit.engine.scheduler import Scheduler
from toolkit.engine.spec_decode import DraftProposer
from toolkit.engine.step_cost import get_max_gpu_draft_batch_size
from toolkit.engine.structured_output import StructuredOutputManager
from toolkit.errors import LoadError
from toolkit.hub import HubError
from toolkit.models import Checkpoint, UnsupportedModelError
from toolkit.models.sources import open_model
from toolkit.models.weight_shapes import estimate_step_weight_bytes
from toolkit.tokens import Tokenizer
from toolkit.tokens.table import TokenTable
from toolkit_kernels.interface import KernelBackend

if TYPE_CHECKING:
    from toolkit.models.transformers_adapter.checkpoint import TransformersCheckpoint


@dataclass(frozen=True)
class LoadedModel:
    backend: str
    checkpoint: "Checkpoint | TransformersCheckpoint"
    tokenizer: Tokenizer
    executor: ModelExecutor
    draft_executor: ModelExecutor | None = None
    draft_weight_ratio: float = 0  # the draft model's weights over the model's


def load_model_and_tokenizer(model: Any, config: EngineConfig) -> LoadedModel:
    """The "auto" backend is transformers for a loaded model, and for one that the native backends lack."""
    if config.backend == "transformers" or (config.backend == "auto" and isinstance(model, torch.nn.Module)):
        return _load_with_transformers(model, config)
    if isinstance(model, torch.nn.Module):
        raise LoadError(f"A loaded model runs on the transformers backend, not on {config.backend!r}.")
    try:
        checkpoint, tokenizer = open_model(
            model,
            revision=config.revision,
            checkpoint_format=config.checkpoint_format,
            tokenizer=config.tokenizer,
            tokenizer_mode=config.tokenizer_mode,
        )
    except UnsupportedModelError as native_error:
        if config.backend != "auto":
            raise UnsupportedModelError(f'{native_error} Try backend="transformers".') from None
        try:
            return _load_with_transformers(model, config)
        except HubError:
            raise
        except LoadError as error:
            raise LoadError(f"{error} The native backends cannot load it either: {native_error}") from error
    _check_tokenizer(tokenizer, checkpoint, checkpoint.config.vocab_size)
    backend = hardware.select_backend(config.backend)
    return _load_native_model(checkpoint, tokenizer, backend, config)


def get_eos_ids(tokenizer: Tokenizer, checkpoint: "Checkpoint | TransformersCheckpoint") -> tuple[int, ...]:
    return tuple(dict.fromkeys([*tokenizer.eos_ids, *checkpoint.eos_ids]))


def create_engine_core(loaded: LoadedModel, table: TokenTable, config: EngineConfig) -> EngineCore:
    executor = loaded.executor
    use_eager_bitmask = loaded.backend == "triton" or (
        loaded.backend == "transformers" and executor.kernels.device.type == "cuda"
    )
    structured_output = StructuredOutputManager(
        table, executor.limits.max_num_logits, use_eager_bitmask, has_lazy_logits=loaded.backend == "cpu"
    )
    uses_drafts = config.drafts and executor.supports_drafts
    weight_read_cost_tokens = (
        get_device_defaults(executor.kernels).weight_read_cost_tokens if uses_drafts else 0
    )
    drafter = None
    if loaded.draft_executor:
        drafter = ModelDrafter(DraftModel(loaded.draft_executor, table), loaded.draft_weight_ratio)
    max_draft_batch_size = None
    if isinstance(loaded.checkpoint, Checkpoint) and executor.kernels.device.type == "cuda":
        step_bytes = estimate_step_weight_bytes(loaded.checkpoint.config, executor.kernels)
        max_draft_batch_size = get_max_gpu_draft_batch_size(step_bytes)
    proposer = DraftProposer(
        loaded.tokenizer, table, structured_output, weight_read_cost_tokens, drafter, max_draft_batch_size
    )
    scheduler = Scheduler(executor.kv_cache_manager, executor.limits, proposer.propose_drafts)
    return EngineCore(scheduler, proposer, executor.runner, structured_output, Sampler(executor.kernels))


def _load_native_model(
    checkpoint: Checkpoint, tokenizer: Tokenizer, backend: str, config: EngineConfig
) -> LoadedModel:
    draft = None if config.draft_model is None else open_draft_model(config.draft_model, tokenizer, config)
    dtype = checkpoint.config.dtype if config.dtype == "auto" else config.dtype
    kernels = hardware.create_kernels(backend, dtype, config)
    free_bytes = hardware.get_free_memory(kernels.device, config.gpu_memory_utilization)
    if draft is None:
        executor = _load_native_executor(checkpoint, kernels, config, free_bytes)
        return LoadedModel(backend, checkpoint, tokenizer, executor)
    limits, _ = get_batch_limits(checkpoint.config.max_positions, kernels, config)
    free_bytes, draft_free_bytes = split_free_memory([checkpoint, draft], kernels, limits, free_bytes)
    executor = _load_native_executor(checkpoint, kernels, config, free_bytes)
    # The Triton backend is tuned for one model. On a CPU, a second thread pool would compete for the cores.
    draft_kernels = hardware.create_kernels(backend, dtype, config) if backend == "triton" else kernels
    max_model_len = min(config.max_model_len or executor.max_model_len, draft.config.max_positions)
    draft_config = replace(config, max_model_len=max_model_len if config.max_model_len else None)
    with name_draft_model_in_errors():
        draft_executor = _load_native_executor(
            draft, draft_kernels, draft_config, draft_free_bytes, max_model_len
        )
    weight_ratio = draft.weight_bytes(kernels) / checkpoint.weight_bytes(kernels)
    return LoadedModel(backend, checkpoint, tokenizer, executor, draft_executor, weight_ratio)


def _load_native_executor(
    checkpoint: Checkpoint,
    kernels: KernelBackend,
    config: EngineConfig,
    free_bytes: int,
    max_positions: int | None = None,
) -> ModelExecutor:
    model_config = checkpoint.config
    limits, max_model_len = get_batch_limits(max_positions or model_config.max_positions, kernels, config)
    kv_cache = compute_kv_cache_config(checkpoint, kernels, limits, config, free_bytes)
    max_model_len = min(max_model_len, kv_cache.max_sequence_length)
    limits = replace(
        limits,
        max_blocks_per_seq=get_num_blocks(max_model_len),
        num_kv_cache_groups=len(kv_cache.num_blocks),
        has_recurrent_state=kv_cache.num_state_slots > 0,
    )
    return ModelExecutor(
        runner=ModelRunner(
            checkpoint, kernels, limits, kv_cache.num_blocks, config.progress, kv_cache.num_state_slots
        ),
        kernels=kernels,
        kv_cache_manager=KVCacheManager(
            kv_cache.num_blocks,
            kv_cache.sliding_windows,
            recurrent_state=kv_cache.recurrent_state,
            device_defaults=get_device_defaults(kernels),
        ),
        limits=limits,
        max_model_len=max_model_len,
        vocab_size=model_config.vocab_size,
        num_hidden_states=model_config.layers + 1,
    )


def _load_with_transformers(model: Any, config: EngineConfig) -> LoadedModel:
    if config.draft_model is not None:
        raise LoadError(
            "draft_model needs the cpu, triton or torch backend, but this model runs on transformers."
        )
    # Deferred: importing the library takes seconds.
    from toolkit.engine.transformers_loading import load_transformers_executor, open_transformers_model

    checkpoint, tokenizer = open_transformers_model(model, config)
    if not checkpoint.is_adapter:  # an adapter may add tokens
        _check_tokenizer(tokenizer, checkpoint, checkpoint.config.vocab_size)
    executor = load_transformers_executor(checkpoint, config)
    _check_tokenizer(tokenizer, checkpoint, executor.vocab_size)
    checkpoint = replace(checkpoint, config=replace(checkpoint.config, vocab_size=executor.vocab_size))
    return LoadedModel("transformers", checkpoint, tokenizer, executor)


def _check_tokenizer(
    tokenizer: Tokenizer, checkpoint: "Checkpoint | TransformersCheckpoint", vocab_size: int
) -> None:
    if tokenizer.lossy:
        raise LoadError(f"The tokenizer {tokenizer.name} is lossy, so it cannot be used to generate.")
    if len(tokenizer) > vocab_size:
        raise LoadError(
            f"The tokenizer has {len(tokenizer):,} ids, but the model's vocab_size is {vocab_size:,}."
        )
    eos_ids = get_eos_ids(tokenizer, checkpoint)
    if not eos_ids or max(eos_ids) >= vocab_size:
        raise LoadError(
            "Neither the tokenizer nor the model's configuration names a usable end-of-sequence id."
        )
