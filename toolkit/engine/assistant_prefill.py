"""Finds the part of a continued assistant message that belongs to the constrained answer."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from toolkit.engine.options import Options
from toolkit.tokens import Tokenizer
from toolkit.tokens.dialect import detect_layout
from toolkit.tokens.messages import read_chat

_PART_SEPARATORS = ("\n", "\n\n", " ", "")


def find_answer_prefill(
    tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]], prompt_ids: Sequence[int], options: Options
) -> str:
    """The text of the final message after its reasoning block, or "" if no constraint continues it.

    It keeps trailing whitespace that a template trims, because the caller appends the reply to its own text.
    """
    continues = options.chat_template_kwargs.get("continue_final_message")
    if not continues or not options.constrained or options.must_call:
        return ""
    content = read_chat(messages[-1:], None, {}).messages[0]["content"]
    texts = [content] if isinstance(content, str) else [p["text"] for p in content if p["type"] == "text"]
    thinking = detect_layout(tokenizer, [], reasoning_parser=options.reasoning_parser).thinking

    def remove_reasoning(text: str) -> str:
        if thinking and text.lstrip().startswith(thinking.open.text):
            return text.partition(thinking.close.text)[2].lstrip("\n")
        return text

    if len(texts) < 2:
        return remove_reasoning("".join(texts))
    # Chat formats differ in what they write between text parts.
    candidates = [remove_reasoning(separator.join(texts)) for separator in _PART_SEPARATORS]
    prompt = tokenizer.decode(prompt_ids).rstrip()
    return next((text for text in candidates if prompt.endswith(text.strip())), candidates[0])


def restore_trailing_whitespace(tokenizer: Tokenizer, prompt_ids: list[int], prefill: str) -> list[int]:
    """`prompt_ids` plus the trailing whitespace of `prefill` that the chat format trimmed.

    The constraint consumes that whitespace, so the model must see it.
    """
    whitespace = prefill[len(prefill.rstrip()) :]
    if not whitespace:
        return prompt_ids
    # A control token has no bytes, and whitespace before it is not the final message's.
    pieces = list(takewhile(bool, map(tokenizer.token_bytes, reversed(prompt_ids))))
    text = b"".join(reversed(pieces)).decode(errors="replace")
    if text.endswith(whitespace):
        return prompt_ids
    trimmed = whitespace.removeprefix(text[len(text.rstrip()) :])
    return [*prompt_ids, *tokenizer.encode_continuation(trimmed)]
