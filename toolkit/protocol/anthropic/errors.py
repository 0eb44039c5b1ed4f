"""Error bodies in Anthropic's shape."""

from toolkit.engine.context_length import ContextLengthError
from toolkit.protocol.errors import Json, build_error_body

ERROR_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def build_anthropic_error_body(error: BaseException) -> tuple[int, Json]:
    """Returns the HTTP status and the response body."""
    status, body = build_error_body(error)
    message = body["error"]["message"]
    if isinstance(error, ContextLengthError):  # clients match this wording, and read its numbers
        # The output needs one token, so a prompt that fills the context is too long as well.
        message = f"prompt is too long: {error.num_prompt_tokens} tokens > {error.max_model_len - 1} maximum"
    error_type = ERROR_TYPE_BY_STATUS.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return status, {"type": "error", "error": {"type": error_type, "message": message}}
