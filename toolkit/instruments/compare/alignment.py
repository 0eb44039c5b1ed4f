"""Recovers the tokens that the candidate sampled, when it reports only text or an incomplete list."""

from dataclasses import dataclass, field, replace

from toolkit.errors import RequestError
from toolkit.instruments.compare.gaps import compute_margin, get_best_id
from toolkit.instruments.compare.target import Generation, Target, TopLogprobs
from toolkit.tokens.special_tokens import SpecialTokenSplitter

TIE_MARGIN = 0.5  # nats; bf16 rounding can swap tokens that are closer
MIN_REPAIRED_MARGIN = 0.02
MAX_REPAIRS = 8  # each costs a forward pass


@dataclass(frozen=True)
class AlignedOutput:
    ids: list[int]
    top_logprobs: list[TopLogprobs]  # the candidate's, for each id; empty where it reported none
    dropped_indices: list[int] = field(default_factory=list)  # of the ids that the response lacks
    doubled_indices: list[int] = field(default_factory=list)  # of the ids that it has twice

    @property
    def is_edited(self) -> bool:
        return bool(self.dropped_indices or self.doubled_indices)


def read_output(generation: Generation, reference: Target) -> AlignedOutput:
    """The reported ids, or else the canonical encoding of the text. It needs no forward pass."""
    tokenizer = reference.tokenizer
    ids = list(generation.token_ids or [])
    if any(token_id >= len(tokenizer) for token_id in ids):
        ids = ids[: [token_id >= len(tokenizer) for token_id in ids].index(True)]
    elif not ids and not (generation.reasoning or generation.tool_calls):
        ids = _encode_text(generation.text.partition("\ufffd")[0].encode(errors="replace"), reference)
    rows = list(generation.top_logprobs[: len(ids)])
    return AlignedOutput(ids, rows + [{}] * (len(ids) - len(rows)))


def align_greedy_output(generation: Generation, prompt_ids: list[int], reference: Target) -> AlignedOutput:
    """Use the reference's best tokens to resolve an ambiguous text, and to restore dropped tokens."""
    output = read_output(generation, reference)
    if not output.ids or (generation.token_ids and generation.has_all_token_ids):
        return output
    return _Aligner(generation, prompt_ids, reference).repair_output(output)


class _Aligner:
    def __init__(self, generation: Generation, prompt_ids: list[int], reference: Target) -> None:
        self._generation, self._prompt_ids, self._reference = generation, prompt_ids, reference
        self._token_bytes = reference.tokenizer.table.rows
        self._is_text_only = not generation.token_ids

    def repair_output(self, output: AlignedOutput) -> AlignedOutput:
        """An insertion or deletion is kept only if the whole output then agrees with the reference."""
        unedited, index, pass_count = output, 0, 0
        rows, margins = self._score_output(output)
        while index < len(margins):
            if margins[index] > MIN_REPAIRED_MARGIN and (
                repaired := self._retokenize(output, index, rows[index])
                or self._edit_token(output, index, get_best_id(rows[index]))
            ):
                if pass_count == MAX_REPAIRS:  # the remaining tokens are uncertain
                    output = replace(output, ids=output.ids[:index], top_logprobs=output.top_logprobs[:index])
                    unedited, margins = unedited if output.is_edited else output, margins[:index]
                    break
                pass_count += 1
                repaired_rows, repaired_margins = self._score_output(repaired)
                if sum(repaired_margins) < sum(margins):
                    output, rows, margins = repaired, repaired_rows, repaired_margins
                    unedited = unedited if output.is_edited else output
            index += 1
        return output if max(margins, default=0) < TIE_MARGIN else unedited

    def _score_output(self, output: AlignedOutput) -> tuple[list[TopLogprobs], list[float]]:
        """The reference's row at each token, and the margin by which it prefers another."""
        ids = self._prompt_ids + output.ids
        rows = self._reference.score_as_reference(ids, range(len(self._prompt_ids), len(ids)))
        return rows, list(map(compute_margin, rows, output.ids))

    def _retokenize(self, output: AlignedOutput, index: int, row: TopLogprobs) -> AlignedOutput | None:
        """A model can write a text in tokens that are not its canonical encoding."""
        if not self._is_text_only:
            return None
        text = b"".join(self._token_bytes[token_id] for token_id in output.ids[index:])
        is_start = not b"".join(self._token_bytes[token_id] for token_id in output.ids[:index]).strip()
        for token_id in sorted(row, key=row.__getitem__, reverse=True):
            if token_id == output.ids[index] or compute_margin(row, token_id) > TIE_MARGIN:
                break
            data = self._token_bytes[token_id] if token_id < len(self._token_bytes) else b""
            # Servers strip the whitespace at either end of a text.
            rest = data.removesuffix(data.lstrip()) + text.lstrip() if is_start else text
            if data and (rest.startswith(data) or data.rstrip() == rest):
                ids = [*output.ids[:index], token_id, *_encode_text(rest[len(data) :], self._reference)]
                return AlignedOutput(ids, [{}] * len(ids), output.dropped_indices, output.doubled_indices)
        return None

    def _edit_token(self, output: AlignedOutput, index: int, best_id: int) -> AlignedOutput | None:
        """Only a token count that disagrees with the output permits an edit."""
        ids, rows = output.ids, output.top_logprobs
        length = len([token_id for token_id in ids if token_id not in self._reference.tokenizer.eos_ids])
        expected_length = self._generation.token_count or length
        if length < expected_length and best_id < len(self._token_bytes) and self._token_bytes[best_id]:
            ids, rows = [*ids[:index], best_id, *ids[index:]], [*rows[:index], {}, *rows[index:]]
            return AlignedOutput(ids, rows, [*output.dropped_indices, index], output.doubled_indices)
        if length > expected_length and index and ids[index] == ids[index - 1]:
            ids, rows = ids[:index] + ids[index + 1 :], rows[:index] + rows[index + 1 :]
            return AlignedOutput(ids, rows, output.dropped_indices, [*output.doubled_indices, index - 1])
        return None


def _encode_text(data: bytes, reference: Target) -> list[int]:
    """`data` may start inside a character, after a token that holds that character's first bytes."""
    tokenizer = reference.tokenizer
    text = data.decode(errors="ignore")
    partial_bytes = data.removesuffix(text.encode())
    try:
        ids = [tokenizer.table.rows.index(bytes([byte])) for byte in partial_bytes]
        # A server without a parser returns markers such as <think> as text.
        for segment in SpecialTokenSplitter(tokenizer.codec.markers).split(text):
            ids += [segment] if isinstance(segment, int) else tokenizer.encode_continuation(segment)
    except (RequestError, ValueError):  # the vocabulary has no token for one of the bytes
        return []
    return ids
