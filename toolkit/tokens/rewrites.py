"""Rewrites of a chat into message sequences that more chat formats accept. None of them removes text.

Each returns a new list of messages and leaves its argument unchanged. `adaptation.py` selects among them.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from itertools import groupby, takewhile
from typing import Any

from toolkit.tokens.messages import REASONING_KEYS, Chat, Content, Message, convert_to_parts
from toolkit.tokens.reasoning import MISTRAL_THINK_TAGS, THINK_TAGS, split_reasoning_block
from toolkit.tokens.special_tokens import remove_escapes

Rewrite = Callable[[Chat], list[Message]]

SHORT_CALL_ID = re.compile(r"[a-zA-Z0-9]{9}")  # the only ids that Mistral's formats before version 13 accept
# Formats that reject an empty assistant message accept this one, and strip the space.
BLANK_CONTENT = " "
_TOOL_PROMPT = """You can call these tools:
{tools}

To call one, write:
{call}"""
_HERMES_CALL_EXAMPLE = '<tool_call>\n{"name": <its name>, "arguments": <a JSON object>}\n</tool_call>'


def move_names_into_content(chat: Chat, role: str) -> list[Message]:
    """Start each named message of `role` with `name: `, unless that would only repeat its call's name."""
    messages, repeated_names = list(chat.messages), find_repeated_names(chat.messages)
    for index, message in enumerate(chat.messages):
        if message["role"] == role and message.get("name"):
            messages[index] = {key: value for key, value in message.items() if key != "name"}
            if index not in repeated_names:
                messages[index]["content"] = _prefix_content(f"{message['name']}: ", message)
    return messages


def find_repeated_names(messages: list[Message]) -> dict[int, tuple[int, int]]:
    """For each tool message that is named after its call: the indices of that call's message and the call."""
    repeated_names, start = {}, 0
    for message, results in _group_results(messages):
        for call_index, (call, result) in enumerate(_pair_results(message, results)):
            if result is not None and results[result].get("name") == call["function"]["name"]:
                repeated_names[start + 1 + result] = start, call_index
        start += 1 + len(results)
    return repeated_names


def describe_tools(chat: Chat) -> list[Message]:
    """Add the tool definitions to the first message; a new system message would replace the default one."""
    if not chat.tools:
        return chat.messages
    lines = (json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in chat.tools)
    tool_prompt = _TOOL_PROMPT.format(tools="\n".join(lines), call=chat.call_example or _HERMES_CALL_EXAMPLE)
    first, *rest = chat.messages
    contents = (
        (first["content"], tool_prompt) if first["role"] == "system" else (tool_prompt, first["content"])
    )
    return [first | {"content": _join_contents(*contents)}, *rest]


def merge_leading_system_messages(chat: Chat) -> list[Message]:
    count = _count_leading_system_messages(chat)
    return [_merge_messages(chat.messages[:count]), *chat.messages[count:]] if count else chat.messages


def convert_leading_system_messages(chat: Chat) -> list[Message]:
    return _convert_to_user(chat.messages, set(range(_count_leading_system_messages(chat))))


def convert_later_system_messages(chat: Chat) -> list[Message]:
    start = _count_leading_system_messages(chat)
    return _convert_to_user(chat.messages, _find_role_indices(chat, "system") - set(range(start)))


def fill_empty_assistant_messages(chat: Chat) -> list[Message]:
    """The last message is exempt: it may be a prefill, which the prompt must end with."""
    messages = [
        message | {"content": BLANK_CONTENT}
        if message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
        else message
        for message in chat.messages[:-1]
    ]
    return [*messages, chat.messages[-1]]


def shorten_call_ids(chat: Chat) -> list[Message]:
    """Give each call an id that matches SHORT_CALL_ID and is unique in its message, and its result too."""
    messages = []
    for message, results in _group_results(chat.messages):
        if "tool_calls" in message:
            calls: dict[str, Any] = {}
            for call, result in _pair_results(message, results):
                call_id = call.get("id", "")
                while call_id in calls or not SHORT_CALL_ID.fullmatch(call_id):
                    call_id += f"#{len(calls)}" if call_id in calls else ""
                    call_id = hashlib.sha256(remove_escapes(call_id).encode()).hexdigest()[:9]
                calls[call_id] = call | {"id": call_id}
                if result is not None:
                    results[result] = results[result] | {"tool_call_id": call_id}
            message = message | {"tool_calls": list(calls.values())}
        messages += [message, *results]
    return messages


def put_names_in_call_ids(chat: Chat) -> list[Message]:
    """Kimi K2's template writes a call's id and not its name, and the model reads the name from the id."""
    messages, call_count = [], 0
    for message, results in _group_results(chat.messages):
        calls = []
        for call, result in _pair_results(message, results):
            calls.append(call | {"id": f"functions.{call['function']['name']}:{call_count}"})
            call_count += 1
            if result is not None:
                results[result] = results[result] | {"tool_call_id": calls[-1]["id"]}
        messages += [message | {"tool_calls": calls} if calls else message, *results]
    return messages


def add_missing_results(chat: Chat) -> list[Message]:
    """Add an empty result for each call that the chat continues past without one."""
    messages = []
    for message, results in _group_results(chat.messages):
        messages += [message, *results]
        if message is not chat.messages[-1]:
            messages += [
                {"role": "tool", "tool_call_id": call.get("id", ""), "content": ""}
                for call, result in _pair_results(message, results)
                if result is None
            ]
    return messages


