"""Selects the rewrites under which a chat format renders every part of a chat, for Jinja and Mistral alike.

The format renders a skeleton of the chat: the same structure, with a unique sentinel in place of each text. A
sentinel that is missing from the output is a part that the format drops. A chat that loses nothing is not
rewritten, so its ids equal those of the upstream encoder.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from hashlib import sha256
from typing import Any

from toolkit.errors import RequestError
from toolkit.tokens import rewrites
from toolkit.tokens.errors import TemplateLimitError
from toolkit.tokens.messages import REASONING_KEYS, ROLES, Chat, Message
from toolkit.tokens.rewrites import SHORT_CALL_ID, Rewrite
from toolkit.tokens.template_probe import TOOL

# Digits survive JSON escaping and case conversion.
_SENTINEL_PREFIX = "73915"
_SENTINEL = re.compile(rf"{_SENTINEL_PREFIX}(\d{{8}})")
_FUNCTION_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")

_COMMON_REWRITES: Sequence[Rewrite] = (
    *(partial(rewrites.move_names_into_content, role=role) for role in ROLES),
    rewrites.merge_leading_system_messages,
    rewrites.describe_tools,
    rewrites.convert_later_system_messages,
    rewrites.fill_empty_assistant_messages,
)
_NATIVE_CALL_REWRITES = (
    rewrites.shorten_call_ids,
    rewrites.add_missing_results,
    rewrites.split_parallel_calls,
    rewrites.split_text_from_calls,
)
# In order of preference: calls stay in the format's own syntax if at all possible.
_PLANS: list[Sequence[Rewrite]] = [
    (*_COMMON_REWRITES, *system_rewrites, *call_rewrites)
    for call_rewrites in (
        _NATIVE_CALL_REWRITES,
        (*_NATIVE_CALL_REWRITES, rewrites.alternate_roles),
        (rewrites.put_names_in_call_ids,),
        (rewrites.convert_calls_to_text,),
        (rewrites.convert_calls_to_text, rewrites.convert_results_to_user),
    )
    for system_rewrites in ((), (rewrites.convert_leading_system_messages,))
]


@dataclass
class _PlanEntry:
    result: tuple[Sequence[Rewrite], set[int]] | None = None


class ChatAdapter:
    """`render` returns the prompt text of a chat, or raises RequestError."""

    def __init__(self, render: Callable[[Chat], str]) -> None:
        self._render = render
        # Keyed by a hash, since a skeleton keeps the chat's variables and can be as large as its request.
        self._get_plan_entry = lru_cache(maxsize=128)(lambda key: _PlanEntry())

    def adapt_chat(self, chat: Chat) -> Chat:
        """The chat in a form that the format renders completely. Raises RequestError if it drops a part."""
        skeleton = _Skeleton(chat)
        skeleton_json = json.dumps(vars(skeleton.chat))
        entry = self._get_plan_entry(sha256(skeleton_json.encode()).digest())
        plan, dropped = entry.result = entry.result or self._find_plan(skeleton_json, len(skeleton.paths))
        if dropped:
            raise RequestError(f"The chat template omits {skeleton.paths[min(dropped)]} from the prompt.")
        return _apply_plan(plan, chat)

    def _find_plan(self, skeleton_json: str, sentinel_count: int) -> tuple[Sequence[Rewrite], set[int]]:
        """A minimal plan, or else the indices of the sentinels that are dropped.

        If the format rejects every plan, both are empty; rendering the chat then raises the format's error.
        """
        skeleton = Chat(**json.loads(skeleton_json))
        dropped_by_messages: dict[str, set[int] | None] = {}

        def is_lossless(plan: Sequence[Rewrite]) -> bool:
            chat = _apply_plan(plan, skeleton)
            key = json.dumps(chat.messages)  # most rewrites change nothing, so most plans are equivalent
            if key not in dropped_by_messages:
                dropped_by_messages[key] = self._find_dropped_sentinels(chat, sentinel_count)
            return dropped_by_messages[key] == set()

        plan = next(filter(is_lossless, [(), *_PLANS]), None)
        if plan is None:
            return (), min(filter(None, dropped_by_messages.values()), key=len, default=set())
        for rewrite in reversed(plan):
            if is_lossless(shorter := tuple(other for other in plan if other is not rewrite)):
                plan = shorter
        return plan, set()

    def _find_dropped_sentinels(self, skeleton: Chat, sentinel_count: int) -> set[int] | None:
        """None if the format rejects the chat."""
        try:
            text = self._render(skeleton)
        except TemplateLimitError:
            raise
        except RequestError:
            return None
        return set(range(sentinel_count)).difference(map(int, _SENTINEL.findall(text)))


def _apply_plan(plan: Sequence[Rewrite], chat: Chat) -> Chat:
    for rewrite in plan:
        chat = replace(chat, messages=rewrite(chat))
    return chat


class _Skeleton:
    """`paths[i]` names the part of the request that sentinel `i` replaces in `chat`."""

    def __init__(self, chat: Chat) -> None:
        self.paths: list[str] = []
        self._call_ids = {"": "", "null": "null"}  # mistral-common reads "null" as no id
        messages = [self._mask_message(item, f"messages[{i}]") for i, item in enumerate(chat.messages)]
        repeated_names = rewrites.find_repeated_names(chat.messages)
        for index, message in enumerate(messages):
            if index in repeated_names:  # not a part of its own, so it shares the sentinel of its call
                message_index, call_index = repeated_names[index]
                message["name"] = messages[message_index]["tool_calls"][call_index]["function"]["name"]
            elif message.get("name"):
                message["name"] = self._mask_name(message["name"], f"messages[{index}].name")
        tools = [self._mask_tool(tool, f"tools[{i}]") for i, tool in enumerate(chat.tools or [])]
        self.chat = replace(chat, messages=messages, tools=tools or None)

    def _add_sentinel(self, path: str) -> str:
        self.paths.append(path)
        return f"qz{_SENTINEL_PREFIX}{len(self.paths) - 1:08d}"

    def _mask_text(self, text: str, path: str) -> str:
        return self._add_sentinel(path) if text and not text.isspace() else text[:1]

    def _mask_name(self, name: str, path: str) -> str:
        """Preserves whether `name` is a valid function name, which mistral-common checks."""
        return self._add_sentinel(path) + ("" if _FUNCTION_NAME.fullmatch(name) else ".")

    def _mask_message(self, message: Message, path: str) -> Message:
        # Reasoning gets no sentinel, because formats omit that of earlier turns by design.
        masked = message | {key: message[key] and "qz" for key in REASONING_KEYS if key in message}
        content, content_path = message["content"], f"{path}.content"
        if isinstance(content, str):
            masked["content"] = self._mask_text(content, content_path)
        else:
            masked["content"] = [
                part | {"text": self._mask_text(part["text"], content_path)}
                if part["type"] == "text"
                else part | {"thinking": "qz"}
                for part in content
            ]
        if "tool_call_id" in message:
            masked["tool_call_id"] = self._mask_call_id(message["tool_call_id"])
        if "tool_calls" in message:
            masked["tool_calls"] = [
                self._mask_call(call, f"{path}.tool_calls[{i}]")
                for i, call in enumerate(message["tool_calls"])
            ]
        return masked

    def _mask_call(self, call: dict[str, Any], path: str) -> dict[str, Any]:
        function = call["function"]
        name = self._mask_name(function["name"], path)
        arguments: Any = {"x": self._add_sentinel(path)}
        if isinstance(function["arguments"], str):
            arguments = json.dumps(arguments)
        call_id = {"id": self._mask_call_id(call["id"])} if "id" in call else {}
        return call | call_id | {"function": {"name": name, "arguments": arguments}}

    def _mask_call_id(self, call_id: str) -> str:
        """Preserves which ids are equal, and which match SHORT_CALL_ID."""
        prefix = "q" if SHORT_CALL_ID.fullmatch(call_id) else "call_"
        return self._call_ids.setdefault(call_id, f"{prefix}{len(self._call_ids):08d}")

    def _mask_tool(self, tool: dict[str, Any], path: str) -> dict[str, Any]:
        function = TOOL["function"] | {"name": self._add_sentinel(path)}
        return TOOL | {"function": function} if "function" in tool else function
