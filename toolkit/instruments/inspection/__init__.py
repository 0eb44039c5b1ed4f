"""Cross-check one captured response of an OpenAI-compatible server."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from os import PathLike
from typing import Any

from toolkit.errors import RequestError
from toolkit.instruments.input_limits import MAX_JSON_FILE_BYTES, check_text_size, read_input_file
from toolkit.instruments.inspection.capture import read_capture
from toolkit.instruments.inspection.context import ChoiceContext
from toolkit.instruments.inspection.report import InspectedChoice, ResponseInspection
from toolkit.instruments.inspection.request import CapturedRequest, parse_request
from toolkit.instruments.inspection.request_checks import check_calls, check_constraint, check_ending
from toolkit.instruments.inspection.response import build_response
from toolkit.instruments.inspection.response_checks import check_prompt, check_transport, check_usage
from toolkit.instruments.inspection.text_checks import check_characters, check_lost_calls, check_markers
from toolkit.instruments.inspection.token_checks import check_logprobs, check_tokens
from toolkit.instruments.trace_common import validate_token_ids
from toolkit.tokens.loading import TokenizerSource, load_tokenizer

# In the order of their faults in a report: causes precede their symptoms.
_CHOICE_CHECKS = (
    check_lost_calls, check_markers, check_characters, check_tokens, check_ending, check_calls,
    check_constraint, check_logprobs,
)  # fmt: skip


def inspect_response(
    file: str | PathLike[str] | Mapping[str, Any],
    tokenizer: TokenizerSource | None = None,
    request: str | PathLike[str] | Mapping[str, Any] | None = None,
) -> ResponseInspection:
    """Find the faults that one chat or completion response shows, and name their likely causes.

    Args:
        file: The path of an SSE capture or a JSON response, the captured text itself, or a parsed response.
        tokenizer: The server's tokenizer, to decode the response's token ids.
        request: The request's body, in the same forms. It supplies the constraint, tools and stop strings.

    Returns:
        A report with the `faults`, the first one's `cause`, the joined `choices`, and `notes`.

    Example:
        >>> import toolkit as tk
        >>> choice = {"message": {"content": "Hi<|im_end|>"}, "finish_reason": "stop"}
        >>> tk.inspect_response({"choices": [choice]}).finding
        'The text contains the marker `<|im_end|>`.'
    """
    response = build_response(read_capture(_read_text(file, "file")))
    captured_request = None if request is None else _load_request(request)
    loaded_tokenizer = None if tokenizer is None else load_tokenizer(tokenizer)
    faults, choices, notes = list(check_transport(response)), [], list[str]()
    for output in response.outputs:
        check_text_size([output.text, output.reasoning], "The response's text")
        if loaded_tokenizer:
            validate_token_ids(output.token_ids, loaded_tokenizer.table)
        context = ChoiceContext(output, captured_request, loaded_tokenizer, notes)
        faults += [
            replace(fault, choice=output.index) for check in _CHOICE_CHECKS for fault in check(context)
        ]
        notes += _describe_skipped_checks(context)
        calls = [(call.name, call.arguments) for call in output.calls]
        tokens = context.sources[0].pieces if context.sources else []
        choices.append(
            InspectedChoice(output.index, output.text, output.reasoning, calls, output.finish_reason, tokens)
        )
    faults += [*check_usage(response, captured_request), *check_prompt(response, loaded_tokenizer)]
    return ResponseInspection(faults, choices, list(dict.fromkeys(notes)))


def _read_text(source: Any, name: str) -> str:
    if isinstance(source, Mapping):
        try:
            return json.dumps(dict(source))
        except (TypeError, ValueError, RecursionError) as error:
            raise RequestError(f"{name} cannot be encoded as JSON: {error}.") from None
    if isinstance(source, str) and ("\n" in source or source.lstrip("\ufeff ").startswith(("{", "data:"))):
        if len(source) > MAX_JSON_FILE_BYTES:
            raise RequestError(f"{name} is larger than the limit of {MAX_JSON_FILE_BYTES // 2**20} MiB.")
        return source
    if not isinstance(source, str | PathLike):
        raise RequestError(f"{name} must be a path, a text or a dict, not {type(source).__name__}.")
    return read_input_file(source, MAX_JSON_FILE_BYTES, newline="")


def _load_request(request: Any) -> CapturedRequest:
    try:
        return parse_request(json.loads(_read_text(request, "request").removeprefix("\ufeff")))
    except (json.JSONDecodeError, RecursionError) as error:
        raise RequestError(f"request is not valid JSON: {error}.") from None


def _describe_skipped_checks(context: ChoiceContext) -> Iterator[str]:
    if context.output.token_ids and context.tokenizer is None:
        yield "Not checked: the token ids, which need the tokenizer."
    elif not context.sources:
        yield "Not checked: the text against its tokens. Request logprobs, or return_token_ids."
    if context.request is None:
        yield "Not checked: the constraint, the tools' schemas and the stop strings, which need the request."
