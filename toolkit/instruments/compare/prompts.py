"""The default prompts, and the validation of a caller's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from toolkit.client.request_fields import NO_THINKING, build_object_schema
from toolkit.errors import RequestError
from toolkit.instruments.compare.target import ChatPrompt, Prompt, encode_prompt
from toolkit.instruments.input_limits import check_text_size
from toolkit.tokens import Tokenizer

PromptSource = str | Sequence[Mapping[str, Any]] | Mapping[str, Any]

MAX_PROMPTS = 64
MAX_PROMPT_TOKENS = 8192
_REQUEST_KEYS = ("messages", "tools", "chat_template_kwargs")

# A position error grows with distance, so the answer depends on text from about 100 tokens earlier.
_PASSAGE = (
    "The lighthouse at the harbour mouth was built in 1874 from granite that came by barge. Its first lamp "
    "burned whale oil, and two keepers took turns to wind the clockwork that turned the lens. A storm in "
    "1921 destroyed the pier, the boathouse and the garden wall, but the tower stood. Electricity arrived "
    "in 1956, and the last keeper left eleven years later. The cottage is now a museum of charts.\n\n"
    "What happened to the lighthouse, in order, and why does it matter?"
)
# Its answer has characters that span several tokens, which a detokenizer must join.
_MULTIBYTE_REQUEST = "Repeat exactly: Zürich, 東京 🦊"
STORY_REQUEST = "Write a surprising story. Once upon a time, there was"
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Get the weather in a city.",
        "parameters": build_object_schema(city={"type": "string"}),
    },
}
# Each separates some of the common pre-tokenizers. A server without /tokenize prefills each one.
TOKENIZER_TEXTS = (
    "Hello",
    "In 2024, 1234567 people paid $3.50.",
    "a  1   22\t\t333",
    "It's O'Neil's, and they'RE here; I'll go",
    "def f(x):\n\n    return x.y_z(a)->b  # ok\r\n}\n\nend",
    "a... b?! (c), [d]; <e> == f",
    "naïve cafe\u0301 東京タワー नमस्ते 🦊",
    "camelCaseName HTTPServer /usr/local/bin",
)


def has_chat_format(tokenizer: Tokenizer) -> bool:
    return bool(tokenizer.chat_template or tokenizer.mistral_chat)


def build_user_prompt(text: str, tokenizer: Tokenizer) -> Prompt:
    """A chat of one message, or a raw prompt for a model that has no chat format."""
    return ChatPrompt([{"role": "user", "content": text}]) if has_chat_format(tokenizer) else text


def build_default_prompts(tokenizer: Tokenizer) -> list[Prompt]:
    if not has_chat_format(tokenizer):
        return [f"{_MULTIBYTE_REQUEST}\n{_MULTIBYTE_REQUEST}\nRepeat", _PASSAGE]
    history = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Name a prime."},
        {"role": "assistant", "content": "Seven."},
        {"role": "user", "content": "Write a Python function that tests for one."},
    ]
    chats = [build_user_prompt(text, tokenizer) for text in (_MULTIBYTE_REQUEST, _PASSAGE)]
    return [*chats, ChatPrompt(history)]


def build_tool_prompt(tokenizer: Tokenizer) -> ChatPrompt | None:
    """None if the model's own chat format has no tools, since each server then invents its own."""
    if not tokenizer.mistral_chat and "tools" not in (tokenizer.chat_template or ""):
        return None
    can_disable_thinking = "enable_thinking" in (tokenizer.chat_template or "")
    return ChatPrompt(
        [{"role": "user", "content": "What is the weather in Paris?"}],
        [_TOOL],
        NO_THINKING["chat_template_kwargs"] if can_disable_thinking else {},
    )


def read_prompts(sources: Iterable[PromptSource], tokenizer: Tokenizer) -> list[Prompt]:
    if isinstance(sources, str | Mapping) or not isinstance(sources, Iterable):
        raise RequestError(f"prompts must be a list of prompts, not one {type(sources).__name__}.")
    prompts: list[Prompt] = []
    for index, source in enumerate(sources):
        if index == MAX_PROMPTS:
            raise RequestError(f"prompts has more than the limit of {MAX_PROMPTS} prompts.")
        try:
            check_text_size(source, "It")
            prompts.append(_read_prompt(source, tokenizer))
            token_count = len(encode_prompt(tokenizer, prompts[-1]))
            if not 0 < token_count <= MAX_PROMPT_TOKENS:
                raise RequestError(f"It has {token_count:,} tokens; the range is 1 to {MAX_PROMPT_TOKENS:,}.")
        except RequestError as error:
            raise RequestError(f"prompts[{index}]: {error}") from None
    if not prompts:
        raise RequestError("prompts is empty; omit it to use the default prompts.")
    return prompts


def _read_prompt(source: Any, tokenizer: Tokenizer) -> Prompt:
    tools = source.get("tools") if isinstance(source, Mapping) else None
    match source:
        case str():
            return build_user_prompt(source, tokenizer)
        case [*messages]:
            return ChatPrompt(messages)
        case {"prompt": str(text), **rest} if not rest:
            return text
        case {"messages": [*messages], **rest} if rest.keys() <= set(_REQUEST_KEYS):
            template_kwargs = rest.get("chat_template_kwargs") or {}
            if isinstance(template_kwargs, dict) and "tools" not in template_kwargs:
                return ChatPrompt(messages, tools, template_kwargs)
    raise RequestError(
        'It must be a text, a list of messages, {"prompt": text}, or an object with only the keys '
        f"{', '.join(_REQUEST_KEYS)}."
    )
