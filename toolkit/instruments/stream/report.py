"""The result of `trace_stream`, and its view."""

import builtins
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from toolkit.instruments.blocks import Block, Heading, Line, Plot, Table, get_hex_color
from toolkit.instruments.report import Report
from toolkit.instruments.saved_keys import saved_keys, to_saved_dict
from toolkit.instruments.stream.alignment import AlignmentView
from toolkit.instruments.token_view import Inline, TokenLabel, format_count, quote_token
from toolkit.instruments.trace_common import build_range_note, get_visible_range
from toolkit.output.holdback import HoldBackReason
from toolkit.tokens.table import TokenKind

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_VISIBLE_STEPS = 200
REASON_DESCRIPTIONS = {
    HoldBackReason.STOP: "it could begin a stop string",
    HoldBackReason.CHARACTER: "a character is incomplete",
    HoldBackReason.RULE: "nothing requires it",
}


@saved_keys(
    id="id",
    bytes="bytes",
    name="name",
    kind="kind",
    sent="sent",
    held="held",
    held_characters="held_characters",
    unfinished="unfinished",
    reason="reason",
)
@dataclass(frozen=True, slots=True)
class StreamStep:
    """One token of a `StreamTrace`, with the text that was sent and held back at its step.

    Attributes:
        id: The token id.
        bytes: The token's bytes.
        name: The token's display name.
        kind: "text", "control", "added" or "padding".
        sent: The text that was sent at this step.
        held: The text that was still held back afterwards, truncated if it is long.
        held_characters: The full length of that text.
        unfinished: The bytes of an incomplete UTF-8 character.
        reason: Why text is held back: it could begin a "stop" string, a "character" is incomplete, or only
            the server's hold-back "rule" applies.
    """

    id: int
    bytes: builtins.bytes
    name: str
    kind: TokenKind
    sent: str
    held: str
    held_characters: int
    unfinished: builtins.bytes
    reason: HoldBackReason | None


@saved_keys(step="step", offset="offset", cause="cause")
@dataclass(frozen=True, slots=True)
class TokenSplit:
    """A chunk boundary inside a token."""

    step: int
    offset: int  # in bytes, from the start of the token
    cause: HoldBackReason


@saved_keys(offset="offset", expected="expected", sent="sent")
@dataclass(frozen=True)
class Mismatch:
    """The first character offset at which the chunks differ from the tokens, and each text from there."""

    offset: int
    expected: str
    sent: str


