"""Validates, copies and normalises OpenAI-style messages before any chat format receives them."""

import json
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from toolkit.errors import RequestError

Message = dict[str, Any]
Content = str | list[dict[str, Any]]

MAX_NESTING = 200
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
RAW_ARGUMENTS_KEY = "raw_arguments"  # for argument text that is not a JSON object
ROLES = ("system", "user", "assistant", "tool")
_ROLE_BY_NAME = {role: role for role in ROLES} | {"developer": "system"}


@dataclass(frozen=True)
class Chat:
    """Plain JSON values. Each message has a known role, and a string or a list of parts as content.

    `read_chat` turns reasoning, under any of its names, into parts of type "thinking". Only a message
    without reasoning keeps its empty reasoning fields.
    """

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    call_example: str | None = (
        None  # a call in the format's own syntax, for a prompt that describes the tools
    )

    def is_prefill(self, message: Message) -> bool:
        return self.continue_final_message and message is self.messages[-1]

    def check_variable_names(self, known_names: Set[str]) -> None:
        # Clients send enable_thinking to every model, including models without reasoning.
        if unknown_names := self.variables.keys() - known_names - {"enable_thinking"}:
            raise RequestError(f"This model's chat format has no setting named {min(unknown_names)!r}.")


def read_chat(messages: Any, tools: Any, settings: Mapping[str, Any]) -> Chat:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    messages, tools = _copy_json(messages, "messages"), _copy_json(tools, "tools") or None
    if not isinstance(messages, list) or not messages:
        raise RequestError("messages must be a list with at least one message.")
    if tools is not None and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise RequestError("tools must be a list of objects.")
    messages = [_read_message(message, f"messages[{index}]") for index, message in enumerate(messages)]

    variables = _copy_json(settings, "chat_template_kwargs")
    is_continuation = _pop_flag(variables, "continue_final_message", False)
    add_generation_prompt = _pop_flag(variables, "add_generation_prompt", not is_continuation)
    if is_continuation and add_generation_prompt:
        raise RequestError("continue_final_message and add_generation_prompt cannot both be true.")
    if is_continuation and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
        raise RequestError("continue_final_message needs a last message of text from the assistant.")
    return Chat(messages, tools, variables, add_generation_prompt, is_continuation)


def check_text(text: Any, description: str = "The text") -> bytes:
    """Return `text` as UTF-8. Raises RequestError for a lone surrogate, which a JSON escape can produce."""
    if not isinstance(text, str):
        raise RequestError(f"{description} must be a string, not {type(text).__name__}.")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        code_point = ord(text[error.start])
        raise RequestError(
            f"{description} contains the lone surrogate U+{code_point:04X}, which is not a character."
        ) from None


def convert_to_parts(content: Content) -> list[dict[str, Any]]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def has_separate_reasoning(message: Message) -> bool:
    """Whether `message` has a reasoning field or part, even an empty one. Its text is then all answer."""
    return any(key in message for key in REASONING_KEYS) or any(
        part["type"] == "thinking" for part in convert_to_parts(message["content"])
    )


def parse_arguments(arguments: str) -> dict[str, Any]:
    """Text that is not a JSON object, such as that of a truncated call, is kept under RAW_ARGUMENTS_KEY."""
    try:
        parsed = json.loads(arguments.strip() or "{}")
    except json.JSONDecodeError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {RAW_ARGUMENTS_KEY: arguments}


def _pop_flag(variables: dict[str, Any], name: str, default: bool) -> bool:
    value = variables.pop(name, default)
    if not isinstance(value, bool):
        raise RequestError(f"{name} must be true or false.")
    return value


