"""Fits a prompt and its output into the context: truncation, the output's length limit, and the error."""

from toolkit.engine.options import Options
from toolkit.errors import RequestError


class ContextLengthError(RequestError):
    """A prompt and its `max_tokens` exceed `max_model_len`.

    Attributes:
        num_prompt_tokens: The prompt's length. It is a lower bound if the text was too long to tokenize.
        max_tokens: The request's `max_tokens`.
        max_model_len: The engine's `max_model_len`.
    """

    def __init__(
        self, message: str, num_prompt_tokens: int = 0, max_tokens: int = 0, max_model_len: int = 0
    ) -> None:
        super().__init__(message)
        self.num_prompt_tokens, self.max_tokens = num_prompt_tokens, max_tokens
        self.max_model_len = max_model_len


def truncate_prompt(ids: list[int], options: Options, max_model_len: int) -> list[int]:
    """The last `truncate_prompt_tokens` ids. With -1, as many as leave room for the output."""
    length = options.truncate_prompt_tokens
    if length is None:
        return ids
    if length == -1:
        output_length = max(options.min_tokens, 1) if options.max_tokens is None else options.max_tokens
        length = max(max_model_len - output_length, 1)
    return ids[-length:]


def get_max_tokens(prompt_length: int, options: Options, max_model_len: int) -> int:
    if prompt_length == 0:
        raise RequestError("The prompt is empty.")
    remaining_tokens = max_model_len - prompt_length
    max_tokens = max(remaining_tokens, 1) if options.max_tokens is None else options.max_tokens
    if max_tokens > remaining_tokens:
        raise ContextLengthError(
            f"The prompt is too long: its length ({prompt_length:,}) plus max_tokens ({max_tokens:,}) "
            f"exceeds the context of {max_model_len:,} tokens (max_model_len).",
            prompt_length,
            max_tokens,
            max_model_len,
        )
    if options.min_tokens > max_tokens:
        raise RequestError(f"min_tokens ({options.min_tokens}) exceeds max_tokens ({max_tokens}).")
    return max_tokens
