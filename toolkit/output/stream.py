"""The incremental detokenizer of one sequence: bytes -> characters -> segments -> stop strings -> hold-back.

Streamed and unstreamed output take this same path; calls to `take` only set the chunk boundaries.
"""

from collections import deque
from collections.abc import Sequence, Set

from toolkit.output.holdback import (
    HeldOutput,
    HoldBack,
    HoldBackReason,
    Progress,
    hold_back_to_token_boundary,
)
from toolkit.output.parser import ParserFactory, ReplyParser
from toolkit.output.records import Chunk, Token
from toolkit.output.stops import StopStringMatcher
from toolkit.output.utf8 import decode_utf8_prefix, get_incomplete_bytes, is_one_character
from toolkit.tokens.formats.reader import Segment, remove_sentinels
from toolkit.tokens.layout import Layout
from toolkit.tokens.table import TokenTable


class ReplyStream:
    """Converts token records to chunks.

    Tokens in `stop_ids` are reported but add no text. A stop string that ends within the first `min_tokens`
    tokens is ignored. `constrained` means that a grammar constrains the answer. The first `num_healed_bytes`
    of the output repeat the end of the prompt, so they add no text.

    >>> import toolkit as tk
    >>> from toolkit.output.logprobs import describe_token
    >>> tokenizer = tk.load_tokenizer("openai-community/gpt2")
    >>> stream = ReplyStream(tokenizer.table, Layout(), stop=["two three"])
    >>> for token_id in tokenizer.encode("one two"):
    ...     stream.push(describe_token(tokenizer.table, token_id))
    >>> stream.take().text, stream.finish().text
    ('one', ' two')
    """

    def __init__(
        self,
        table: TokenTable,
        layout: Layout,
        *,
        prompt_ids: Sequence[int] = (),
        stop: Sequence[str] = (),
        include_stop: bool = False,
        stop_ids: Set[int] = frozenset(),
        min_tokens: int = 0,
        constrained: bool = False,
        hold_back: HoldBack = hold_back_to_token_boundary,
        reasoning_parser: ParserFactory = ReplyParser,
        num_healed_bytes: int = 0,
    ) -> None:
        self.stopped: str | None = None  # the stop string that matched, in `push` or as late as `finish`
        self._token_bytes = table.rows
        self._stop_ids = stop_ids
        self._min_tokens = min_tokens
        self._num_healed_bytes = num_healed_bytes
        self._hold_back = hold_back
        self._incomplete_bytes = get_incomplete_bytes(table, prompt_ids)
        self.parser = reasoning_parser(table, layout, constrained)
        self._stop_matcher = StopStringMatcher(stop) if stop else None
        self._progress = Progress(stop, include_stop)
        self._tokens: list[Token] = []
        self._segments: deque[Segment] = deque()  # parsed, and not yet emitted
        self._num_emitted_characters = self._num_emitted_tokens = 0
        # With no stop string or marker to match, decoding is deferred to `take` and `finish`.
        self._is_lazy = not (stop or layout.has_markup)
        # A marker without bytes ends an incomplete character, which `finish` could not tell from the bytes.
        self._has_fast_path = (
            not stop
            and hold_back is hold_back_to_token_boundary
            and reasoning_parser is ReplyParser
            and all(table.rows[token_id] for token_id in self.parser.marker_texts)
        )

    def push(self, token: Token) -> None:
        """Append the next token. Do not call this once `stopped` is set."""
        self._tokens.append(token)
        if start := self._num_healed_bytes:
            self._num_healed_bytes = max(start - len(self._token_bytes[token.id]), 0)
            self._decode_token(token.id, start)
        elif not self._is_lazy:
            self._decode_token(token.id)
            self._is_lazy = self._has_fast_path and self.parser.is_finished

    def take(self) -> Chunk | None:
        """The output that can be emitted now. After a stop string has matched, `finish` returns the rest."""
        if self.stopped:
            return None
        progress = self._progress
        if self._is_lazy:
            index = progress.tokens
            if self._has_fast_path and self._num_emitted_tokens == index == len(self._tokens) - 1:
                # The common decode step: one new ASCII token, which nothing can hold back.
                token = self._tokens[index]
                data = self._token_bytes[token.id]
                if data.isascii() and not self._incomplete_bytes and token.id not in self._stop_ids:
                    progress.tokens = self._num_emitted_tokens = index + 1
                    return Chunk(data.decode(), "", [], [token])
            for token in self._tokens[index:]:
                self._decode_token(token.id)
        progress.safe = self.parser.num_parsed_characters
        if self._stop_matcher and self._stop_matcher.partial_match:
            progress.safe -= len(self._get_partial_stop())
        character_count, token_count = self._hold_back(progress)
        if character_count <= self._num_emitted_characters and token_count <= self._num_emitted_tokens:
            return None
        return self._emit_chunk(character_count, token_count)

    def finish(self) -> Chunk:
        """Flush the remaining output."""
        token_bytes, stop_ids = self._token_bytes, self._stop_ids
        tokens = self._tokens[self._progress.tokens :]
        if self._tokens and self._tokens[-1].id in stop_ids:
            self.parser.has_eos = True
        data = b"".join([token_bytes[token.id] for token in tokens if token.id not in stop_ids])
        self._parse_text((self._incomplete_bytes + data).decode(errors="replace"), is_final=True)
        self._incomplete_bytes, self._progress.tokens = b"", len(self._tokens)
        return self._emit_chunk(self._progress.characters, self._progress.tokens)

    @property
    def held(self) -> HeldOutput | None:
        """The output that the last `take` held back, and the reason."""
        pending_text = self.parser.pending_text
        text = "".join(segment.text for segment in self._segments) + pending_text
        token_count = self._progress.tokens - self._num_emitted_tokens
        if not (text or token_count or self._incomplete_bytes):
            return None
        causes = {
            HoldBackReason.STOP: self._get_partial_stop(),
            HoldBackReason.MARKUP: pending_text,
            HoldBackReason.CHARACTER: self._incomplete_bytes,
        }
        reason = next((reason for reason, cause in causes.items() if cause), HoldBackReason.RULE)
        return HeldOutput(reason, text, self._incomplete_bytes, token_count)

    def _decode_token(self, token_id: int, start: int = 0) -> None:
        progress = self._progress
        if token_id not in self._stop_ids:
            marker, data = self.parser.marker_texts.get(token_id), self._token_bytes[token_id][start:]
            if self._incomplete_bytes and (marker or not is_one_character(self._incomplete_bytes + data[:1])):
                self._flush_incomplete_bytes()
            if marker:
                self._parse_text(marker)
            elif data.isascii() and not self._incomplete_bytes:
                if data:
                    self._parse_text(data.decode())
            elif data:
                text, self._incomplete_bytes = decode_utf8_prefix(self._incomplete_bytes + data)
                self._parse_text(text)
        progress.tokens += 1
        if not self._incomplete_bytes:
            progress.boundaries.append((progress.characters, progress.tokens))

    def _flush_incomplete_bytes(self) -> None:
        """The next token cannot complete the character: decode it as U+FFFD, and record a boundary."""
        self._parse_text(self._incomplete_bytes.decode(errors="replace"))
        self._incomplete_bytes = b""
        self._progress.boundaries.append((self._progress.characters, self._progress.tokens))

    def _parse_text(self, text: str, is_final: bool = False) -> None:
        if self.stopped:
            return
        progress, matcher = self._progress, self._stop_matcher
        progress.characters += len(text if text.isascii() else remove_sentinels(text))
        if matcher is None:
            self._segments += self.parser.read(text, is_final)
            return
        if progress.tokens < self._min_tokens:
            matcher.ignore_until = progress.characters
        for segment in self.parser.read(text, is_final):
            self._segments.append(segment)
            if segment.kind == "text" and (match := matcher.search(segment.text, segment.offset)):
                self.stopped, start = match
                end = start + len(self.stopped) if progress.include_stop else start
                self._segments = deque(self._pop_segments(end))
                return

    def _get_partial_stop(self) -> str:
        """The suffix of the parsed text that a stop string may still remove."""
        matcher = self._stop_matcher
        if matcher and not self._progress.include_stop and matcher.end == self.parser.num_parsed_characters:
            return matcher.partial_match
        return ""

    def _pop_segments(self, end: int) -> list[Segment]:
        """Remove and return the queued text before the character offset `end`."""
        queue, popped = self._segments, []
        while queue and queue[0].offset < end:
            segment = queue.popleft()
            length = end - segment.offset
            if length < len(segment.text) and segment.is_verbatim:
                queue.appendleft(Segment(end, segment.text[length:], segment.kind, segment.call_index))
                segment.text = segment.text[:length]
            popped.append(segment)
        return popped

    def _emit_chunk(self, character_count: int, token_count: int) -> Chunk:
        tokens = self._tokens[self._num_emitted_tokens : token_count]
        self._num_emitted_characters, self._num_emitted_tokens = character_count, token_count
        return self.parser.chunk(self._pop_segments(character_count), tokens)
