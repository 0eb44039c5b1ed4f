"""An engine's lifetime and its prepared requests. `Engine` adds the methods that generate in one call."""

import copy
import weakref
from collections.abc import Iterable, Iterator
from contextlib import closing, nullcontext
from functools import partial
from os import PathLike
from typing import Any, Self, Unpack, cast, overload

import torch
from torch.utils.hooks import RemovableHandle
from tqdm import tqdm

from toolkit.engine.config import EngineConfig, EngineKwargs
from toolkit.engine.core import EngineStats, ForwardHook
from toolkit.engine.engine_thread import EngineThread
from toolkit.engine.input_processor import InputProcessor, Messages, Prompt
from toolkit.engine.loading import create_engine_core, get_eos_ids, load_model_and_tokenizer
from toolkit.engine.options import OptionKwargs
from toolkit.engine.overrides import DEFAULT_SEAMS, Seams
from toolkit.engine.request import Request
from toolkit.engine.request_handle import OutputCallback, RequestHandle
from toolkit.engine.submission import iter_chunks, submit_request
from toolkit.models import Checkpoint
from toolkit.output.records import Chunk, Reply, join_chunks

Replies = Reply | list[Reply]  # a list if `n` is above 1


class BaseEngine:
    """It prepares requests on the caller's thread, and submits them to an EngineThread."""

    def __init__(
        self, model: str | PathLike[str] | Checkpoint | torch.nn.Module, **settings: Unpack[EngineKwargs]
    ) -> None:
        config = self.engine_config = EngineConfig.from_kwargs(settings)
        loaded = load_model_and_tokenizer(model, config)
        checkpoint, executor = loaded.checkpoint, loaded.executor
        self.backend, self.tokenizer, self.progress = loaded.backend, loaded.tokenizer, config.progress
        # The model's architecture: a ModelConfig, or on the transformers backend a TransformersModelConfig.
        self.config: Any = checkpoint.config
        self.name = checkpoint.source
        self.revision = checkpoint.revision  # the commit hash; None for a directory
        self.kernels, self.max_model_len = executor.kernels, executor.max_model_len
        self.table = self.tokenizer.table.pad_to_width(executor.vocab_size)
        self.core = create_engine_core(loaded, self.table, config)
        self._create_input_processor = partial(
            InputProcessor,
            self.tokenizer,
            self.table,
            get_eos_ids(self.tokenizer, checkpoint),
            checkpoint.sampling_defaults,
            self.max_model_len,
            executor.num_hidden_states,
        )
        self._input_processor = self._create_input_processor(config.seams or DEFAULT_SEAMS)
        self._thread = EngineThread(self.core)
        weakref.finalize(self, self._thread.close)
        self._original: BaseEngine | None = None

    @overload
    def prepare_chat(self, messages: Messages, **options: Unpack[OptionKwargs]) -> Request[Reply]: ...
    @overload
    def prepare_chat(
        self, messages: Messages, *, n: int | None, **options: Unpack[OptionKwargs]
    ) -> Request[Replies]: ...
    def prepare_chat(
        self, messages: Messages, *, n: int | None = None, **options: Unpack[OptionKwargs]
    ) -> Request[Replies]:
        """Validate, tokenize and compile a chat, for `run`, `chunks` or `submit`.

        Example:
            prompt_length = len(engine.prepare_chat("Hello").prompt_ids)
        """
        return self._input_processor.process_chat(messages, {"n": n, **options})

    @overload
    def prepare(self, prompt: Prompt, **options: Unpack[OptionKwargs]) -> Request[Reply]: ...
    @overload
    def prepare(
        self, prompt: Prompt, *, n: int | None, **options: Unpack[OptionKwargs]
    ) -> Request[Replies]: ...
    def prepare(
        self, prompt: Prompt, *, n: int | None = None, **options: Unpack[OptionKwargs]
    ) -> Request[Replies]:
        """Validate, tokenize and compile a raw prompt, for `run`, `chunks` or `submit`.

        Example:
            request = engine.prepare("The year is ", regex=r"\\d{4}")
        """
        return self._input_processor.process_prompt(prompt, {"n": n, **options})

    def run[Result](self, requests: Iterable[Request[Result]]) -> list[Result]:
        """Run prepared requests, each with its own options, and return their replies in order.

        A request that was prepared for another vocabulary or a longer context is rejected.

        Example:
            engine.run([engine.prepare("One,", max_tokens=2), engine.prepare_chat("Hello", max_tokens=4)])
        """
        requests = list(requests)
        for request in requests:
            self._input_processor.check_runnable(request)
        final_chunks: list[list[Chunk]] = [[] for _ in requests]
        bar = None  # even a disabled tqdm takes a process-wide lock, which KeyboardInterrupt could leave held
        if self.progress and len(requests) > 1:
            # Sequences finish in bursts, so only the mean rate predicts the remaining time.
            total = sum(request.options.n for request in requests)
            bar = tqdm(total=total, unit="reply", delay=1, leave=False, smoothing=0)
        # Enough to keep the steps full, but few enough to bound memory and to let other callers in.
        max_in_flight = 2 * self.core.scheduler.limits.max_num_seqs
        chunks = iter_chunks(self._thread, requests, False, max_in_flight)
        with nullcontext() if bar is None else bar, closing(chunks):
            for request_index, chunk in chunks:
                final_chunks[request_index].append(chunk)
                if bar is not None:
                    bar.update()
        return list(map(assemble_replies, requests, final_chunks))

    def chunks(self, request: Request) -> Iterator[Chunk]:
        """Stream the reply to a prepared request.

        Example:
            texts = [chunk.text for chunk in engine.chunks(engine.prepare("One, two,", max_tokens=4))]
        """
        self._input_processor.check_runnable(request)
        with closing(iter_chunks(self._thread, [request], is_streamed=True, max_in_flight=1)) as chunks:
            for _, chunk in chunks:
                yield chunk

    def submit(self, request: Request, deliver: OutputCallback, *, stream: bool = False) -> RequestHandle:
        """Start a prepared request and return at once.

        `deliver` receives each chunk, or an error that ends the whole request. It is called on the engine's
        threads, and must not block.

        Example:
            handle = engine.submit(engine.prepare_chat("Tell a story."), print, stream=True)
            handle.cancel()
        """
        self._input_processor.check_runnable(request)
        return submit_request(self._thread, request, deliver, stream)

    def register_forward_hook(self, hook: ForwardHook) -> RemovableHandle:
        """Call `hook(scheduler_output, logits)` on the engine's thread after every forward pass.

        Logits that it returns replace the model's, which is how tests script a model. An exception fails
        the step's requests. The result has `remove()`, and is a context manager.

        Example:
            with engine.register_forward_hook(lambda step, logits: -logits):
                engine.generate("The least likely token is", temperature=0, max_tokens=1)
        """
        handle = RemovableHandle(self.core.forward_hooks)
        self.core.forward_hooks[handle.id] = hook
        return handle

    def stats(self) -> EngineStats:
        """Return the current queue lengths, free KV cache blocks and token counts.

        Example:
            engine.stats().generated_tokens
        """
        return self.core.get_stats()

    @property
    def seams(self) -> Seams:
        """The `Seams` that this engine uses."""
        return self._input_processor.seams

    @property
    def failure(self) -> BaseException | None:
        """The exception that crashed the engine's thread, if any."""
        return self._thread.failure

    @property
    def closed(self) -> bool:
        """Whether the engine rejects requests, after `close` or a crash."""
        return self._thread.is_closed

    def with_seams(self, seams: Seams) -> Self:
        """Return an engine that shares this one's weights and scheduler, and uses the hooks in `seams`.

        Example:
            from toolkit.faults.streaming import fixed_count
            faulty = engine.with_seams(tk.Seams(hold_back=fixed_count))
        """
        engine = copy.copy(self)
        engine._input_processor = self._create_input_processor(seams)
        engine._original = self  # whose finalizer would otherwise close the shared thread
        return engine

    def close(self) -> None:
        """End all requests with an error, and free the model's memory. Leaving a `with` block calls it."""
        self._thread.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Engine({self.name!r}, backend={self.backend!r}, max_model_len={self.max_model_len})"


def assemble_replies[Result](request: Request[Result], final_chunks: Iterable[Chunk]) -> Result:
    """From the one chunk of each unstreamed sequence."""
    replies = [join_chunks([chunk]) for chunk in sorted(final_chunks, key=lambda chunk: chunk.index)]
    for reply in replies:
        reply.prompt_ids = request.prompt_ids
    return cast(Result, replies if replies[1:] else replies[0])
