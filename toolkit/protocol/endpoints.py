"""The generation endpoints. The server's routes and a batch line's `url` both come from this table."""

from typing import Any

from toolkit.protocol.anthropic.errors import build_anthropic_error_body
from toolkit.protocol.anthropic.messages import MessagesRequest
from toolkit.protocol.errors import ApiError, Json, build_error_body
from toolkit.protocol.generation import GenerationBody, GenerationRequest
from toolkit.protocol.openai.chat import ChatCompletionRequest
from toolkit.protocol.openai.completions import CompletionRequest
from toolkit.protocol.openai.responses import ResponsesRequest

CHAT_URL, COMPLETIONS_URL = "/v1/chat/completions", "/v1/completions"
RESPONSES_URL, MESSAGES_URL = "/v1/responses", "/v1/messages"
COUNT_TOKENS_URL = f"{MESSAGES_URL}/count_tokens"

BODY_CLASS_BY_URL: dict[str, type[GenerationBody]] = {
    CHAT_URL: ChatCompletionRequest,
    COMPLETIONS_URL: CompletionRequest,
    RESPONSES_URL: ResponsesRequest,
    MESSAGES_URL: MessagesRequest,
}


def is_anthropic_url(url: str) -> bool:
    return f"{url}/".startswith(f"{MESSAGES_URL}/")


def build_endpoint_error_body(url: str, error: BaseException) -> tuple[int, Json]:
    """The HTTP status, and the error body in the shape of the API that `url` belongs to."""
    return build_anthropic_error_body(error) if is_anthropic_url(url) else build_error_body(error)


def parse_request(url: str, fields: Any) -> GenerationRequest:
    """Validate and translate a parsed JSON body. Needs no model.

    >>> parse_request("/v1/completions", {"prompt": "Hi", "guided_regex": "a+"}).options["regex"]
    'a+'
    """
    if url not in BODY_CLASS_BY_URL:
        raise ApiError(404, f"The url must be {' or '.join(BODY_CLASS_BY_URL)}.", "unknown_url")
    return BODY_CLASS_BY_URL[url].from_fields(fields).to_generation_request()
