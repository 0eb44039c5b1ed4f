"""Splits an output into consecutive blocks: the Responses API's items, and Anthropic's content blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from toolkit.output.records import Chunk, ToolCall

BlockKind = Literal["reasoning", "text", "call"]


@dataclass
class OutputBlock:
    kind: BlockKind
    index: int
    call: ToolCall  # the first delta of a call, which has its id and name
    deltas: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.deltas)


BlockEvent = tuple[Literal["start", "delta", "stop"], OutputBlock]
_NO_CALL = ToolCall(-1)


class BlockSplitter:
    """One block is open at a time. A "delta" event refers to the last of its block's `deltas`."""

    def __init__(self) -> None:
        self.blocks: list[OutputBlock] = []

    def push_chunk(self, chunk: Chunk) -> Iterator[BlockEvent]:
        open_call_index = self.blocks[-1].call.index if self.blocks else _NO_CALL.index
        for call in chunk.tool_calls:
            if call.index == open_call_index:  # it ends before the chunk's other parts start
                yield from self._append_delta("call", call.arguments, call)
        if chunk.reasoning:
            yield from self._append_delta("reasoning", chunk.reasoning)
        if chunk.text:
            yield from self._append_delta("text", chunk.text)
        for call in chunk.tool_calls:
            if call.index != open_call_index:
                yield from self._append_delta("call", call.arguments, call)

    def finish(self) -> Iterator[BlockEvent]:
        """An empty output gets an empty text block, since clients index the first block."""
        if not self.blocks:
            yield from self._append_delta("text", "")
        yield "stop", self.blocks[-1]

    def _append_delta(self, kind: BlockKind, text: str, call: ToolCall = _NO_CALL) -> Iterator[BlockEvent]:
        block = self.blocks[-1] if self.blocks else None
        if block is None or (block.kind, block.call.index) != (kind, call.index):
            if block:
                yield "stop", block
            block = OutputBlock(kind, len(self.blocks), call)
            self.blocks.append(block)
            yield "start", block
        if text:
            block.deltas.append(text)
            yield "delta", block


def split_output(output: Chunk) -> list[OutputBlock]:
    """The blocks of a complete output.

    >>> [(block.kind, block.text) for block in split_output(Chunk("Yes.", reasoning="Hm."))]
    [('reasoning', 'Hm.'), ('text', 'Yes.')]
    """
    splitter = BlockSplitter()
    return [block for event, block in [*splitter.push_chunk(output), *splitter.finish()] if event == "stop"]
