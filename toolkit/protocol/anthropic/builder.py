"""The message object and the stream events of the Messages API."""

import json
import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import sha256

from toolkit.output.records import Chunk
from toolkit.protocol.anthropic.errors import build_anthropic_error_body
from toolkit.protocol.blocks import BlockEvent, BlockSplitter, OutputBlock, split_output
from toolkit.protocol.errors import ApiError, Json
from toolkit.protocol.generation import ResponseBuilder, ResponseContext, Usage, encode_named_event
from toolkit.protocol.parsing import parse_json
from toolkit.tokens.messages import RAW_ARGUMENTS_KEY

# A delta's type, and the key of its text
DELTA_FORMAT_BY_KIND = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageBuilder(ResponseBuilder):
    def __init__(self, max_tokens: int | None, omits_thinking: bool, context: ResponseContext) -> None:
        (request,) = context.engine_requests
        self._num_prompt_tokens = len(request.prompt_ids)
        self._is_clamped = max_tokens is not None and request.max_tokens < max_tokens
        self._omits_thinking = omits_thinking
        self._metadata = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": context.model_name,
        }
        self._splitter, self._last_chunk = BlockSplitter(), Chunk()

    def build_response(self, choices: Sequence[Chunk], usage: Usage) -> Json:
        (output,) = choices
        content = [self._build_block(block, is_complete=True) for block in split_output(output)]
        return self._metadata | {
            "content": content,
            **self._describe_stop(output),
            "usage": _build_usage(usage),
        }

    def encode_stream_start(self) -> bytes:
        usage = _build_usage(Usage(self._num_prompt_tokens, 0))
        fields: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return encode_named_event("message_start", message=self._metadata | fields)

    def encode_chunk(self, chunk: Chunk) -> bytes:
        self._last_chunk = chunk
        return b"".join(self._encode_block_events(self._splitter.push_chunk(chunk)))

    def encode_stream_end(self, usage: Usage) -> bytes:
        delta = self._describe_stop(self._last_chunk)
        return (
            b"".join(self._encode_block_events(self._splitter.finish()))
            + encode_named_event("message_delta", delta=delta, usage=_build_usage(usage))
            + encode_named_event("message_stop")
        )

    def encode_stream_error(self, error: BaseException) -> bytes:
        return encode_named_event("error", error=build_anthropic_error_body(error)[1]["error"])

    def _describe_stop(self, chunk: Chunk) -> Json:
        stop_sequence = chunk.stop_reason if isinstance(chunk.stop_reason, str) else None
        if chunk.finish_reason == "length":
            reason = "model_context_window_exceeded" if self._is_clamped else "max_tokens"
        elif chunk.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "end_turn" if stop_sequence is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _build_block(self, block: OutputBlock, *, is_complete: bool) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            arguments = _parse_arguments(block.text) if is_complete else {}
            return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}
        thinking = "" if self._omits_thinking else block.text
        signature = self._sign_thinking(block) if is_complete else ""
        return {"type": "thinking", "thinking": thinking, "signature": signature}

    def _sign_thinking(self, block: OutputBlock) -> str:
        """Clients drop a thinking block without a signature from the history. Nothing verifies it."""
        return sha256(b"" if self._omits_thinking else block.text.encode()).hexdigest()

    def _encode_block_events(self, events: Iterable[BlockEvent]) -> Iterator[bytes]:
        for event, block in events:
            is_thinking, index = block.kind == "reasoning", block.index
            if event == "start":
                content_block = self._build_block(block, is_complete=False)
                yield encode_named_event("content_block_start", index=index, content_block=content_block)
            elif event == "stop":
                if is_thinking:
                    delta = {"type": "signature_delta", "signature": self._sign_thinking(block)}
                    yield encode_named_event("content_block_delta", index=index, delta=delta)
                yield encode_named_event("content_block_stop", index=index)
            elif not (is_thinking and self._omits_thinking):
                delta_type, key = DELTA_FORMAT_BY_KIND[block.kind]
                delta = {"type": delta_type, key: block.deltas[-1]}
                yield encode_named_event("content_block_delta", index=index, delta=delta)


def _build_usage(usage: Usage) -> Json:
    return {"input_tokens": usage.num_prompt_tokens, "output_tokens": usage.num_output_tokens}


def _parse_arguments(text: str) -> Json:
    """`input` must be an object that a request can hold. Other text, as of a truncated call, is wrapped."""
    with suppress(ApiError, ValueError):
        arguments = parse_json(text.encode() or b"{}", allow_duplicate_keys=True)
        json.dumps(arguments, allow_nan=False)  # 1e999 parses as infinity
        if isinstance(arguments, dict):
            return arguments
    return {RAW_ARGUMENTS_KEY: text}
