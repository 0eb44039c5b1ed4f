"""The response object and the stream events of the Responses API."""

import secrets
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, count, takewhile
from typing import Any

from toolkit.output.records import Chunk, FinishReason, Token
from toolkit.protocol.blocks import BlockEvent, BlockSplitter, OutputBlock, split_output
from toolkit.protocol.errors import Json, build_error_body
from toolkit.protocol.generation import ResponseBuilder, ResponseContext, Usage, encode_named_event

ID_PREFIX_BY_KIND = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENT_PREFIX_BY_KIND = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


class ResponsesBuilder(ResponseBuilder):
    def __init__(self, settings: Json, context: ResponseContext) -> None:
        self._id = secrets.token_hex(12)
        self._metadata = settings | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": context.model_name,
            "store": False,
        }
        self._splitter, self._sequence_numbers = BlockSplitter(), count()
        self._tokens: list[Token] = []
        self._finish_reason: FinishReason | None = None

    def build_response(self, choices: Sequence[Chunk], usage: Usage) -> Json:
        (output,) = choices
        self._tokens, self._finish_reason = output.tokens, output.finish_reason
        return self._build_final_response(split_output(output), usage)

    def encode_stream_start(self) -> bytes:
        response = self._build_response_object("in_progress")
        return b"".join(
            self._encode_event(name, response=response)
            for name in ("response.created", "response.in_progress")
        )

    def encode_chunk(self, chunk: Chunk) -> bytes:
        self._tokens += chunk.tokens
        self._finish_reason = chunk.finish_reason
        return b"".join(self._encode_block_events(self._splitter.push_chunk(chunk), "completed"))

    def encode_stream_end(self, usage: Usage) -> bytes:
        events = b"".join(self._encode_block_events(self._splitter.finish(), self._final_status))
        response = self._build_final_response(self._splitter.blocks, usage)
        return events + self._encode_event(f"response.{self._final_status}", response=response)

    def encode_stream_error(self, error: BaseException) -> bytes:
        """The openai client raises at an event with an `error` key; others wait for `response.failed`."""
        detail = build_error_body(error)[1]["error"]
        fields = {key: detail[key] for key in ("code", "message", "param")}
        response = self._build_response_object(
            "failed",
            output=self._build_items(self._splitter.blocks, "incomplete"),
            error={"code": "server_error", "message": detail["message"]},
        )
        error_event = self._encode_event("error", **fields, error=detail)
        return error_event + self._encode_event("response.failed", response=response)

    @property
    def _final_status(self) -> str:
        return "incomplete" if self._finish_reason == "length" else "completed"

    def _build_response_object(self, status: str, **fields: Any) -> Json:
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        defaults: Json = {
            "status": status,
            "output": [],
            "error": None,
            "incomplete_details": details,
            "usage": None,
        }
        return self._metadata | defaults | fields

    def _build_final_response(self, blocks: Sequence[OutputBlock], usage: Usage) -> Json:
        reasoning = "".join(block.text for block in blocks if block.kind == "reasoning")
        return self._build_response_object(
            self._final_status,
            output=self._build_items(blocks, self._final_status),
            usage={
                "input_tokens": usage.num_prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.num_cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.num_output_tokens,
                "output_tokens_details": {
                    "reasoning_tokens": _count_reasoning_tokens(self._tokens, reasoning)
                },
                "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
            },
        )

    def _build_items(self, blocks: Sequence[OutputBlock], last_status: str) -> list[Json]:
        return [
            self._build_item(block, last_status if block is blocks[-1] else "completed") for block in blocks
        ]

    def _format_item_id(self, block: OutputBlock) -> str:
        return f"{ID_PREFIX_BY_KIND[block.kind]}_{self._id}{block.index:04x}"

    def _build_item(self, block: OutputBlock, status: str) -> Json:
        item: Json = {"id": self._format_item_id(block), "status": status}
        if block.kind == "call":
            call = {"call_id": block.call.id, "name": block.call.name, "arguments": block.text}
            return item | {"type": "function_call", **call}
        content = [] if status == "in_progress" else [_build_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": content}
        return item | {"type": "message", "role": "assistant", "content": content}

    def _encode_block_events(self, events: Iterable[BlockEvent], stop_status: str) -> Iterator[bytes]:
        for event, block in events:
            prefix, has_part = EVENT_PREFIX_BY_KIND[block.kind], block.kind != "call"
            location: Json = {"item_id": self._format_item_id(block), "output_index": block.index}
            if has_part:
                location["content_index"] = 0
            logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
            if event == "start":
                item = self._build_item(block, "in_progress")
                yield self._encode_event("response.output_item.added", output_index=block.index, item=item)
                if has_part:
                    yield self._encode_event(
                        "response.content_part.added", **location, part=_build_part(block)
                    )
            elif event == "delta":
                yield self._encode_event(f"{prefix}.delta", **location, delta=block.deltas[-1], **logprobs)
            else:
                if has_part:
                    yield self._encode_event(f"{prefix}.done", **location, text=block.text, **logprobs)
                    yield self._encode_event(
                        "response.content_part.done", **location, part=_build_part(block)
                    )
                else:
                    call = {"name": block.call.name, "arguments": block.text}
                    yield self._encode_event(f"{prefix}.done", **location, **call)
                item = self._build_item(block, stop_status)
                yield self._encode_event("response.output_item.done", output_index=block.index, item=item)

    def _encode_event(self, event_type: str, /, **fields: Any) -> bytes:
        return encode_named_event(event_type, sequence_number=next(self._sequence_numbers), **fields)


def _build_part(block: OutputBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}


def _count_reasoning_tokens(tokens: Sequence[Token], reasoning: str) -> int:
    """The tokens from the start of the output through the last byte of its reasoning."""
    if not reasoning:
        return 0
    data = reasoning.encode()
    end = max(b"".join(token.bytes for token in tokens).find(data), 0) + len(data)
    start_offsets = accumulate((len(token.bytes) for token in tokens[:-1]), initial=0)
    return sum(1 for _ in takewhile(lambda offset: offset < end, start_offsets))
