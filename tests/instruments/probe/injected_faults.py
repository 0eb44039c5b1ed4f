"""Injected faults for each check, as the field reports describe them, and valid server variations."""

import itertools
import json
import time
from collections import defaultdict

from tests.instruments.probe.proxy import ProxyResponse, build_error

FAULTS = defaultdict(list)
VALID_VARIATIONS = []
CONSTRAINT_FIELDS = ("guided_choice", "structured_outputs", "grammar", "response_format")


def injects_fault(*checks):
    def register(fault):
        for check in checks:
            FAULTS[check].append(fault)
        return fault

    return register


def register_variation(handler):
    VALID_VARIATIONS.append(handler)
    return handler


def mutates_response(mutate):
    """Turn `mutate(body, response)` into a fault that modifies successful upstream responses."""

    def apply_fault(body, forward):
        response = forward(body)
        if response.status == 200:
            mutate(body, response)
        return response

    apply_fault.__name__ = mutate.__name__
    return apply_fault


def omit_fields(body, *names):
    return {name: value for name, value in body.items() if name not in names}


def get_schema_text(body):
    return json.dumps(body.get("response_format", {}))


def respond_with_text(text, body, forward, finish_reason="stop"):
    response = forward(
        omit_fields(body, *CONSTRAINT_FIELDS, "logit_bias", "stream") | {"guided_choice": [text]}
    )
    response.choices[0] |= {"finish_reason": finish_reason, "message": {"content": text}}
    return response


def replace_chunk_texts(response, parts):
    for message, part in itertools.zip_longest(response.messages, parts, fillvalue=""):
        message["content"] = part


@injects_fault("forced-text")
@mutates_response
def shift_token_table(body, response):
    if any(name in body for name in CONSTRAINT_FIELDS):
        response.messages[0]["content"] = "Video"


@injects_fault("forced-text")
@mutates_response
def shift_token_table_at_high_ids(body, response):
    for message in response.messages:
        message["content"] = message["content"].replace("positive", "Video")


@injects_fault("constraint-ignored")
def ignore_deprecated_field(body, forward):
    return forward(omit_fields(body, "guided_choice"))


@injects_fault("constraint-ignored")
def ignore_response_format(body, forward):
    return forward(omit_fields(body, "response_format"))


@injects_fault("keyword-ignored")
def ignore_unique_items(body, forward):
    return forward(json.loads(json.dumps(body).replace(', "uniqueItems": true', "")))


@injects_fault("required-key")
def omit_undeclared_required_key(body, forward):
    return respond_with_text("{}", body, forward) if '["k"]' in get_schema_text(body) else forward(body)


@injects_fault("non-ascii-enum")
def decode_schema_as_latin_1(body, forward):
    return forward(json.loads(json.dumps(body, ensure_ascii=False).encode().decode("latin-1")))


@injects_fault("endless-whitespace")
def allow_unbounded_whitespace(body, forward):
    if "logit_bias" not in body:
        return forward(body)
    return respond_with_text("{" + " " * (body["max_tokens"] - 1), body, forward, "length")


@injects_fault("bounded-string")
def allow_unescaped_tabs(body, forward):
    return (
        respond_with_text('"\t\t\t\t"', body, forward)
        if "maxLength" in get_schema_text(body)
        else forward(body)
    )


@injects_fault("control-in-string")
def allow_secondary_eos_in_string(body, forward):
    return respond_with_text('"', body, forward) if "logit_bias" in body else forward(body)


@injects_fault("control-in-string")
@mutates_response
def allow_control_tokens_in_string(body, response):
    if "logit_bias" in body:
        response.choices[0] |= {"finish_reason": "length", "message": {"content": '"'}}
        response.logprob_entries[-1] |= {"token": "<|im_start|>", "bytes": list(b"<|im_start|>")}


@injects_fault("jump-forward")
@mutates_response
def drop_logprobs_of_forced_tokens(body, response):
    if response.logprob_entries:
        del response.choices[0]["logprobs"]["content"][:2]


@injects_fault("bad-schema")
def disconnect_on_invalid_schema(body, forward):
    return ProxyResponse(None, []) if "strnig" in get_schema_text(body) else forward(body)


@injects_fault("split-characters")
@mutates_response
def decode_tokens_separately(body, response):
    for message in response.messages if response.stream else []:
        message["content"] = message.get("content", "").replace("🦊", "\ufffd" * 3)


@injects_fault("invalid-bytes")
def raise_in_stream_detokenizer(body, forward):
    response = forward(body)
    if response.stream and "\\ufffd" in json.dumps(response.documents):
        response.documents[-1] = {"error": {"message": "Invalid prefix encountered", "code": 500}}
    return response


