"""/tokenize, /detokenize and /tokenizer_info, in vLLM's shapes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import Field

from toolkit.engine.control_tokens import encode_raw_prompt, prepend_chat_bos
from toolkit.protocol.errors import ApiError, Json
from toolkit.protocol.model_names import resolve_model_name
from toolkit.protocol.openai.request_fields import ChatMessage, ChatTemplateFields
from toolkit.protocol.parsing import RequestModel, TokenIds

if TYPE_CHECKING:
    from toolkit.engine.engine import Engine

CHAT_ONLY_FIELDS = {"tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"}


class TokenizeRequest(ChatTemplateFields):
    model: str | None = None
    prompt: str | None = Field(None, examples=["Hello"])
    add_special_tokens: bool | None = None
    messages: list[ChatMessage] | None = None
    tools: list[dict[str, Any]] | None = None
    return_token_strs: bool = False


class DetokenizeRequest(RequestModel):
    model: str | None = None
    tokens: TokenIds = Field(examples=[[1, 2, 3]])


def tokenize(engine: "Engine", fields: Any, served_names: Sequence[str]) -> Json:
    """The prompt token ids of a completion or a chat, even if they exceed max_model_len."""
    body = TokenizeRequest.from_fields(fields)
    resolve_model_name(body.model, served_names)
    tokenizer = engine.tokenizer
    if body.messages is not None and body.prompt is None:
        if "tools" in body.chat_template_kwargs:
            raise ApiError(400, "chat_template_kwargs cannot set tools.", param="chat_template_kwargs")
        token_ids = tokenizer.encode_chat(body.messages, body.tools, **body.build_template_kwargs())
        token_ids = prepend_chat_bos(tokenizer, token_ids, body.add_special_tokens)
    elif body.prompt is not None and body.messages is None:
        if chat_fields := sorted(body.model_fields_set & CHAT_ONLY_FIELDS):
            raise ApiError(400, f"{chat_fields[0]} requires messages, not prompt.", param=chat_fields[0])
        token_ids = encode_raw_prompt(tokenizer, body.prompt, body.add_special_tokens)
    else:
        raise ApiError(400, "Set either prompt or messages.")
    return {
        "count": len(token_ids),
        "max_model_len": engine.max_model_len,
        "tokens": token_ids,
        "token_strs": list(map(tokenizer.table.name, token_ids)) if body.return_token_strs else None,
    }


def describe_tokenizer(engine: "Engine") -> Json:
    """The keys of tokenizer_config.json that clients read, and no path of the server's."""
    tokenizer = engine.tokenizer
    names = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")) | tokenizer.token_names
    return names | {"chat_template": tokenizer.chat_template, "model_max_length": engine.max_model_len}


def detokenize(engine: "Engine", fields: Any, served_names: Sequence[str]) -> Json:
    body = DetokenizeRequest.from_fields(fields)
    resolve_model_name(body.model, served_names)
    return {"prompt": engine.tokenizer.decode(body.tokens)}
