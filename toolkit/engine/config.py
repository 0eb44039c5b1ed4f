"""The engine's settings, shared by the constructor, the command line and batch jobs. Imports no torch."""

from __future__ import annotations

from argparse import BooleanOptionalAction
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict

from toolkit.errors import LoadError, suggest_name

if TYPE_CHECKING:
    from os import PathLike

    import torch

    from toolkit.engine.overrides import Seams
    from toolkit.models import Checkpoint
    from toolkit.tokens.loading import TokenizerSource

BACKENDS = ("auto", "triton", "cpu", "torch", "transformers")
KV_CACHE_DTYPES = ("auto", "fp8")
_FILE_FORMATS = ("auto", "hf", "mistral")


def _describe_flag(flag: str, help: str, **argparse_settings: Any) -> dict[str, Any]:
    """A field's command-line flag. The flag is a literal, so that renaming the field keeps it."""
    return {"flag": flag, "argparse": {"help": help, **argparse_settings}}


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """The settings of an `Engine`, which takes these fields as keyword arguments.

    Attributes:
        backend: "auto" selects "triton" with a CUDA GPU, and "cpu" without one. It selects "torch", the slow
            reference implementation, on GPUs before Ampere or without Triton, on Windows, and on x86 without
            AVX2. It selects "transformers" for an architecture that the others lack.
        dtype: "bfloat16", "float16" or "float32", for the weights and the KV cache. "auto" is the
            checkpoint's dtype.
        quantization: "int8" quantizes the weights as they load, on the CPU.
        revision: A hub model's branch, tag or commit hash. None means `main`.
        tokenizer: A tokenizer to use instead of the model's own, in any form that `load_tokenizer` accepts.
        tokenizer_mode: "hf" or "mistral" selects the tokenizer of a repository that has both.
        checkpoint_format: "hf" or "mistral" selects the weights of a repository that has both.
        max_model_len: The maximum number of tokens in a prompt and its reply together. None means the model's
            context length, or the KV cache's capacity if that is less.
        kv_cache_tokens: The KV cache's capacity. None means a quarter of the free memory on a CPU, or what
            `gpu_memory_utilization` leaves on a GPU, up to `max_running` full contexts. CPU memory is
            committed only as it is used.
        gpu_memory_utilization: The fraction of GPU memory to use. On a CPU, set `kv_cache_tokens` instead.
        max_running: The maximum number of sequences in one step; the others wait. None means 64, or 256 on a
            GPU. This is vLLM's `max_num_seqs`.
        max_step_tokens: The maximum number of tokens in one step; longer prompts get chunked prefill. None
            means 512, or 4,096 on a GPU. This is vLLM's `max_num_batched_tokens`.
        kv_cache_dtype: "fp8" halves the KV cache's memory, on the "triton" backend. "auto" means `dtype`.
        fp8_activations: Whether to quantize an FP8 checkpoint's activations, on a GPU with FP8 tensor cores.
        batch_invariant: Whether to make logits bitwise independent of the batch on the "triton" backend. They
            always are on "cpu". The other backends reject True.
        drafts: Whether to use speculative decoding, which changes only the speed.
        draft_model: A hub id or directory of a smaller model with the same vocabulary, which proposes tokens
            for speculative decoding. It runs only where its measured speed and acceptance rate pay.
        seams: `Seams` that replace components of the engine.
        progress: Whether to show progress bars.

    Example:
        engine = tk.Engine("HuggingFaceTB/SmolLM2-135M-Instruct", max_model_len=2048)
        assert engine.engine_config == tk.EngineConfig(max_model_len=2048)
    """

    revision: str | None = field(
        default=None,
        metadata=_describe_flag("--revision", "a hub model's branch, tag or commit hash; default: main"),
    )
    backend: str = field(
        default="auto",
        metadata=_describe_flag(
            "--backend",
            "default: triton with a GPU, else cpu; transformers for an architecture that they lack",
            choices=BACKENDS,
        ),
    )
    dtype: str | torch.dtype = field(
        default="auto",
        metadata=_describe_flag("--dtype", "bfloat16, float16 or float32; default: the checkpoint's"),
    )
    quantization: str | None = field(
        default=None,
        metadata=_describe_flag("--quantization", "weight quantization, on the CPU", choices=["int8"]),
    )
    tokenizer: TokenizerSource | None = field(
        default=None, metadata=_describe_flag("--tokenizer", "a tokenizer other than the model's own")
    )
    tokenizer_mode: str = field(
        default="auto",
        metadata=_describe_flag(
            "--tokenizer-mode", "which of a model's tokenizers to use", choices=_FILE_FORMATS
        ),
    )
    checkpoint_format: str = field(
        default="auto",
        metadata=_describe_flag(
            "--checkpoint-format", "which of a model's formats to load", choices=_FILE_FORMATS
        ),
    )
    max_model_len: int | None = field(
        default=None,
        metadata=_describe_flag(
            "--max-model-len", "prompt plus output tokens; default: as many as fit", type=int
        ),
    )
    gpu_memory_utilization: float = field(
        default=0.9,
        metadata=_describe_flag(
            "--gpu-memory-utilization", "the fraction of GPU memory to use; default: 0.9", type=float
        ),
    )
    kv_cache_tokens: int | None = field(
        default=None,
        metadata=_describe_flag(
            "--kv-cache-tokens", "the KV cache's capacity; default: from the free memory", type=int
        ),
    )
    # vLLM's max_num_seqs and max_num_batched_tokens
    max_running: int | None = field(
        default=None,
        metadata=_describe_flag(
            "--max-running", "sequences in one step; default: 64, or 256 on a GPU", type=int
        ),
    )
    max_step_tokens: int | None = field(
        default=None,
        metadata=_describe_flag(
            "--max-step-tokens", "tokens in one step; default: 512, or 4096 on a GPU", type=int
        ),
    )
    kv_cache_dtype: Literal["auto", "fp8"] = field(
        default="auto",
        metadata=_describe_flag(
            "--kv-cache-dtype", "fp8 halves the KV cache, on a GPU; default: dtype", choices=KV_CACHE_DTYPES
        ),
    )
    fp8_activations: bool = field(
        default=True,
        metadata=_describe_flag(
            "--fp8-activations",
            "quantize an FP8 checkpoint's activations, on a GPU with FP8 tensor cores; default: on",
            action=BooleanOptionalAction,
        ),
    )
    batch_invariant: bool = field(
        default=False,
        metadata=_describe_flag(
            "--batch-invariant",
            "make logits bitwise independent of the batch, as they always are with the cpu backend",
            action="store_true",
            default=None,
        ),
    )
    drafts: bool = True
    draft_model: str | PathLike[str] | Checkpoint | None = field(
        default=None,
        metadata=_describe_flag(
            "--draft-model", "a smaller model with the same vocabulary, for speculative decoding"
        ),
    )
    seams: Seams | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        for name in ("max_model_len", "kv_cache_tokens", "max_running", "max_step_tokens"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and value > 0):
                raise LoadError(f"{name} must be a positive integer, not {value!r}.")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise LoadError(
                f"gpu_memory_utilization must be above 0 and at most 1, not {self.gpu_memory_utilization}."
            )
        if self.backend not in BACKENDS:
            raise LoadError(f"There is no backend {self.backend!r}; choose one of {', '.join(BACKENDS)}.")
        if self.kv_cache_dtype not in KV_CACHE_DTYPES:
            raise LoadError(f"kv_cache_dtype must be 'auto' or 'fp8', not {self.kv_cache_dtype!r}.")
        for name in ("fp8_activations", "batch_invariant"):
            if not isinstance(value := getattr(self, name), bool):
                raise LoadError(f"{name} must be True or False, not {value!r}.")
        if self.draft_model is not None and not self.drafts:
            raise LoadError("draft_model has no effect with drafts=False; remove one of them.")
        if self.max_model_len and self.kv_cache_tokens and self.kv_cache_tokens < self.max_model_len:
            raise LoadError(
                f"kv_cache_tokens ({self.kv_cache_tokens:,}) is less than "
                f"max_model_len ({self.max_model_len:,})."
            )

    @classmethod
    def from_kwargs(cls, kwargs: Mapping[str, Any]) -> Self:
        names = [setting.name for setting in fields(cls)]
        for name in kwargs.keys() - names:
            raise LoadError(f"There is no engine setting named {name!r}.{suggest_name(name, names)}")
        return cls(**kwargs)

    def to_kwargs(self) -> dict[str, Any]:
        return {setting.name: getattr(self, setting.name) for setting in fields(self)}


class EngineKwargs(TypedDict, total=False):
    """The fields of `EngineConfig` as keyword arguments."""

    revision: str | None
    backend: str
    dtype: str | torch.dtype
    quantization: str | None
    tokenizer: TokenizerSource | None
    tokenizer_mode: str
    checkpoint_format: str
    max_model_len: int | None
    gpu_memory_utilization: float
    kv_cache_tokens: int | None
    max_running: int | None
    max_step_tokens: int | None
    kv_cache_dtype: Literal["auto", "fp8"]
    fp8_activations: bool
    batch_invariant: bool
    drafts: bool
    draft_model: str | PathLike[str] | Checkpoint | None
    seams: Seams | None
    progress: bool