@injects_fault("prompt-inside-character")
@mutates_response
def repeat_prompt(body, response):
    if isinstance(body.get("prompt"), list):
        response.choices[0]["text"] = "Zanzibar quokka " + response.choices[0]["text"]


@injects_fault("leading-space")
@mutates_response
def strip_leading_space(body, response):
    if "prompt" in body:
        response.choices[0]["text"] = response.choices[0]["text"].lstrip()


@injects_fault("usage-counts")
@mutates_response
def count_chunks_as_tokens(body, response):
    if response.stream and (usage := response.documents[-1].get("usage")):
        usage |= {"completion_tokens": 2, "total_tokens": usage["prompt_tokens"] + 2}


@injects_fault("whole-tokens", "chunk-logprobs", "think-tags")
def hold_back_fixed_length(body, forward):
    response = forward(body)
    if response.stream and body.get("stop"):
        parts = [message.get("content", "") for message in response.messages]
        hold_back, text = len(body["stop"][0]) - 1, "".join(parts)
        offsets = [
            0,
            *(max(0, end - hold_back) for end in itertools.accumulate(map(len, parts[:-1]))),
            len(text),
        ]
        replace_chunk_texts(response, [text[start:end] for start, end in itertools.pairwise(offsets)])
    return response


@injects_fault("stop-across-tokens")
@mutates_response
def leak_stop_prefix(body, response):
    if response.stream and body.get("stop"):
        response.messages[-1]["content"] = (
            response.messages[-1].get("content", "") + body["stop"][0].split()[0]
        )


@injects_fault("stop-across-tokens")
@mutates_response
def drop_held_back_text(body, response):
    if response.stream and body.get("stop"):
        replace_chunk_texts(
            response, [message.get("content", "").replace("harbour", "") for message in response.messages]
        )


@injects_fault("stop-inside-token")
def match_stop_only_at_token_ends(body, forward):
    return forward(omit_fields(body, "stop"))


@injects_fault("control-logprobs")
def raise_key_error_at_eos(body, forward):
    return build_error(500, "KeyError: 2") if body.get("top_logprobs") else forward(body)


@injects_fault("control-logprobs")
@mutates_response
def mislabel_eos_token(body, response):
    if response.logprob_entries:
        last = response.logprob_entries[-1]
        for entry in [last, *last["top_logprobs"][:1]]:
            entry |= {"token": "Hello", "bytes": list(b"Hello")}


@injects_fault("control-logprobs")
@mutates_response
def report_placeholder_eos_logprob(body, response):
    for entry in response.logprob_entries[-1:]:
        entry |= {"logprob": -9999, "top_logprobs": []}


@injects_fault("logprob-bytes")
@mutates_response
def encode_bytes_from_decoded_text(body, response):
    for entry in response.logprob_entries:
        entry["bytes"] = list(bytes(entry["bytes"]).decode(errors="replace").encode())


@injects_fault("finite-logprobs")
@mutates_response
def report_infinite_logprobs(body, response):
    for entry in response.logprob_entries:
        entry["top_logprobs"][-1]["logprob"] = float("-inf")


@injects_fault("echo-logprobs")
def ignore_echo(body, forward):
    return forward(omit_fields(body, "echo"))


@injects_fault("stop-in-reasoning")
@mutates_response
def stop_reasoning_only_when_streaming(body, response):
    if response.stream and body.get("stop"):
        del response.documents[2:]


@injects_fault("json-in-reasoning")
@mutates_response
def return_content_as_reasoning(body, response):
    for message in response.messages if "response_format" in body else []:
        message["reasoning_content"] = message.pop("content", "")


@injects_fault("json-after-reasoning")
@mutates_response
def duplicate_opening_brace(body, response):
    if "response_format" in body and "chat_template_kwargs" not in body:
        response.messages[0]["content"] = "{" + response.messages[0]["content"]


@injects_fault("tool-stream")
@mutates_response
def drop_last_brace(body, response):
    functions = [call["function"] for message in response.messages for call in message.get("tool_calls", [])]
    if response.stream:
        last = [function for function in functions if function["arguments"]][-1]
        last["arguments"] = last["arguments"][:-1]


@injects_fault("tool-logprobs")
@mutates_response
def drop_streamed_logprobs(body, response):
    for choice in response.choices if response.stream else []:
        choice["logprobs"] = None


@injects_fault("tools-with-format")
def mask_tool_call_with_response_format(body, forward):
    return forward(body | {"tool_choice": "none"} if "response_format" in body else body)


def rewrite_arguments(body, response, convert):
    """Applies `convert` to each argument of an unstreamed, complete call."""
    for message in [] if response.stream else response.messages:
        for call in message.get("tool_calls", []):
            arguments = json.loads(call["function"]["arguments"])
            call["function"]["arguments"] = json.dumps({k: convert(v) for k, v in arguments.items()})