def _copy_json(value: Any, description: str, depth: int = 0) -> Any:
    """A copy with only JSON types, so that a template cannot call methods of the caller's objects."""
    if depth > MAX_NESTING:
        raise RequestError(f"{description} is nested more than {MAX_NESTING} levels deep.")
    if isinstance(value, str):
        return value if type(value) is str and value.isascii() else check_text(value, description).decode()
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, (dict, Mapping)):  # the check of a concrete class is faster
        return {
            _copy_json(key, description): _copy_json(item, description, depth + 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_copy_json(item, description, depth + 1) for item in value]
    if hasattr(value, "model_dump") and not isinstance(value, type):  # a message from the openai client
        return _copy_json(value.model_dump(mode="json"), description, depth + 1)
    raise RequestError(f"{description} contains a {type(value).__name__}, which is not a JSON value.")


def _read_message(raw_message: Any, path: str) -> Message:
    if not isinstance(raw_message, dict):
        raise RequestError(f"{path} must be an object with a role and content.")
    # Clients send absent fields as null, but templates test for the presence of a key.
    message = {key: value for key, value in raw_message.items() if value not in (None, [])}
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLE_BY_NAME:
        raise RequestError(f"{path} has the role {role!r}; the roles are {', '.join(_ROLE_BY_NAME)}.")
    message["role"] = _ROLE_BY_NAME[role]
    if "tool_call_id" in message:
        message["tool_call_id"] = _read_call_id(message["tool_call_id"], f"{path}.tool_call_id")
    for key in ("name", "refusal", *REASONING_KEYS):
        check_text(message.get(key, ""), f"{path}.{key}")
    for key in ("audio", "images", "function_call"):
        if key in message:
            raise RequestError(f"{path}.{key} is not supported: a message may have only text and tool_calls.")

    if "tool_calls" in message:
        if role != "assistant" or not isinstance(message["tool_calls"], list):
            raise RequestError(f"{path}.tool_calls must be a list, in a message from the assistant.")
        message["tool_calls"] = [_read_call(call, path) for call in message["tool_calls"]]
    default_content = "" if role == "assistant" or raw_message.get("content") == [] else None
    content = _read_content(message.get("content", default_content), f"{path}.content")
    if refusal := message.pop("refusal", ""):
        content = [*convert_to_parts(content), *convert_to_parts(refusal)] if content else refusal
    fields = {key: message.pop(key) for key in REASONING_KEYS if key in message}
    message["content"] = _add_reasoning(content, list(fields.values()))
    if not has_separate_reasoning(message):
        message |= fields
    if role in ("user", "tool") and any(
        part["type"] == "thinking" for part in convert_to_parts(message["content"])
    ):
        raise RequestError(
            f"{path} has the role {role!r}, but only assistant and system messages may have reasoning."
        )
    return message


def _add_reasoning(content: Content, field_values: list[str]) -> Content:
    """Prepend the reasoning fields as parts. A text that repeats under several names counts once."""
    parts = convert_to_parts(content)
    in_content = "".join(part["thinking"] for part in parts if part["type"] == "thinking")
    texts = [text for text in dict.fromkeys(field_values) if text and text != in_content]
    return (
        [*({"type": "thinking", "thinking": text, "closed": True} for text in texts), *parts]
        if texts
        else content
    )


def _read_content(content: Any, path: str) -> Content:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{path} must be a string or a list of text parts.")
    return [_read_part(part, path) for part in content]


def _read_part(part: Any, path: str) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "thinking" | "reasoning" | "reasoning_text" as kind}:
            # Mistral's API nests a list of text parts here.
            nested = convert_to_parts(
                _read_content(part.get(kind, part.get("text")), f"The {kind} part of {path}")
            )
            text = "".join(item[item["type"]] for item in nested)
            return {"type": "thinking", "thinking": text, "closed": part.get("closed") is not False}
        case {"type": str(kind)} if kind != "text":
            raise RequestError(
                f"{path} has a part of type {kind[:40]!r}; "
                "only text is supported, not images, audio or files."
            )
    raise RequestError(f'Each part of {path} must look like {{"type": "text", "text": "..."}}.')


def _read_call(call: Any, path: str) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
            if isinstance(arguments, str | dict):
                call_id = _read_call_id(call.get("id"), f"Each id in {path}.tool_calls")
                function = {"name": name, "arguments": _read_arguments(arguments)}
                return ({"id": call_id} if call_id else {}) | {"type": "function", "function": function}
    raise RequestError(
        f"Each of {path}.tool_calls must look like "
        '{"id": "...", "function": {"name": "...", "arguments": "{}"}}.'
    )


def _read_call_id(call_id: Any, path: str) -> str:
    if call_id is not None and type(call_id) not in (str, int):
        raise RequestError(f"{path} must be a string, not {type(call_id).__name__}.")
    return "" if call_id is None else str(call_id)


def _read_arguments(arguments: str | dict[str, Any]) -> str | dict[str, Any]:
    """A model can write JSON that no format can encode once parsed: a lone surrogate, or extreme nesting."""
    if isinstance(arguments, str):
        try:
            with suppress(json.JSONDecodeError):
                _copy_json(json.loads(arguments.strip()), "arguments")
        except (RequestError, ValueError, RecursionError):
            return {RAW_ARGUMENTS_KEY: arguments}
    return arguments
