"""POST /v1/completions"""

from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, field_validator

from toolkit.output.records import Chunk
from toolkit.output.utf8 import get_incomplete_bytes
from toolkit.protocol.errors import ApiError, Json
from toolkit.protocol.generation import GenerationRequest, ResponseContext
from toolkit.protocol.limits import MAX_CHOICE_COUNT
from toolkit.protocol.openai.logprobs import TextOffsetTracker, build_completion_logprobs
from toolkit.protocol.openai.request_fields import OpenAIRequest
from toolkit.protocol.openai.response_builder import ChoiceBuilder, OpenAIResponseBuilder
from toolkit.protocol.parsing import TokenIds

if TYPE_CHECKING:
    from toolkit.engine.request import Request
    from toolkit.tokens import Tokenizer


class CompletionRequest(OpenAIRequest):
    prompt: str | TokenIds | list[str] | list[TokenIds] = Field(examples=["Hello"])
    echo: bool = False
    max_tokens: int = Field(16, ge=0)
    # A completion has no reasoning field, so reasoning stays in its text.
    reasoning_parser: Literal["none"] = "none"

    @field_validator("logprobs", mode="before")
    @classmethod
    def _convert_false_to_none(cls, logprobs: Any) -> Any:
        """False disables logprobs in a chat. Coerced to 0, it would request each sampled token's logprob."""
        return None if logprobs is False else logprobs

    @property
    def prompts(self) -> list[Any]:
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if is_batch else [self.prompt]

    def build_options(self) -> Json:
        if (choice_count := len(self.prompts) * self.n) > MAX_CHOICE_COUNT:
            message = f"The number of prompts times n is {choice_count}; the limit is {MAX_CHOICE_COUNT}."
            raise ApiError(400, message, "invalid_value", "prompt")
        options = super().build_options() | {"max_tokens": self.max_tokens, "reasoning_parser": "none"}
        if self.echo and self.logprobs is not None:
            if self.prompt_logprobs not in (None, self.logprobs):
                message = "With echo, prompt_logprobs must equal logprobs."
                raise ApiError(400, message, "invalid_value", "echo")
            options["prompt_logprobs"] = self.logprobs
        return options

    def to_generation_request(self) -> GenerationRequest:
        return GenerationRequest(
            model=self.model,
            prompts=self.prompts,
            options=self.build_options(),
            stream=self.stream,
            cache_scope_names=self.cache_scope_names,
            create_response_builder=partial(CompletionResponseBuilder, self),
        )


class CompletionResponseBuilder(OpenAIResponseBuilder):
    def __init__(self, body: CompletionRequest, context: ResponseContext) -> None:
        choice_builders = [
            CompletionChoiceBuilder(body, request, prompt, context.tokenizer)
            for request, prompt in zip(context.engine_requests, body.prompts, strict=True)
            for _ in range(body.n)
        ]
        super().__init__(
            body,
            choice_builders,
            id_prefix="cmpl",
            object_type="text_completion",
            model_name=context.model_name,
        )


class CompletionChoiceBuilder(ChoiceBuilder):
    def __init__(
        self, body: CompletionRequest, request: "Request", prompt: str | list[int], tokenizer: "Tokenizer"
    ) -> None:
        super().__init__(body, request.prompt_ids)
        partial_character = get_incomplete_bytes(request.table, request.prompt_ids)
        if body.echo and body.truncate_prompt_tokens is not None:
            prompt = request.prompt_ids  # the part that the model saw
        self._is_text_prompt = isinstance(prompt, str)
        self._shows_control_tokens = not body.skip_special_tokens
        if not body.echo:
            self._echo_text = ""
        elif isinstance(prompt, str):
            self._echo_text = prompt
        else:  # a partial UTF-8 character at the end of the prompt belongs to the output
            self._echo_text = tokenizer.decode(prompt)[: -1 if partial_character else None]
        self._offset_tracker = TextOffsetTracker(partial_character, len(self._echo_text))

    def build_content(self, chunk: Chunk) -> Json:
        text = self._echo_text + chunk.text if self.is_first_chunk else chunk.text
        if self.body.logprobs is None:
            return {"text": text, "logprobs": None}
        tokens, offsets = (
            chunk.tokens,
            self._offset_tracker.compute_offsets(
                chunk.tokens, chunk.text, has_control_names=self._shows_control_tokens
            ),
        )
        if self.body.echo and chunk.prompt_tokens:
            prompt_offsets = TextOffsetTracker().compute_offsets(
                chunk.prompt_tokens, self._echo_text, has_control_names=self._is_text_prompt
            )
            tokens, offsets = chunk.prompt_tokens + tokens, prompt_offsets + offsets
        return {"text": text, "logprobs": build_completion_logprobs(tokens, offsets, self.format_token)}
