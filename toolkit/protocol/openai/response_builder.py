"""The response structure that chat completions and completions share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence

from toolkit.output.records import Chunk
from toolkit.protocol.errors import Json, build_error_body
from toolkit.protocol.generation import ResponseBuilder, Usage, encode_event
from toolkit.protocol.openai.logprobs import build_prompt_logprobs, format_token_id, get_token_name
from toolkit.protocol.openai.request_fields import OpenAIRequest


class ChoiceBuilder(ABC):
    """Converts one choice's chunks, in order. A non-streaming choice is a single chunk."""

    def __init__(self, body: OpenAIRequest, prompt_ids: list[int]) -> None:
        self.body, self.prompt_ids = body, prompt_ids
        self.num_output_tokens = 0
        self.format_token = format_token_id if body.return_tokens_as_token_ids else get_token_name
        self.is_first_chunk = True

    def build_choice(self, chunk: Chunk) -> Json:
        choice = {"index": chunk.index, **self.build_content(chunk), "finish_reason": None}
        if chunk.finish_reason not in (None, "invalid"):  # an invalid output is followed by an error instead
            choice |= {"finish_reason": chunk.finish_reason, "stop_reason": chunk.stop_reason}
        if self.body.return_token_ids:
            choice["token_ids"] = chunk.token_ids
            if self.is_first_chunk:
                choice["prompt_token_ids"] = self.prompt_ids
        if self.body.prompt_logprobs is not None and chunk.prompt_tokens is not None:
            choice["prompt_logprobs"] = build_prompt_logprobs(chunk.prompt_tokens)
        self.is_first_chunk = False
        self.num_output_tokens += len(chunk.tokens)
        return choice

    @abstractmethod
    def build_content(self, chunk: Chunk) -> Json:
        """The fields of a choice that depend on the endpoint."""


class OpenAIResponseBuilder(ResponseBuilder):
    def __init__(
        self,
        body: OpenAIRequest,
        choice_builders: Sequence[ChoiceBuilder],
        *,
        id_prefix: str,
        object_type: str,
        model_name: str,
    ) -> None:
        self.body, self._choice_builders = body, choice_builders
        self._metadata = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": object_type,
            "created": int(time.time()),
            "model": model_name,
        }

    def build_response(self, choices: Sequence[Chunk], usage: Usage) -> Json:
        return self.build_payload(choices) | {"usage": _build_usage(usage)}

    def encode_stream_start(self) -> bytes:
        return b""

    def encode_chunk(self, chunk: Chunk) -> bytes:
        payload = self.build_payload([chunk])
        if self.body.stream_options.continuous_usage_stats:  # as in vLLM, the counts of this choice alone
            choice = self._choice_builders[chunk.index]
            payload["usage"] = _build_usage(Usage(len(choice.prompt_ids), choice.num_output_tokens))
        return encode_event(payload)

    def encode_stream_end(self, usage: Usage) -> bytes:
        usage_event = b""
        if self.body.stream_options.include_usage:
            usage_event = encode_event(self._metadata | {"choices": [], "usage": _build_usage(usage)})
        return usage_event + b"data: [DONE]\n\n"

    def encode_stream_error(self, error: BaseException) -> bytes:
        return encode_event(build_error_body(error)[1])

    def build_payload(self, chunks: Sequence[Chunk]) -> Json:
        """A response without its usage, or the data of a stream event."""
        choices = [self._choice_builders[chunk.index].build_choice(chunk) for chunk in chunks]
        return self._metadata | {"choices": choices}


def _build_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.num_prompt_tokens,
        "completion_tokens": usage.num_output_tokens,
        "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
    }
