"""The internal request that every API translates to, and the two classes that an API implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic_core import to_json

from toolkit.output.records import Chunk
from toolkit.protocol.errors import Json
from toolkit.protocol.parsing import RequestModel

if TYPE_CHECKING:
    from toolkit.engine.request import Request
    from toolkit.tokens import Tokenizer

ScopeName = str | int | None  # some clients send a numeric user id
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Usage(NamedTuple):
    num_prompt_tokens: int
    num_output_tokens: int
    num_cached_tokens: int = 0  # of the prompt, found in the prefix cache


class ResponseContext(NamedTuple):
    """What a response needs beyond its request body and the engine's chunks."""

    model_name: str
    engine_requests: Sequence["Request"]  # one for each prompt
    tokenizer: "Tokenizer"


class ResponseBuilder(ABC):
    """Builds one request's response: by `build_response`, or for a stream by the `encode_` methods."""

    @abstractmethod
    def build_response(self, choices: Sequence[Chunk], usage: Usage) -> Json:
        """`choices` has each choice's whole output as one chunk, in order."""

    @abstractmethod
    def encode_stream_start(self) -> bytes: ...

    @abstractmethod
    def encode_chunk(self, chunk: Chunk) -> bytes: ...

    @abstractmethod
    def encode_stream_end(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def encode_stream_error(self, error: BaseException) -> bytes:
        """Sent instead of the stream's end."""


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """A validated request in the engine's terms: a chat if it has `messages`, else raw `prompts`."""

    model: str | None
    messages: Sequence[Any] | None = None
    prompts: Sequence[str | list[int]] = ()
    options: Json  # keywords of `Engine.chat` or `Engine.generate`
    # What these two mean depends on the model; `reasoning.apply_reasoning_settings` makes options of them.
    reasoning_effort: ReasoningEffort | None = None
    enable_reasoning: bool | None = None  # None: follow `reasoning_effort`, or else the model's default
    clamp_max_tokens: bool = False  # lower max_tokens to the rest of the context, and do not reject it
    stream: bool
    cache_scope_names: tuple[ScopeName, ...]
    create_response_builder: Callable[[ResponseContext], ResponseBuilder]


class GenerationBody(RequestModel):
    """The request body of a generation endpoint."""

    @abstractmethod
    def to_generation_request(self) -> GenerationRequest:
        """Raises ApiError if fields conflict."""


class CacheScopeFields(RequestModel):
    cache_salt: ScopeName = None
    prompt_cache_key: ScopeName = None
    safety_identifier: ScopeName = None
    user: ScopeName = None

    @property
    def cache_scope_names(self) -> tuple[ScopeName, ...]:
        return self.cache_salt, self.prompt_cache_key, self.safety_identifier, self.user


def encode_named_event(event_type: str, /, **fields: Any) -> bytes:
    """A server-sent event whose name is also the `type` of its data."""
    return f"event: {event_type}\n".encode() + encode_event({"type": event_type, **fields})


def encode_event(data: Json) -> bytes:
    """One server-sent event."""
    # ASCII, since some clients parse a stream with `str.splitlines`, which splits at U+0085 and U+2028.
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"
