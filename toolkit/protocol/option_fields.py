"""The HTTP request fields that set engine options.

Their names are a released format, so they are literals. Types, ranges and defaults come from `Options`.
An option that is not listed here is not accepted over HTTP.
"""

from collections.abc import Iterable
from typing import Any

from pydantic import BaseModel, create_model

from toolkit.engine.options import Options

# HTTP field: field of Options
OPTION_BY_FIELD = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "logit_bias": "logit_bias",
    "bad_words": "bad_words",
    "allowed_token_ids": "allowed_token_ids",
    "seed": "seed",
    "truncate_prompt_tokens": "truncate_prompt_tokens",
    "n": "n",
    "add_special_tokens": "add_special_tokens",
    "skip_special_tokens": "skip_special_tokens",
    "max_tokens": "max_tokens",
    "min_tokens": "min_tokens",
    "stop": "stop",
    "stop_token_ids": "stop_token_ids",
    "include_stop_str_in_output": "include_stop_str_in_output",
    "ignore_eos": "ignore_eos",
    "logprobs": "logprobs",
    "prompt_logprobs": "prompt_logprobs",
    "logprobs_mode": "logprobs_mode",
    "json_schema": "json_schema",
    "choices": "choices",
    "regex": "regex",
    "grammar": "grammar",
    "structural_tag": "structural_tag",
    "strict": "strict",
    "grammar_backend": "grammar_backend",
    "fast_forward": "fast_forward",
    "reasoning_parser": "reasoning_parser",
    "thinking_budget": "thinking_budget",
    "tools": "tools",
    "tool_choice": "tool_choice",
    "parallel_tool_calls": "parallel_tool_calls",
    "chat_template_kwargs": "chat_template_kwargs",
}

# Those that /v1/responses and /v1/messages take. These APIs have their own fields for the rest, or no way to
# report their effect.
SAMPLING_FIELDS = (
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "logit_bias", "bad_words", "allowed_token_ids", "seed", "truncate_prompt_tokens", "min_tokens",
    "stop_token_ids", "ignore_eos", "grammar_backend", "fast_forward", "reasoning_parser", "thinking_budget",
    "chat_template_kwargs",
)  # fmt: skip

ANY_JSON_OBJECT = {"type": "object"}


def _create_fields_model(name: str, fields: Iterable[str]) -> Any:
    infos = {field: Options.model_fields[OPTION_BY_FIELD[field]] for field in fields}
    definitions: dict[str, Any] = {field: (info.annotation, info) for field, info in infos.items()}
    return create_model(name, __config__=Options.model_config, **definitions)


OptionFields: Any = _create_fields_model("OptionFields", OPTION_BY_FIELD)
SamplingFields: Any = _create_fields_model("SamplingFields", SAMPLING_FIELDS)


def read_options(body: BaseModel, fields: Iterable[str]) -> dict[str, Any]:
    """The engine options for those of `fields` that the request sets."""
    return {
        OPTION_BY_FIELD[field]: getattr(body, field) for field in body.model_fields_set.intersection(fields)
    }