@injects_fault("tool-types")
@mutates_response
def guess_argument_types(body, response):
    rewrite_arguments(body, response, lambda value: int(value) if str(value).isdigit() else value)


@injects_fault("tool-types")
@mutates_response
def return_every_argument_as_string(body, response):
    rewrite_arguments(body, response, lambda value: value if isinstance(value, str) else json.dumps(value))


@injects_fault("tool-whitespace")
@mutates_response
def strip_arguments(body, response):
    rewrite_arguments(body, response, lambda value: value.strip() if isinstance(value, str) else value)


@injects_fault("tool-whitespace")
@mutates_response
def drop_whitespace_deltas(body, response):
    for message in response.messages if response.stream else []:
        for call in message.get("tool_calls", []):
            call["function"]["arguments"] = call["function"]["arguments"].replace(" ", "")


@injects_fault("tool-order")
def enforce_schema_order(body, forward):
    """A response format has the schema's order, so its output stands for the arguments."""
    response = forward(body)
    if "tools" in body and "logit_bias" in body:
        schema = body["tools"][0]["function"]["parameters"]
        ordered = forward(omit_fields(body, "tools", "tool_choice") | {"guided_json": schema})
        response.messages[0]["tool_calls"][0]["function"]["arguments"] = ordered.messages[0]["content"]
    return response


@injects_fault("history")
def parse_history_arguments_strictly(body, forward):
    try:
        for message in body.get("messages", []):
            for call in message.get("tool_calls", []):
                json.loads(call["function"]["arguments"])
    except ValueError as error:
        return build_error(400, str(error))
    return forward(body)


@injects_fault("history")
def reject_null_content(body, forward):
    has_null = any(message["content"] is None for message in body.get("messages", []))
    return build_error(400, "content must be a string") if has_null else forward(body)


@injects_fault("history")
def reject_empty_content(body, forward):
    has_empty = any(message["content"] == "" for message in body.get("messages", []))
    return build_error(400, "Assistant message must have content") if has_empty else forward(body)


@injects_fault("user-text")
@mutates_response
def encode_literals_as_control_tokens(body, response):
    if "messages" in body:
        response.documents[0]["usage"]["prompt_tokens"] = 30 + body["messages"][0]["content"].count(
            "<|im_start|>"
        )


@injects_fault("double-bos")
@mutates_response
def duplicate_bos(body, response):
    if tokens := response.documents[0].get("tokens"):
        tokens.insert(0, tokens[0])


IN_FLIGHT_REQUESTS = []


@injects_fault("batch-dependence")
def share_rng_between_requests(body, forward):
    IN_FLIGHT_REQUESTS.append(body)
    if "seed" in body:
        time.sleep(0.3)  # long enough for the concurrent requests to arrive
        body = body | {"seed": body["seed"] + 100 * (len(IN_FLIGHT_REQUESTS) - 1)}
        time.sleep(0.3)
    response = forward(body)
    IN_FLIGHT_REQUESTS.pop()
    return response


@register_variation
def reject_extension_fields(body, forward):
    extension_fields = {
        "guided_choice",
        "structured_outputs",
        "grammar",
        "chat_template_kwargs",
        "add_special_tokens",
        "content",
    }
    return build_error(400, "Unknown parameter") if extension_fields & set(body) else forward(body)


@register_variation
def ignore_unknown_fields(body, forward):
    return forward(omit_fields(body, "guided_choice", "structured_outputs"))


@register_variation
def reject_constraints(body, forward):
    return build_error(400, "No constraints") if set(CONSTRAINT_FIELDS) & set(body) else forward(body)


@register_variation
def omit_logprobs(body, forward):
    return (
        build_error(400, "No echo")
        if "echo" in body
        else forward(omit_fields(body, "logprobs", "top_logprobs"))
    )


@register_variation
@mutates_response
def report_eos_literal_bytes(body, response):
    for entry in response.logprob_entries:
        for candidate in [entry, *entry["top_logprobs"]]:
            candidate["bytes"] = candidate["bytes"] or list(candidate["token"].encode())


@register_variation
def ignore_seed(body, forward):
    return forward(omit_fields(body, "seed"))


@register_variation
def always_reason_and_ignore_unknown_fields(body, forward):
    response = ignore_unknown_fields(body, forward)
    if response.status == 200 and "messages" in body and body.get("max_tokens") == 8 and len(body) == 5:
        response.choices[0] |= {
            "finish_reason": "length",
            "message": {"role": "assistant", "reasoning": "Let me see"},
        }
    return response


@register_variation
def return_frequent_429(body, forward):
    return build_error(429, "Slow down") if body.get("stream") or body.get("logprobs") else forward(body)
