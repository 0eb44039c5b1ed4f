"""Builders for chat messages, and views of the prompts that they encode to."""

from tests.tokens import reference_tokenizers
from tests.tokens.real import load_with_template
from toolkit.tokens.table import TokenKind


def create_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


def create_text_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def create_tools(text="Wetter für <b>eine</b> Stadt"):
    schema = {"type": "object", "properties": {"city": {"type": "string", "description": text}}}
    return [{"type": "function", "function": {"name": "weather", "description": text, "parameters": schema}}]


def create_tool_chat(arguments, result='{"sky": "clear"}', call_id="abcDEF123", question="Weather?"):
    call = {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        create_message("user", question),
        create_message("assistant", "", tool_calls=[call]),
        create_message("tool", result, tool_call_id=call_id),
    ]


def encode_with_transformers(name, template, messages, **settings):
    settings = {"add_generation_prompt": True, "return_dict": False, **settings}
    reference = reference_tokenizers.load_transformers_tokenizer(name)
    return reference.apply_chat_template(
        messages, chat_template=reference_tokenizers.read_template(template), **settings
    )


def load_with_named_template(name, template):
    return load_with_template(name, reference_tokenizers.read_template(template))


def decode_with_control_tokens(tokenizer, ids):
    rows, names = tokenizer.table.rows, tokenizer.table.control_names
    return b"".join(rows[token_id] or names[token_id].encode() for token_id in ids).decode()


def list_special_ids(tokenizer, ids):
    return [token_id for token_id in ids if tokenizer.kind(token_id) != TokenKind.TEXT]
