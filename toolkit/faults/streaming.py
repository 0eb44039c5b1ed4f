"""The streaming bug: hold-back policies that count characters, and the reasoning parser that they break."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from toolkit.output.holdback import Progress, StreamOffset
from toolkit.output.logprobs import describe_token
from toolkit.output.parser import ReplyParser
from toolkit.output.records import Chunk, Token
from toolkit.output.stream import ReplyStream
from toolkit.tokens.formats.reader import Segment
from toolkit.tokens.layout import Layout
from toolkit.tokens.table import TokenTable


def fixed_count(progress: Progress) -> StreamOffset:
    """vLLM 0.8.5: hold back the longest stop string's length minus one. Token ids are not held back."""
    character_count, _ = progress.boundaries[-1]
    if progress.stop and not progress.include_stop:
        character_count -= max(map(len, progress.stop)) - 1
    return max(character_count, 0), progress.tokens


def matching_suffix(progress: Progress) -> StreamOffset:
    """The common fix: hold back only a prefix of a stop string, even if that splits a token."""
    return progress.safe, progress.tokens


def no_hold_back(progress: Progress) -> StreamOffset:
    """Hold nothing back, so the prefix of a stop string leaks."""
    return progress.boundaries[-1][0], progress.tokens


class DeltaParser(ReplyParser):
    """vLLM 0.8.5's `deepseek_r1` parser. It runs after the hold-back, and assumes that a chunk's ids
    match its text. It handles only single-token tags; `ReplyParser` handles the others.
    """

    def __init__(self, table: TokenTable, layout: Layout, constrained: bool) -> None:
        thinking = layout.thinking
        self._thinking = thinking if thinking and None not in (thinking.open.id, thinking.close.id) else None
        self._is_closed = False
        super().__init__(table, replace(layout, thinking=None) if self._thinking else layout, constrained)

    def chunk(self, segments: Sequence[Segment], tokens: list[Token]) -> Chunk:
        chunk = super().chunk(segments, tokens)
        if self._thinking is None or self._is_closed:
            return chunk
        opening, closing = self._thinking.open, self._thinking.close
        self._is_closed = closing.id in chunk.token_ids
        if chunk.token_ids in ([opening.id], [closing.id]):
            return replace(chunk, text="")  # the bug: the text is dropped because the ids are a lone tag
        if not self._is_closed:
            return replace(chunk, text="", reasoning=chunk.text)
        reasoning, _, text = chunk.text.partition(closing.text)
        return replace(chunk, text=text, reasoning=reasoning.removeprefix(opening.text))


def replay(
    table: TokenTable, ids: Sequence[int], layout: Layout | None = None, **options: Any
) -> list[Chunk]:
    """Stream `ids`, and return one chunk, possibly empty, for each. `options` are ReplyStream's.

    >>> import toolkit as tk
    >>> tokenizer = tk.load_tokenizer("openai-community/gpt2")
    >>> chunks = replay(tokenizer.table, tokenizer.encode("one two"), stop=["END"], hold_back=fixed_count)
    >>> [chunk.text for chunk in chunks]
    ['o', 'ne two']
    """
    stream = ReplyStream(table, layout or Layout(), **options)
    chunks: list[Chunk] = []
    for count, token_id in enumerate(ids, 1):
        stream.push(describe_token(table, token_id))
        if stream.stopped or count == len(ids) or token_id in options.get("stop_ids", ()):
            return [*chunks, stream.finish()]
        chunks.append(stream.take() or Chunk())
    return chunks