@saved_keys(
    steps="steps",
    chunks="chunks",
    cuts="cuts",
    hold_back="hold_back",
    stop="stop",
    stopped="stopped",
    mismatch="mismatch",
    guessed="guessed",
    boundaries="boundaries",
)
@dataclass(repr=False)
class StreamTrace(Report):
    """The result of `trace_stream`.

    Attributes:
        steps: A `StreamStep` for each token.
        chunks: The text of each chunk.
        cuts: Every chunk boundary inside a token, with its `step`, its byte `offset` in the token and its
            `cause`.
        hold_back: The number of characters that the server always holds back, if that explains `cuts`.
        stop: The stop strings.
        stopped: The stop string that matched, if any.
        mismatch: The character `offset` at which the chunks first differ from the tokens, with the `expected`
            and `sent` text from there. None if they agree.
        guessed: Whether the ids come from re-encoding the chunks, and so may differ from the model's.
        boundaries: The byte offset of each chunk's end.
    """

    kind = "stream-trace"

    steps: list[StreamStep]
    chunks: list[str]
    cuts: list[TokenSplit]
    hold_back: int | None
    stop: Sequence[str]
    stopped: str | None
    mismatch: Mismatch | None
    guessed: bool
    boundaries: list[int]

    @property
    def ok(self) -> bool:
        return not (
            self.mismatch or self._has_unexplained_replacement() or (self.cuts and self._are_splits_certain())
        )

    @property
    def finding(self) -> str:
        problems = [self._describe_splits()] if self.cuts else []
        problems += [self._describe_mismatch(self.mismatch)] if self.mismatch else []
        if self._has_unexplained_replacement():
            problems.append(
                "the chunks contain U+FFFD, as when a server decodes part of a character: "
                "pass the ids to tell whether the model generated it"
            )
        if problems:
            sentence = "; and ".join(problems)
            return f"{sentence[0].upper()}{sentence[1:]}."
        ending = f", until the stop string {quote_token(self.stopped)}" if self.stopped else ""
        sizes = f"{format_count(len(self.steps), 'token')} in {format_count(len(self.chunks), 'chunk')}"
        return f"Every chunk contains whole tokens: {sizes}{ending}."

    def _has_unexplained_replacement(self) -> bool:
        """Without ids, the expected text comes from the chunks, so U+FFFD causes no mismatch."""
        return self.guessed and not self.mismatch and any("\ufffd" in chunk for chunk in self.chunks)

    def _are_splits_certain(self) -> bool:
        """A model may generate a non-canonical tokenization of a word, but a marker is one token."""
        return (
            not self.guessed or bool(self.hold_back) or self._get_most_severe_split().kind is TokenKind.ADDED
        )

    def _get_most_severe_split(self) -> StreamStep:
        return max(
            (self.steps[split.step] for split in self.cuts), key=lambda step: step.kind is TokenKind.ADDED
        )

    def _describe_splits(self) -> str:
        tokens = format_count(len({split.step for split in self.cuts}), "token")
        split_tokens = f"{tokens}, such as {quote_token(self._get_most_severe_split().bytes)}"
        if self.hold_back:
            held = format_count(self.hold_back, "character")
            return f"the stream always holds back {held}, which cuts {split_tokens}"
        if not self._are_splits_certain():
            return f"the chunks split {split_tokens}, unless the model's tokenization differs: pass its ids"
        causes = {split.cause for split in self.cuts}
        explanation = (
            ""
            if HoldBackReason.RULE in causes
            else ", where " + " or ".join(REASON_DESCRIPTIONS[cause] for cause in sorted(causes))
        )
        return f"the chunks split {split_tokens}{explanation}"

    def _describe_mismatch(self, mismatch: Mismatch) -> str:
        offset = mismatch.offset
        expected, sent = quote_token(mismatch.expected[:30]), quote_token(mismatch.sent[:30])
        if self.stopped and not mismatch.expected and mismatch.sent[0] == self.stopped[0]:
            return f"the chunks leak {sent} at character {offset:,}, where the stop string begins"
        if not mismatch.sent:
            return f"the chunks lose {expected}, from character {offset:,} on"
        if mismatch.sent.startswith("\ufffd"):
            return f"the chunks break a character: at {offset:,} they contain {sent} instead of {expected}"
        return f"at character {offset:,} the chunks contain {sent} where the tokens decode to {expected}"

    def to_records(self) -> list[dict[str, Any]]:
        offsets: dict[int, list[int]] = {}
        for split in self.cuts:
            offsets.setdefault(split.step, []).append(split.offset)
        return [
            {"step": i, **to_saved_dict(step), "cuts": offsets.get(i, [])}
            for i, step in enumerate(self.steps)
        ]

    def to_details(self) -> dict[str, Any]:
        return to_saved_dict(self)

    def build_blocks(self) -> Iterator[Block]:
        yield from self._build_notes()
        if not self.steps:
            return
        visible = get_visible_range(len(self.steps), self._find_first_problem_step(), MAX_VISIBLE_STEPS)
        start = sum(len(step.bytes) for step in self.steps[: visible.start])
        tokens = [
            (self.steps[i].bytes, self.steps[i].name, f"step {i}, id {self.steps[i].id}") for i in visible
        ]
        yield AlignmentView(tokens, [boundary - start for boundary in self.boundaries])
        yield from build_range_note(visible, len(self.steps))
        if self.cuts:
            yield Heading("Tokens split across chunks")
            yield Table(["step", "id", "segments", "hold-back reason"], self._build_split_rows(), limit=12)
        if held_steps := [(i, step) for i, step in enumerate(self.steps) if step.reason]:
            yield Heading("Held-back text")
            yield Plot("Characters held back after each step", self._draw, height=1.4)
            rows = [self._build_held_row(i, step) for i, step in held_steps]
            yield Table(["step", "token", "sent", "held", "reason"], rows, limit=12)

    def _find_first_problem_step(self) -> int:
        if self.cuts:
            return self.cuts[0].step
        if not self.mismatch:
            return 0
        token_ends = list(accumulate(len(step.bytes) for step in self.steps))
        return bisect_right(token_ends, self.boundaries[-1])  # the last boundary is the mismatch's offset

    def _build_notes(self) -> Iterator[Line]:
        if self.hold_back:
            yield Line(
                f"A server does this when its longest stop string has {self.hold_back + 1} characters. "
                "Stopping by token id avoids it. The fix is to hold back whole tokens, "
                "and only while they could begin a stop string.",
                "warning",
            )
        if self.guessed:
            yield Line("No ids were given, so the tokens are the text's canonical encoding.", "muted")

    def _describe_reason(self, reason: HoldBackReason | None) -> str:
        return (
            "the fixed hold-back"
            if reason is HoldBackReason.RULE and self.hold_back
            else REASON_DESCRIPTIONS[reason or HoldBackReason.RULE]
        )

    def _build_split_rows(self) -> list[list[Inline]]:
        splits_by_step: dict[int, list[TokenSplit]] = {}
        for split in self.cuts:
            splits_by_step.setdefault(split.step, []).append(split)
        rows: list[list[Inline]] = []
        for i, splits in splits_by_step.items():
            data, offsets = self.steps[i].bytes, [split.offset for split in splits]
            segments = [
                TokenLabel(data[start:end], "bad")
                for start, end in zip([0, *offsets], [*offsets, None], strict=True)
            ]
            rows.append([i, self.steps[i].id, segments, self._describe_reason(splits[0].cause)])
        return rows

    def _build_held_row(self, i: int, step: StreamStep) -> list[Inline]:
        sent = TokenLabel(step.sent, "good") if step.sent else None
        held = TokenLabel(step.held.encode() + step.unfinished, "warning")
        return [i, TokenLabel(step.bytes or step.name), sent, held, self._describe_reason(step.reason)]

    def _draw(self, axes: "Axes") -> None:
        edges = [i - 0.5 for i in range(len(self.steps) + 1)]
        held = [step.held_characters for step in self.steps]
        axes.stairs(held, edges, fill=True, color=get_hex_color("warning"), alpha=0.45)
        axes.set(xlabel="step", ylabel="characters", xlim=(edges[0], edges[-1]))
        axes.locator_params(integer=True)
