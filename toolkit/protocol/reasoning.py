"""Applies a request's reasoning effort through the controls that the model has."""

from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from toolkit.errors import RequestError
from toolkit.protocol.errors import ApiError, Json
from toolkit.protocol.generation import GenerationRequest

if TYPE_CHECKING:
    from toolkit.tokens import Tokenizer

# For a chat template without effort levels. Higher efforts have no limit.
THINKING_BUDGET_BY_EFFORT = {"minimal": 256, "low": 1024, "medium": 8192}


def apply_reasoning_settings(
    request: GenerationRequest, tokenizer: "Tokenizer", reasoning_parser: str = "auto"
) -> GenerationRequest:
    """The request with its reasoning settings as engine options. `reasoning_parser` is the default parser."""
    options: Json = {"reasoning_parser": reasoning_parser} | request.options
    effort = request.reasoning_effort
    is_enabled = request.enable_reasoning
    if is_enabled is None and effort is not None:
        is_enabled = effort != "none"
    if is_enabled is None:
        return replace(request, options=options)

    settings: Json = {"enable_thinking": is_enabled}
    if _accepts_template_setting(tokenizer, "thinking", is_enabled):  # DeepSeek's and Kimi's name for it
        settings["thinking"] = is_enabled
    budget = THINKING_BUDGET_BY_EFFORT.get(effort or "")
    if effort and _accepts_template_setting(tokenizer, "reasoning_effort", effort):
        settings["reasoning_effort"], budget = effort, None
    if not is_enabled:
        budget = 0  # some templates always open a reasoning block

    template_kwargs = options.get("chat_template_kwargs", {})
    for name, value in settings.items():
        if template_kwargs.get(name, value) != value:
            message = f"chat_template_kwargs.{name} conflicts with the request's reasoning settings."
            raise ApiError(400, message, "invalid_value", "chat_template_kwargs")
    options["chat_template_kwargs"] = template_kwargs | settings
    if options["reasoning_parser"] != "none":  # without a parser, nothing delimits the reasoning
        options.setdefault("thinking_budget", budget)
    return replace(request, options=options)


@lru_cache(maxsize=64)
def _accepts_template_setting(tokenizer: "Tokenizer", name: str, value: Any) -> bool:
    try:
        tokenizer.encode_chat("Hi", **{name: value})
    except RequestError:
        return False
    return True
