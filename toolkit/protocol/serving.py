"""Runs a GenerationRequest on an engine, and passes its chunks to the API's ResponseBuilder.

serving_request = prepare_request(engine, parse_request(url, fields))
serving_request.submit(on_output)  # gets an error, or chunks until `choice_count` have a finish_reason
response = serving_request.build_response(chunks)
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from toolkit.engine.context_length import ContextLengthError
from toolkit.output.records import Chunk, join_chunks
from toolkit.protocol.errors import ApiError, Json
from toolkit.protocol.generation import GenerationRequest, ResponseContext, Usage
from toolkit.protocol.model_names import resolve_model_name
from toolkit.protocol.reasoning import apply_reasoning_settings

if TYPE_CHECKING:
    from toolkit.engine.cache_scope import CacheScope
    from toolkit.engine.engine import Engine
    from toolkit.engine.request import Request
    from toolkit.engine.request_handle import OutputCallback, RequestHandle


class ServingRequest:
    """One engine request for each prompt. Choice `i` is sequence `i % n` of prompt `i // n`."""

    def __init__(
        self, engine: "Engine", request: GenerationRequest, model_name: str, engine_requests: list["Request"]
    ) -> None:
        self.generation_request, self.engine_requests = request, engine_requests
        self.stream = request.stream
        self.choice_count = sum(engine_request.options.n for engine_request in engine_requests)
        self.response_builder = request.create_response_builder(
            ResponseContext(model_name, engine_requests, engine.tokenizer)
        )
        self._engine = engine
        self._handles: list[RequestHandle] = []
        self._num_output_tokens = 0
        self._on_choice_finished: Callable[[Chunk], None] | None = None
        self._sent_chunks: list[list[Chunk]] = [[] for _ in range(self.choice_count)]

    @property
    def usage(self) -> Usage:
        num_prompt_tokens = sum(len(request.prompt_ids) for request in self.engine_requests)
        num_cached_tokens = sum(handle.sequences[0].num_cached_prompt_tokens or 0 for handle in self._handles)
        return Usage(num_prompt_tokens, self._num_output_tokens, num_cached_tokens)

    def set_cache_scope(
        self, scope: "CacheScope", on_choice_finished: Callable[[Chunk], None] | None
    ) -> None:
        """Call before `submit`. Without it, the request shares the prefix cache as the Python API does."""
        self.engine_requests = [replace(request, cache_scope=scope) for request in self.engine_requests]
        self._on_choice_finished = on_choice_finished

    def submit(self, on_output: "OutputCallback") -> None:
        """`on_output` runs on the engine's threads, also concurrently. Chunks have their choice index."""
        for prompt_index, request in enumerate(self.engine_requests):
            offset = prompt_index * request.options.n
            callback = _offset_chunk_indices(on_output, offset) if offset else on_output
            self._handles.append(self._engine.submit(request, callback, stream=self.stream))

    def cancel(self) -> None:
        for handle in self._handles:
            handle.cancel()

    def build_response(self, chunks: Iterable[Chunk]) -> Json:
        """The body of a non-streaming response, from all its chunks."""
        chunks_by_choice: list[list[Chunk]] = [[] for _ in range(self.choice_count)]
        for chunk in chunks:
            raise_if_invalid(chunk)
            chunks_by_choice[chunk.index].append(chunk)
        choices = list(map(join_chunks, chunks_by_choice))
        for choice in choices:
            self._record_chunk(choice)
        return self.response_builder.build_response(choices, self.usage)

    def encode_chunk(self, chunk: Chunk) -> bytes:
        """The server-sent events for one chunk of a streaming response."""
        self._record_chunk(chunk)
        return self.response_builder.encode_chunk(chunk)

    def _record_chunk(self, chunk: Chunk) -> None:
        self._num_output_tokens += len(chunk.tokens)
        if self._on_choice_finished:
            self._sent_chunks[chunk.index].append(Chunk(chunk.text, tool_calls=chunk.tool_calls))
            if chunk.finish_reason:
                self._on_choice_finished(join_chunks(self._sent_chunks[chunk.index]))


def _offset_chunk_indices(on_output: "OutputCallback", offset: int) -> "OutputCallback":
    return lambda output: on_output(
        replace(output, index=offset + output.index) if isinstance(output, Chunk) else output
    )


def raise_if_invalid(chunk: Chunk) -> None:
    if chunk.finish_reason == "invalid":
        raise ApiError(422, chunk.error or "The output violates its constraint.", "invalid_reply")


def prepare_request(
    engine: "Engine",
    request: GenerationRequest,
    *,
    served_names: Sequence[str] = (),
    reasoning_parser: str = "auto",
) -> ServingRequest:
    """Tokenize the prompts and compile the grammar, in the caller's thread.

    `served_names` defaults to the engine's name. `reasoning_parser` applies unless the request sets one.
    """
    model_name = resolve_model_name(request.model, served_names or [engine.name])
    request = apply_reasoning_settings(request, engine.tokenizer, reasoning_parser)
    try:
        engine_requests = _prepare_prompts(engine, request, request.options)
    except ContextLengthError as error:
        remaining_tokens = error.max_model_len - error.num_prompt_tokens
        if not request.clamp_max_tokens or remaining_tokens < 1:
            raise
        # With -1, a max_tokens that fills the context would truncate the prompt to a single token.
        max_tokens = None if request.options.get("truncate_prompt_tokens") == -1 else remaining_tokens
        engine_requests = _prepare_prompts(engine, request, request.options | {"max_tokens": max_tokens})
    return ServingRequest(engine, request, model_name, engine_requests)


def _prepare_prompts(engine: "Engine", request: GenerationRequest, options: Json) -> list["Request"]:
    if request.messages is not None:
        return [engine.prepare_chat(request.messages, **options)]
    return [engine.prepare(prompt, **options) for prompt in request.prompts]
