"""Tekken, and Mistral's chats, through mistral-common."""

from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from toolkit.errors import RequestError
from toolkit.tokens.adaptation import ChatAdapter
from toolkit.tokens.codec import Codec, build_table
from toolkit.tokens.messages import REASONING_KEYS, Chat, Message, convert_to_parts, has_separate_reasoning
from toolkit.tokens.reasoning import MISTRAL_THINK_TAGS, split_reasoning_block
from toolkit.tokens.rewrites import BLANK_CONTENT


def _load_upstream_tokenizer(path: Path) -> Any:
    # Imported late: it takes a second, and a SentencePiece model needs it only for chats.
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    return MistralTokenizer.from_file(path)


class TekkenCodec(Codec):
    def __init__(self, text: str) -> None:
        # mistral-common reads only from a path, and detects the format from the file name.
        with TemporaryDirectory() as directory:
            path = Path(directory, "tekken.json")
            path.write_text(text, encoding="utf-8")
            self.library = _load_upstream_tokenizer(path)
        self._tekken = tekken = self.library.instruct_tokenizer.tokenizer
        first_text_id = tekken.num_special_tokens
        # Older files name their control tokens with members of an enum.
        controls = {token_id: str(tekken.id_to_piece(token_id)) for token_id in range(first_text_id)}
        texts = {
            token_id: tekken.id_to_byte_piece(token_id) for token_id in range(first_text_id, tekken.n_words)
        }
        self.table = build_table(texts, controls, {})
        self.auto_bos_id = tekken.bos_id

    def encode(self, text: str) -> list[int]:
        return self._tekken.encode(text, bos=False, eos=False)

    encode_continuation = encode


class MistralChat:
    """mistral-common never encodes message text as special tokens, so nothing is escaped."""

    def __init__(self, codec: Codec, path: Path) -> None:
        self._codec, self._path = codec, path
        self._adapter = ChatAdapter(lambda chat: "".join(map(codec.table.name, self._encode_chat(chat))))

    @cached_property
    def library(self) -> Any:
        return (
            self._codec.library
            if isinstance(self._codec, TekkenCodec)
            else _load_upstream_tokenizer(self._path)
        )

    def encode(self, chat: Chat) -> list[int]:
        chat.check_variable_names(
            {"reasoning_effort"} if self.library.version.supports_model_settings else set()
        )
        if not chat.add_generation_prompt and not chat.continue_final_message:
            raise RequestError(
                "Mistral's format always ends with a generation prompt: add_generation_prompt must be true."
            )
        messages = [self._convert_message(message, chat.is_prefill(message)) for message in chat.messages]
        return self._encode_chat(self._adapter.adapt_chat(replace(chat, messages=messages)))

    def _convert_message(self, message: Message, is_prefill: bool) -> Message:
        """The message with only the thinking parts that this version encodes."""
        role, parts = message["role"], convert_to_parts(message["content"])
        if role == "tool" and "tool_call_id" not in message:
            raise RequestError("A tool message needs the tool_call_id of the call that it answers.")
        has_think_tokens = MISTRAL_THINK_TAGS.open in self._codec.markers
        if role == "system" and not (has_think_tokens and self.library.version.version_num == 13):
            parts = [{"type": "text", "text": part[part["type"]]} for part in parts]
        elif role == "assistant" and not has_think_tokens:
            parts = [part for part in parts if part["type"] == "text"] or convert_to_parts("")
        elif (
            role == "assistant"
            and not has_separate_reasoning(message)
            and (block := split_reasoning_block(parts[0]["text"], MISTRAL_THINK_TAGS, is_prefill))
        ):
            thinking = {"type": "thinking", "thinking": block.reasoning, "closed": bool(block.closing)}
            parts = [thinking, *convert_to_parts(block.answer), *parts[1:]]
        content = parts if any(part["type"] == "thinking" or part["text"] for part in parts) else ""
        if len(parts) == 1 and parts[0]["type"] == "text":
            content = parts[0]["text"]
        fields = {key: value for key, value in message.items() if key not in REASONING_KEYS}
        return fields | {"content": content or (BLANK_CONTENT if is_prefill else "")}

    def _encode_chat(self, chat: Chat) -> list[int]:
        if self.library.version.version_num >= 7:
            return self._encode_upstream(chat)
        # These models write text and then calls in one turn, which mistral-common rejects. So it encodes the
        # calls alone, and each text is inserted before its [TOOL_CALLS] token.
        messages, texts = _extract_text_beside_calls(chat.messages)
        ids = self._encode_upstream(replace(chat, messages=messages))
        if not any(texts):
            return ids
        tool_calls_id = self._codec.markers["[TOOL_CALLS]"]
        indices = [index for index, token_id in enumerate(ids) if token_id == tool_calls_id]
        if len(indices) != len(texts):
            raise RequestError("Mistral's version 2 format omits the calls before the last user message.")
        for index, text in zip(reversed(indices), reversed(texts), strict=True):
            ids[index:index] = self._codec.encode(text)
        return ids

    def _encode_upstream(self, chat: Chat) -> list[int]:
        from mistral_common.exceptions import MistralCommonException
        from mistral_common.protocol.instruct.request import ChatCompletionRequest

        try:
            request = ChatCompletionRequest.from_openai(
                chat.messages,
                chat.tools,
                continue_final_message=chat.continue_final_message,
                reasoning_effort=chat.variables.get("reasoning_effort"),
            )
            return self.library.encode_chat_completion(request).tokens
        except (MistralCommonException, ValueError, AssertionError, RecursionError) as error:
            reason = " ".join(str(error).split())[:300].rstrip(".")
            raise RequestError(f"Mistral's chat format rejects these messages: {reason}.") from None


def _extract_text_beside_calls(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """The messages without that text, and the text of each assistant turn that has calls."""
    remaining, texts = [], []
    for _, group in groupby(messages, key=lambda message: message["role"]):  # as mistral-common merges turns
        turn = list(group)
        if calls := [call for message in turn for call in message.get("tool_calls", [])]:
            parts = [part["text"] for message in turn for part in convert_to_parts(message["content"])]
            texts.append("\n\n".join(filter(None, parts)))
            turn = [{"role": "assistant", "content": "", "tool_calls": calls}]
        remaining += turn
    return remaining, texts
