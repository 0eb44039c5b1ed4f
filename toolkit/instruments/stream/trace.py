"""Compare a stream's chunk boundaries with its token boundaries."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, zip_longest

from toolkit.engine.options import Options
from toolkit.errors import RequestError
from toolkit.hub import Source
from toolkit.instruments.hold_back import infer_hold_back
from toolkit.instruments.input_limits import check_text_size
from toolkit.instruments.stream.report import Mismatch, StreamStep, StreamTrace, TokenSplit
from toolkit.instruments.trace_common import validate_token_ids
from toolkit.output.holdback import HeldOutput, HoldBack, HoldBackReason, hold_back_to_token_boundary
from toolkit.output.logprobs import describe_token
from toolkit.output.stream import ReplyStream
from toolkit.output.utf8 import decode_utf8_prefix
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit.tokens.layout import Layout
from toolkit.tokens.messages import check_text
from toolkit.tokens.special_tokens import SpecialTokenSplitter
from toolkit.tokens.table import TokenKind, TokenTable

MAX_EXCERPT_CHARACTERS = 200  # of held-back or mismatched text in a report


def trace_stream(
    tokenizer: Tokenizer | Source,
    ids: Iterable[int] | None = None,
    *,
    text: str | None = None,
    chunks: Iterable[str] | None = None,
    stop: str | Sequence[str] = (),
    include_stop: bool = False,
    hold_back: HoldBack = hold_back_to_token_boundary,
) -> StreamTrace:
    """Stream ids or a text as the engine would, or analyze the `chunks` that another server sent.

    Args:
        tokenizer: A `Tokenizer`, a hub id or a path.
        ids, text: The reply's token ids or its text. With neither, `chunks` are joined and re-encoded.
        chunks: The text of each chunk that a server sent.
        stop: The request's stop strings.
        include_stop: Keep the matched stop string in the text.
        hold_back: The hold-back rule to simulate. It cannot be combined with `chunks`.

    Returns:
        A report with the `steps`, the chunk boundaries inside tokens (`cuts`), any fixed `hold_back`,
        and any `mismatch` between the chunks and the tokens.

    Example:
        >>> import toolkit as tk
        >>> trace = tk.trace_stream("openai-community/gpt2", text="one two", chunks=["one t", "wo"])
        >>> [(cut.step, cut.offset) for cut in trace.cuts]
        [(1, 2)]
    """
    tokenizer = load_tokenizer(tokenizer)
    table, stops = tokenizer.table, Options.from_kwargs({"stop": stop}, {}).stop
    captured_chunks = None if chunks is None else _check_chunks(chunks, hold_back)
    check_text_size(text, "The text")
    check_text_size(captured_chunks, "The text of the chunks")
    if ids is not None and text is not None:
        raise RequestError("Pass either ids or text, not both.")
    are_ids_inferred = ids is None and captured_chunks is not None
    if ids is None:
        if text is None and captured_chunks is None:
            raise RequestError("Pass ids, text or chunks to trace.")
        if text is None and not any(captured_chunks or ()):
            raise RequestError("chunks contains no text, so there is nothing to trace.")
        ids = _encode_reply(
            tokenizer, "".join(captured_chunks or ()) if text is None else text, exact=are_ids_inferred
        )
    ids = validate_token_ids(ids, table)

    def simulate(rule: HoldBack) -> _StreamSimulation:
        stream = ReplyStream(table, Layout(), stop=stops, include_stop=include_stop, hold_back=rule)
        return _StreamSimulation(stream, table, ids)

    reference = simulate(hold_back_to_token_boundary)
    sent_chunks = (
        captured_chunks
        if captured_chunks is not None
        else (reference if hold_back is hold_back_to_token_boundary else simulate(hold_back)).chunks
    )
    offset_map = _OffsetMap(table, ids[: len(reference.chunks)])
    expected = "".join(reference.chunks)
    # A decoder may drop the first space only if the encoder adds one, as SentencePiece does.
    dropped_space_count = int(
        tokenizer.prefix_space
        and any(sent_chunks)
        and _count_leading_spaces(expected) == _count_leading_spaces("".join(sent_chunks)) + 1
    )
    chunk_ends = [dropped_space_count + end if end else 0 for end in accumulate(map(len, sent_chunks))]
    mismatch = _find_mismatch(expected, " " * dropped_space_count + "".join(sent_chunks))
    matching_length = mismatch.offset if mismatch else len(expected)
    boundaries = sorted({end for end in chunk_ends if 0 < end < matching_length})

    fixed_hold_back = None
    if splits := list(offset_map.find_splits(boundaries)):
        fixed_hold_back = infer_hold_back(
            boundaries, offset_map.character_counts, max(map(len, stops), default=1) - 1
        )
    sent_counts = _count_sent_chunks(chunk_ends, offset_map.character_counts, fixed_hold_back or 0)
    return StreamTrace(
        steps=list(_build_steps(offset_map, sent_counts, chunk_ends, sent_chunks, reference.required_holds)),
        chunks=[chunk for chunk in sent_chunks if chunk],
        cuts=[
            TokenSplit(step, offset, _get_split_cause(reference.required_holds[step], fixed_hold_back))
            for step, offset in splits
        ],
        hold_back=fixed_hold_back,
        stop=stops,
        stopped=reference.stopped,
        mismatch=mismatch,
        guessed=are_ids_inferred,
        boundaries=[offset_map.byte_offsets[end] for end in [*boundaries, matching_length]],
    )


class _StreamSimulation:
    """Runs the engine's detokenizer on `ids`, one token per step. The last step finishes the reply."""

    def __init__(self, stream: ReplyStream, table: TokenTable, ids: list[int]) -> None:
        self.chunks: list[str] = []
        self.required_holds: list[HeldOutput | None] = []
        for step, token_id in enumerate(ids, 1):
            stream.push(describe_token(table, token_id))
            chunk = stream.finish() if stream.stopped or step == len(ids) else stream.take()
            self.chunks.append(chunk.text if chunk else "")
            self.required_holds.append(None if stream.stopped else stream.held)
            if stream.stopped:
                break
        self.stopped = stream.stopped


