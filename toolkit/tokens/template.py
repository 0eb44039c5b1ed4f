"""Renders chats with a model's Jinja template."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from toolkit.errors import RequestError
from toolkit.tokens.adaptation import ChatAdapter
from toolkit.tokens.codec import Segment
from toolkit.tokens.errors import TemplateLimitError
from toolkit.tokens.escaping import TextEscaper
from toolkit.tokens.formats.catalog import HERMES
from toolkit.tokens.formats.detection import ProbeCall, find_probe_call
from toolkit.tokens.formats.families import MessageFormat, find_channel_format
from toolkit.tokens.messages import (
    REASONING_KEYS,
    Chat,
    Message,
    convert_to_parts,
    has_separate_reasoning,
    parse_arguments,
)
from toolkit.tokens.reasoning import THINK_TAGS, ReasoningBlock, ReasoningTags, split_reasoning_block
from toolkit.tokens.sandbox import compile_template
from toolkit.tokens.special_tokens import SpecialTokenSplitter
from toolkit.tokens.template_probe import (
    ANSWER,
    ARGUMENT,
    QUESTION,
    RESULT,
    TOOL,
    TOOL_NAME,
    build_call_message,
)
from toolkit.tokens.tool_adaptation import ToolAdapter

_PREFILL_END = "40918273645546372819"  # marks the end of the final message, for continue_final_message


class ChatTemplate:
    """Templates differ in the types that they expect in a message's fields; probe chats detect those."""

    def __init__(
        self,
        source: str,
        token_names: Mapping[str, str],
        splitter: SpecialTokenSplitter,
        reasoning_tags: ReasoningTags | None,
    ) -> None:
        self._render_template, variable_names = compile_template(source)
        self._variable_names = variable_names - {"messages", "tools", *token_names}
        self._token_names = token_names
        self._splitter = splitter
        self._escaper = TextEscaper(splitter, source)
        self._tags = reasoning_tags or THINK_TAGS
        self._has_reasoning_tags = self._tags.occur_in(source)
        self._channel_format = find_channel_format(source)
        self._adapter = ChatAdapter(self._render_chat)
        self._tool_adapter = ToolAdapter(lambda tool: bool(self._render_probe(QUESTION, tools=[tool])))

    def render_segments(self, chat: Chat) -> list[Segment]:
        chat.check_variable_names(self._variable_names)
        last_user_index = max((i for i, m in enumerate(chat.messages) if m["role"] == "user"), default=-1)
        # Escaping precedes the rewrites, so that the markup that they add does become special tokens.
        messages = [
            self._escape_message(message, index > last_user_index, chat.is_prefill(message))
            for index, message in enumerate(chat.messages)
        ]
        tools = self._escaper.escape_value(
            chat.tools and list(map(self._tool_adapter.adapt_tool, chat.tools))
        )
        variables = {name: self._escaper.escape_value(value) for name, value in chat.variables.items()}
        chat = replace(chat, messages=messages, tools=tools, variables=variables)
        chat = replace(chat, call_example=self._call_example if tools else None)
        return self._splitter.split(self._render_chat(self._adapter.adapt_chat(chat)))

    @cached_property
    def supports_reasoning(self) -> bool:
        """Whether a response may reason. Models that do not often share a vocabulary with one that does."""
        if not self._has_reasoning_tags:
            return False
        # A hybrid model's template with the switch removed still writes the empty block that stands for "no
        # reasoning" before an answer, but no generation prompt opens or closes a block.
        prompts = (
            self._render_probe(QUESTION, add_generation_prompt=True, enable_thinking=value)
            for value in (True, False)
        )
        writes_empty_block = self._tags.occur_in(self._render_probe(QUESTION, ANSWER))
        return not writes_empty_block or any(map(self._tags.occur_in, prompts))

    def _render_chat(self, chat: Chat) -> str:
        messages = chat.messages
        if chat.continue_final_message:
            messages = [
                *messages[:-1],
                messages[-1] | {"content": messages[-1]["content"] + _PREFILL_END + " "},
            ]
        if self._requires_parts:
            messages = [message | {"content": convert_to_parts(message["content"])} for message in messages]
        text = self._render_messages(
            messages,
            chat.variables | {"tools": chat.tools, "add_generation_prompt": chat.add_generation_prompt},
        )
        if chat.continue_final_message:
            text, end_marker, suffix = text.rpartition(_PREFILL_END)
            if not end_marker:
                raise RequestError("The chat template drops the last message, so it cannot be continued.")
            if not suffix.startswith(" "):  # this template trims its messages
                text = text.rstrip()
        return text

    def _render_messages(self, messages: list[Message], variables: dict[str, Any]) -> str:
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        try:
            return self._render_template({**defaults, **variables, **self._token_names, "messages": messages})
        except TemplateLimitError:
            raise
        except Exception as error:  # a template can raise whatever a Python expression can
            reason = " ".join(str(error).split())[:300].rstrip(".")
            raise RequestError(f"The chat template rejects these messages: {reason}.") from None

    def _escape_message(self, message: Message, is_current_turn: bool, is_prefill: bool) -> Message:
        """The message with string content and the argument type of this template, and all text escaped."""
        escaped = {}
        for key, value in message.items():  # in their original order, because a template may serialise them
            if key == "role":  # validated, and templates build special tokens from it
                escaped[key] = value
            elif key not in ("content", "tool_calls"):
                escaped |= self._escaper.escape_value({key: value})
        if "tool_calls" in message:
            escaped["tool_calls"] = list(map(self._escape_call, message["tool_calls"]))
        parts = convert_to_parts(message["content"])
        if message["role"] == "assistant":
            return escaped | self._escape_assistant_content(message, is_current_turn, is_prefill)
        if message["role"] == "system":
            return escaped | {"content": self._escape_system_parts(parts)}
        return escaped | {"content": self._escaper.escape_user_text(self._join_text_parts(parts))}

    def _escape_system_parts(self, parts: list[dict[str, Any]]) -> str:
        escape = self._escaper.escape_value
        if all(part["type"] == "text" for part in parts) or not self._has_reasoning_tags:
            return escape(self._join_text_parts([{"text": part[part["type"]]} for part in parts]))
        return "".join(
            escape(part["text"])
            if part["type"] == "text"
            else self._tags.open + escape(part["thinking"]) + self._tags.close
            for part in parts
        )

    def _escape_assistant_content(self, message: Message, is_current_turn: bool, is_prefill: bool) -> Message:
        """The content and reasoning fields. Only the tags of a leading reasoning block stay unescaped."""
        if self._channel_format and not has_separate_reasoning(message):
            message = self._split_channel_block(message, self._channel_format)
        escape, tags, parts = self._escaper.escape_value, self._tags, convert_to_parts(message["content"])
        text = self._join_text_parts([part for part in parts if part["type"] == "text"])
        thinking_parts = [part for part in parts if part["type"] == "thinking"]
        reasoning = "\n".join(part["thinking"] for part in thinking_parts)
        if not reasoning:
            is_literal = has_separate_reasoning(message) or not self.supports_reasoning
            block = None if is_literal else split_reasoning_block(text, tags, allow_open=is_prefill)
        elif is_prefill and not text and not thinking_parts[-1]["closed"]:
            block = ReasoningBlock(tags.open, reasoning, "", "")
        elif is_current_turn and self._has_reasoning_tags and not self._reads_reasoning_field:
            block = ReasoningBlock(tags.open, reasoning, tags.close, text)
        else:
            block = None
        if block:
            return {"content": block.opening + escape(block.reasoning) + block.closing + escape(block.answer)}
        return {"content": escape(text)} | dict.fromkeys(
            REASONING_KEYS if thinking_parts else (), escape(reasoning)
        )

    def _split_channel_block(self, message: Message, channel_format: MessageFormat) -> Message:
        """The message with a leading reasoning block as a part, since a template may reject it as text."""
        first, *rest = convert_to_parts(message["content"]) or convert_to_parts("")
        if not (block := split_reasoning_block(first["text"], channel_format.tags, allow_open=False)):
            return message
        thinking = {"type": "thinking", "thinking": block.reasoning, "closed": True}
        answer = convert_to_parts(block.answer.removeprefix(channel_format.answer_open))
        return message | {"content": [thinking, *answer, *rest]}

    def _join_text_parts(self, parts: list[dict[str, Any]]) -> str:
        separator = self._part_separator if len(parts) > 1 else ""
        return separator.join(part["text"] for part in parts)

    def _escape_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """The call with the argument type of this template, and all text escaped."""
        arguments = call["function"]["arguments"]
        if isinstance(arguments, str) and not self._accepts_argument_text:
            arguments = parse_arguments(arguments)
        elif (
            isinstance(arguments, dict) and self._accepts_argument_text and not self._accepts_argument_object
        ):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return self._escaper.escape_value(call | {"function": call["function"] | {"arguments": arguments}})

    def _render_probe(self, *messages: Message, **variables: Any) -> str:
        try:
            return self._render_messages(list(messages), variables)
        except TemplateLimitError:
            raise
        except RequestError:
            return ""

    def _render_probe_call(self, arguments: Any) -> str:
        return self._render_probe(QUESTION, build_call_message(arguments), tools=[TOOL])

    def _parse_probe_call(self, arguments: dict[str, Any], as_text: bool = False) -> ProbeCall | None:
        text = self._render_probe_call(json.dumps(arguments) if as_text else arguments)
        return find_probe_call(text.rpartition(QUESTION["content"])[2], arguments)

    @cached_property
    def _call_example(self) -> str | None:
        """A call as the template writes it, unless a tool prompt requests that form by default."""
        arguments = {"parameter_name": "value"}
        call = self._parse_probe_call(arguments, as_text=not self._accepts_argument_object)
        return call.text.replace(TOOL_NAME, "tool_name") if call and call.call_format != HERMES else None

    @cached_property
    def _accepts_argument_text(self) -> bool:
        """Gemma 4's and DeepSeek V4.1's templates do write the text, but not as a call in their format."""
        arguments = {"x": ARGUMENT}
        text = json.dumps(arguments)
        if text not in self._render_probe_call(text):
            return False
        return bool(self._parse_probe_call(arguments, as_text=True)) or not self._parse_probe_call(arguments)

    @cached_property
    def _accepts_argument_object(self) -> bool:
        return ARGUMENT in self._render_probe_call({"x": ARGUMENT})

    @cached_property
    def _reads_reasoning_field(self) -> bool:
        fields = dict.fromkeys(REASONING_KEYS, ARGUMENT)
        rendered = self._render_probe(QUESTION, ANSWER | fields)
        return ARGUMENT in rendered + self._render_probe(QUESTION, build_call_message({}) | fields, RESULT)

    @cached_property
    def _requires_parts(self) -> bool:
        """Whether the template renders content only if it is a list of parts, as some multimodal ones do."""
        text = QUESTION["content"]
        return text not in self._render_probe(QUESTION) and text in self._render_probe(
            QUESTION | {"content": convert_to_parts(text)}
        )

    @cached_property
    def _part_separator(self) -> str:
        """What the template writes between text parts. A newline if it accepts only strings, as most do."""
        parts = [{"type": "text", "text": text} for text in ("qzA", "qzB")]
        match = re.search(r"qzA(\s*)qzB", self._render_probe({"role": "user", "content": parts}))
        return match[1] if match else "\n"
