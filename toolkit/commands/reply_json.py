"""The output of `tokenglass generate --json`. Its keys are a released format, so they are literals."""

import json
from typing import Any

from toolkit.output.records import Reply, Token


def serialize_reply(reply: Reply) -> str:
    prompt_tokens = reply.prompt_tokens
    document = {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tool_calls": [
            {"index": call.index, "id": call.id, "name": call.name, "arguments": call.arguments}
            for call in reply.tool_calls
        ],
        "tokens": list(map(_encode_token, reply.tokens)),
        "index": reply.index,
        "prompt_tokens": None if prompt_tokens is None else list(map(_encode_token, prompt_tokens)),
        "finish_reason": reply.finish_reason,
        "stop_reason": reply.stop_reason,
        "error": reply.error,
        # Python parses 1e999 as infinity, which JSON cannot represent.
        "parsed": json.loads(json.dumps(reply.parsed), parse_constant=lambda _: None),
        "prompt_ids": reply.prompt_ids,
    }
    return json.dumps(document)


def _encode_token(token: Token) -> dict[str, Any]:
    return {
        "id": token.id,
        "bytes": list(token.bytes),
        "name": token.name,
        "logprob": token.logprob,
        "top": list(map(_encode_token, token.top)),
        "forced": token.forced,
    }
