"""Parses a streamed or unstreamed response of any OpenAI-compatible server into one structure."""

import json
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, Field, ValidationError, model_validator

from toolkit.client.errors import MalformedResponseError
from toolkit.client.sse import DONE, iter_event_data, iter_lines

CONTROL_TOKEN_PATTERN = re.compile(r"|<.+>|\[.+\]")


class ResponseModel(BaseModel):
    """Ignores unknown fields, and treats a null field as absent."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        return {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else fields


class LogprobEntry(ResponseModel):
    token: str = ""
    logprob: float | None = None
    byte_values: list[Annotated[int, Field(ge=0, le=255)]] | None = Field(None, alias="bytes")
    top_logprobs: list["LogprobEntry"] = []

    @property
    def token_bytes(self) -> bytes:
        return self.token.encode(errors="replace") if self.byte_values is None else bytes(self.byte_values)

    @property
    def is_control_like(self) -> bool:
        """Servers report EOS with no bytes, or with the bytes of its literal text."""
        return CONTROL_TOKEN_PATTERN.fullmatch(self.token_bytes.decode(errors="replace")) is not None


class Logprobs(ResponseModel):
    content: list[LogprobEntry] = []
    token_logprobs: list[float | None] = []


class FunctionCall(ResponseModel):
    name: str = ""
    arguments: str = ""


class ToolCall(ResponseModel):
    function: FunctionCall = FunctionCall()


class Delta(ResponseModel):
    content: str = ""
    reasoning: str = Field(default="", validation_alias=AliasChoices("reasoning", "reasoning_content"))
    tool_calls: list[ToolCall] = []


class Choice(ResponseModel):
    """A choice of one stream chunk, or of an unstreamed response."""

    delta: Delta = Field(Delta(), validation_alias=AliasChoices("delta", "message"))
    completion_text: str = Field("", alias="text")
    logprobs: Logprobs = Logprobs()
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        return self.delta.content or self.completion_text


class Usage(ResponseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    total_tokens: int = 0


class CompletionChunk(ResponseModel):
    choices: list[Choice]
    usage: Usage | None = None


@dataclass
class ServerResponse:
    status: int  # an error event sets the HTTP status that it corresponds to
    error: str = ""
    document: Any = None  # the parsed JSON of a response that is not a completion
    chunks: list[Choice] = field(default_factory=list)  # the first choice of each event, or of the body
    usage: Usage | None = None

    @classmethod
    def parse_body(cls, status: int, body: str, *, is_completion: bool = True) -> Self:
        """Parse SSE or JSON, whatever the content type. A malformed chunk raises `MalformedResponseError`.

        >>> ServerResponse.parse_body(200, 'data: {"choices": [{"delta": {"content": "Hi"}}]}').text
        'Hi'
        """
        response = cls(status)
        if status != 200:
            response.error = get_error_message(parse_json(body, default=body))
        elif is_completion:
            response._parse_chunks(body)
        else:
            response.document = parse_json(body)
        return response

    def _parse_chunks(self, body: str) -> None:
        events = list(iter_event_data(iter_lines([body.removeprefix("\ufeff")])))
        for data in events or [body]:
            if data == DONE:
                return
            document = parse_json(data)
            if isinstance(document, dict) and document.get("error"):
                self.status, self.error = _get_error_status(document["error"]), get_error_message(document)
                return
            try:
                chunk = CompletionChunk.model_validate(document)
            except ValidationError:
                raise MalformedResponseError(data) from None
            self.chunks += chunk.choices[:1]
            self.usage = chunk.usage or self.usage

    @property
    def text(self) -> str:
        return "".join(chunk.text for chunk in self.chunks)

    @property
    def chunk_texts(self) -> list[str]:
        return [chunk.text for chunk in self.chunks if chunk.text]

    @property
    def reasoning(self) -> str:
        return "".join(chunk.delta.reasoning for chunk in self.chunks)

    @property
    def tool_arguments(self) -> str:
        return "".join(call.function.arguments for chunk in self.chunks for call in chunk.delta.tool_calls)

    @property
    def has_tool_call(self) -> bool:
        return any(chunk.delta.tool_calls for chunk in self.chunks)

    @property
    def logprob_entries(self) -> list[LogprobEntry]:
        return [entry for chunk in self.chunks for entry in chunk.logprobs.content]

    @property
    def finish_reason(self) -> str | None:
        return next((chunk.finish_reason for chunk in reversed(self.chunks) if chunk.finish_reason), None)


def parse_json(text: str, default: Any = None) -> Any:
    """Return the JSON value of `text`, or `default` if it is invalid or nested too deeply.

    >>> parse_json("[1", default="invalid")
    'invalid'
    """
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return default


def get_error_message(document: Any) -> str:
    for key in ("error", "message"):
        if isinstance(document, dict):
            document = document.get(key, document)
    return " ".join(str(document).split())


def _get_error_status(error: Any) -> int:
    details = error if isinstance(error, dict) else {}
    if isinstance(details.get("code"), int) and details["code"] >= 400:
        return details["code"]
    return 400 if details.get("type") == "invalid_request_error" else 500