class _OffsetMap:
    """Converts between character offsets (for chunks) and byte offsets (for tokens)."""

    def __init__(self, table: TokenTable, ids: list[int]) -> None:
        self.table, self.ids = table, ids
        data = b"".join(table.rows[token_id] for token_id in ids)
        self.text = data.decode(errors="replace")
        self.token_ends = list(accumulate(len(table.rows[token_id]) for token_id in ids))
        self.byte_offsets = [0]  # of each character and of the end of the text
        incomplete_bytes = b""
        for index in range(len(data)):
            characters, incomplete_bytes = decode_utf8_prefix(incomplete_bytes + data[index : index + 1])
            end = index + 1 - len(incomplete_bytes)
            self.byte_offsets += range(end + 1 - len(characters), end + 1)
        self.byte_offsets += [len(data)] * bool(incomplete_bytes)
        # The number of complete characters after each token.
        self.character_counts = [bisect_right(self.byte_offsets, end) - 1 for end in self.token_ends]

    def find_splits(self, boundaries: list[int]) -> Iterator[tuple[int, int]]:
        """For each boundary inside a token, yield the token's step and the byte offset in the token."""
        for boundary in boundaries:
            offset = self.byte_offsets[boundary]
            step = bisect_left(self.token_ends, offset)
            if offset < self.token_ends[step]:
                yield step, offset - (self.token_ends[step - 1] if step else 0)


def _count_sent_chunks(chunk_ends: list[int], character_counts: list[int], hold_back: int) -> list[int]:
    """The cumulative chunk count after each step: one per step if possible, else each at its earliest."""
    if len(chunk_ends) == len(character_counts) and all(map(int.__le__, chunk_ends, character_counts)):
        return list(range(1, len(character_counts) + 1))
    counts = [bisect_right(chunk_ends, characters - hold_back) for characters in character_counts[:-1]]
    return [*counts, len(chunk_ends)]


def _build_steps(
    offset_map: _OffsetMap,
    sent_counts: list[int],
    chunk_ends: list[int],
    chunks: list[str],
    required_holds: list[HeldOutput | None],
) -> Iterator[StreamStep]:
    table, previous_count = offset_map.table, 0
    for step, (token_id, character_count, required_hold) in enumerate(
        zip(offset_map.ids, offset_map.character_counts, required_holds, strict=True)
    ):
        sent_count = sent_counts[step]
        start = chunk_ends[sent_count - 1] if sent_count else 0
        length = 0 if step == len(required_holds) - 1 else max(0, character_count - start)
        reason = HoldBackReason.RULE if length > len(required_hold.text if required_hold else "") else None
        if required_hold and not reason and (length or required_hold.unfinished):
            reason = required_hold.reason
        yield StreamStep(
            id=token_id,
            bytes=table.rows[token_id],
            name=table.name(token_id),
            kind=table.kinds[token_id],
            sent="".join(chunks[previous_count:sent_count]),
            held=offset_map.text[start : start + min(length, MAX_EXCERPT_CHARACTERS)],
            held_characters=length,
            unfinished=required_hold.unfinished if required_hold else b"",
            reason=reason,
        )
        previous_count = sent_count


def _get_split_cause(required_hold: HeldOutput | None, fixed_hold_back: int | None) -> HoldBackReason:
    return required_hold.reason if required_hold and not fixed_hold_back else HoldBackReason.RULE


def _count_leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))


def _find_mismatch(expected: str, sent: str) -> Mismatch | None:
    if sent == expected:
        return None
    index = next(i for i, (a, b) in enumerate(zip_longest(expected, sent)) if a != b)
    return Mismatch(
        index, expected[index : index + MAX_EXCERPT_CHARACTERS], sent[index : index + MAX_EXCERPT_CHARACTERS]
    )


def _encode_reply(tokenizer: Tokenizer, text: str, exact: bool) -> list[int]:
    """Encode `text` as a model would generate it: a marker such as `<think>` is one token.

    Set `exact` if chunks are compared with the result, so that a lossy encoder is not reported as a
    server error.
    """
    check_text(text)
    markers = {
        name: id for name, id in tokenizer.codec.markers.items() if tokenizer.kind(id) is TokenKind.ADDED
    }
    # In a lossy vocabulary such as T5's, the prefix is the only space that a word has.
    encode = tokenizer.encode if tokenizer.lossy else tokenizer.encode_continuation
    ids: list[int] = []
    for piece in SpecialTokenSplitter(markers).split(text):
        ids += encode(piece) if isinstance(piece, str) else [piece]
    if exact and tokenizer.lossy and tokenizer.decode(ids) != text.removeprefix(" "):
        raise RequestError(f"{tokenizer.name} cannot encode this text losslessly; pass the reply's ids.")
    return ids


def _check_chunks(chunks: Iterable[str], hold_back: HoldBack) -> list[str]:
    if hold_back is not hold_back_to_token_boundary:
        raise RequestError("hold_back cannot be combined with chunks, which are traced as captured.")
    chunk_list = list(chunks) if isinstance(chunks, Iterable) and not isinstance(chunks, str) else None
    if chunk_list is None or not all(isinstance(chunk, str) for chunk in chunk_list):
        raise RequestError("chunks must be a list of strings, one for each chunk.")
    return chunk_list