def split_parallel_calls(chat: Chat) -> list[Message]:
    """One assistant message for each call, followed by the result of that call."""
    messages = []
    for message, results in _group_results(chat.messages):
        pairs = _pair_results(message, results)
        if len(pairs) < 2:
            messages += [message, *results]
            continue
        for call, result in pairs:
            messages.append(message | {"tool_calls": [call]})
            messages += [] if result is None else [results[result]]
            message = {"role": "assistant", "content": ""}
        paired = {result for _, result in pairs}
        messages += [result for index, result in enumerate(results) if index not in paired]
    return messages


def split_text_from_calls(chat: Chat) -> list[Message]:
    """Move the text beside calls into an assistant message before them."""
    messages = []
    for message in chat.messages:
        if "tool_calls" in message and message["content"]:
            text_keys = ("content", *REASONING_KEYS)
            messages.append({key: value for key, value in message.items() if key != "tool_calls"})
            message = {key: value for key, value in message.items() if key not in text_keys} | {"content": ""}
        messages.append(message)
    return messages


def alternate_roles(chat: Chat) -> list[Message]:
    """Insert empty turns around tool use, for formats that count only text turns as alternating."""
    messages = chat.messages[:1]
    for message in chat.messages[1:]:
        previous = messages[-1]
        if message["role"] == "user" and (previous["role"] == "tool" or "tool_calls" in previous):
            messages.append({"role": "assistant", "content": BLANK_CONTENT})
        elif "tool_calls" in message and previous["role"] == "assistant" and "tool_calls" not in previous:
            messages.append({"role": "user", "content": ""})
        messages.append(message)
    return messages


def convert_calls_to_text(chat: Chat) -> list[Message]:
    """Write calls into their message's content, in the form that `describe_tools` requests."""
    messages = [dict(message) for message in chat.messages]
    for message in messages:
        if calls := message.pop("tool_calls", None):
            message["content"] = _join_contents(message["content"], *map(_format_call, calls), separator="\n")
    return messages


def convert_results_to_user(chat: Chat) -> list[Message]:
    messages = [
        message
        | {
            "content": _join_contents(
                "<tool_response>", message["content"], "</tool_response>", separator="\n"
            )
        }
        if message["role"] == "tool"
        else message
        for message in chat.messages
    ]
    return _convert_to_user(messages, _find_role_indices(chat, "tool"))


def _prefix_content(prefix: str, message: Message) -> Content:
    """Insert `prefix` after the leading reasoning, or at its start if a prefill leaves it open."""
    content = message["content"]
    if not isinstance(content, str):
        for index, part in enumerate(content):
            if (kind := part["type"]) == "text" or not part["closed"]:
                return [*content[:index], part | {kind: prefix + part[kind]}, *content[index + 1 :]]
        return [*content, *convert_to_parts(prefix)]
    offset = 0
    for tags in (THINK_TAGS, MISTRAL_THINK_TAGS) if message["role"] == "assistant" else ():
        if block := split_reasoning_block(content, tags, allow_open=True):
            offset = len(content) - len(block.answer.lstrip()) if block.closing else len(block.opening)
    return content[:offset] + prefix + content[offset:]


def _format_call(call: dict[str, Any]) -> str:
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    # Argument text is not parsed here: decoding its escapes could produce an unescaped special token.
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return (
        f'<tool_call>\n{{"name": {json.dumps(name, ensure_ascii=False)}, "arguments": {text}}}\n</tool_call>'
    )


def _count_leading_system_messages(chat: Chat) -> int:
    return sum(1 for _ in takewhile(lambda message: message["role"] == "system", chat.messages))


def _find_role_indices(chat: Chat, role: str) -> set[int]:
    return {index for index, message in enumerate(chat.messages) if message["role"] == role}


def _convert_to_user(messages: list[Message], indices: set[int]) -> list[Message]:
    """Give the messages at `indices` the user role, merged with adjacent user messages."""
    converted = []
    for is_user, group in groupby(
        range(len(messages)), key=lambda index: index in indices or messages[index]["role"] == "user"
    ):
        run_indices = list(group)
        run = [messages[index] for index in run_indices]
        if is_user and not indices.isdisjoint(run_indices):
            run = [{"role": "user", "content": _merge_messages(run)["content"]}]
        converted += run
    return converted


def _merge_messages(messages: list[Message]) -> Message:
    return messages[0] | {"content": _join_contents(*(message["content"] for message in messages))}


def _join_contents(*contents: Content, separator: str = "\n\n") -> Content:
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return separator.join(filter(None, texts))
    return [part for content in contents for part in convert_to_parts(content)]


def _group_results(messages: list[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message, with the tool messages that directly follow it."""
    starts = [index for index, message in enumerate(messages) if index == 0 or message["role"] != "tool"]
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        yield messages[start], messages[start + 1 : end]


def _pair_results(message: Message, results: list[Message]) -> list[tuple[dict[str, Any], int | None]]:
    """Each call with the index of its result. Ids decide; order decides where they are absent or repeat."""
    indices_by_id: dict[str, list[int]] = {}
    for index in reversed(range(len(results))):
        indices_by_id.setdefault(results[index].get("tool_call_id", ""), []).append(index)
    pairs = []
    for call in message.get("tool_calls", []):
        candidates = indices_by_id.get(call.get("id", "")) or indices_by_id.get("")
        pairs.append((call, candidates.pop() if candidates else None))
    return pairs
