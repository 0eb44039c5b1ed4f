"""Maps every exception to an HTTP status and an error body in OpenAI's shape."""

import asyncio
from typing import Any

from toolkit.engine.context_length import ContextLengthError
from toolkit.errors import RequestError, TokenglassError, log_failure

Json = dict[str, Any]


class ApiError(TokenglassError):
    """An error with its HTTP status, and the `code` and `param` of its error body."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def build_error_body(error: BaseException) -> tuple[int, Json]:
    """Returns the HTTP status and the response body. Logs an error that the request did not cause."""
    if not isinstance(error, ApiError):
        error = _convert_to_api_error(error)
    error_type = "server_error" if error.status >= 500 else "invalid_request_error"
    # A message may quote the request, and a lone surrogate cannot be encoded as UTF-8.
    message = str(error).encode(errors="backslashreplace").decode()
    return error.status, {
        "error": {"message": message, "type": error_type, "param": error.param, "code": error.code}
    }


def _convert_to_api_error(error: BaseException) -> ApiError:
    if isinstance(error, ContextLengthError):  # clients match OpenAI's code, or its first sentence
        message = f"This model's maximum context length is {error.max_model_len} tokens. {error}"
        return ApiError(400, message, "context_length_exceeded")
    if isinstance(error, RequestError):
        return ApiError(400, str(error))
    if isinstance(error, asyncio.CancelledError):
        return ApiError(503, "The server shut down before this request finished.", "shutting_down")
    log_failure("A request failed", error.__cause__ or error)
    if isinstance(error, TokenglassError):
        return ApiError(500, str(error))
    return ApiError(500, f"The server raised an unexpected {type(error).__name__}.")
