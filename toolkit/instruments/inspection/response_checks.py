"""Checks of the response as a whole: errors, truncation, usage and the prompt's ids."""

from collections.abc import Iterator

from toolkit.instruments.inspection.report import Fault
from toolkit.instruments.inspection.request import CapturedRequest
from toolkit.instruments.inspection.response import Output, Response
from toolkit.instruments.token_view import truncate_text
from toolkit.tokens import Tokenizer

_CAUSE_BY_ERROR_TEXT = {
    "KeyError": "If logprobs were requested: detokenization skips control tokens, so their ids are missing.",
    "Invalid prefix": "The streaming detokenizer fails on invalid UTF-8.",
}


def check_transport(response: Response) -> Iterator[Fault]:
    capture = response.capture
    for line_number, error in response.errors[:1]:
        subject = f"Line {line_number} is an error event" if capture.is_stream else "The response is an error"
        causes = (cause for text, cause in _CAUSE_BY_ERROR_TEXT.items() if text in error)
        default_cause = "The server rejected the request, or raised an exception; its log has the details."
        yield Fault(
            "error", f"{subject}: {truncate_text(error, 300).rstrip('.')}.", next(causes, default_cause)
        )
        return
    cause = "The connection closed early, through a crash or a proxy's timeout, or the capture is incomplete."
    if (capture.status or 200) >= 400:
        yield Fault(
            "error", f"The response has HTTP status {capture.status}.", "The server or a proxy failed."
        )
    elif capture.transport_error:
        yield Fault("truncated", f"The response is truncated: {capture.transport_error}.", cause)
    elif not response.outputs or any(output.finish_reason is None for output in response.outputs):
        yield Fault("truncated", "The response ends without a finish_reason.", cause)


def _count_listed_tokens(output: Output) -> int:
    """A lower bound: llama.cpp merges the entries of one character, and a chunk has at least one token."""
    has_echo = not output.is_chat and bool(output.entries) and output.entries[0].logprob is None
    if has_echo and not any(chunk.token_ids for chunk in output.chunks):
        return 0
    return len(output.token_ids or output.entries) or sum(bool(chunk.text) for chunk in output.chunks)


def check_usage(response: Response, request: CapturedRequest | None) -> Iterator[Fault]:
    outputs = response.outputs
    if not response.usages or response.errors or not all(output.finish_reason for output in outputs):
        return
    usage, cause = (
        response.usages[-1],
        "Usage is computed from the text, the chunks or one choice, not from all tokens.",
    )
    if usage.total_tokens != usage.prompt_tokens + usage.completion_tokens:
        yield Fault("usage", "usage.total_tokens is not prompt_tokens plus completion_tokens.", cause)
    if len(outputs) == 1 and response.prompt_ids and usage.prompt_tokens != len(response.prompt_ids):
        message = (
            f"usage.prompt_tokens is {usage.prompt_tokens:,}, for {len(response.prompt_ids):,} prompt ids."
        )
        yield Fault("usage", message, "The prompt is tokenized twice, with different settings.")
    # llama.cpp streams one usage for each choice.
    is_per_choice = len(response.usages) == len(outputs)
    reported_count = sum(item.completion_tokens for item in (response.usages if is_per_choice else [usage]))
    listed_count = sum(map(_count_listed_tokens, outputs))
    # A parser may drop the ids of deltas that it withholds. A server may count EOS without listing it.
    is_exact = all(output.is_plain and any(chunk.token_ids for chunk in output.chunks) for output in outputs)
    if listed_count - reported_count > len(outputs) or (
        is_exact and reported_count - listed_count > len(outputs)
    ):
        message = (
            f"usage.completion_tokens is {reported_count:,}, but the response lists {listed_count:,} tokens."
        )
        yield Fault("usage", message, cause)
    if request and request.max_tokens and 0 < request.max_tokens * len(outputs) < reported_count:
        message = f"usage.completion_tokens ({reported_count:,}) exceeds max_tokens ({request.max_tokens:,})."
        yield Fault(
            "ignored-option", message, "The server ignores the limit, or does not apply it to reasoning."
        )


def check_prompt(response: Response, tokenizer: Tokenizer | None) -> Iterator[Fault]:
    first_ids = response.prompt_ids[:2]
    is_chat = any(output.is_chat for output in response.outputs)
    is_repeated = len(first_ids) == 2 and first_ids[0] == first_ids[1]
    if is_repeated and (first_ids[0] == tokenizer.bos_id if tokenizer else is_chat):
        cause = "The chat template or the prompt has BOS, and the encoder adds another."
        yield Fault("double-bos", f"The prompt starts with id {first_ids[0]} twice.", cause)
