"""The result of `inspect_response`, and its view."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from toolkit.instruments.blocks import Block, Heading, Line, Table
from toolkit.instruments.report import Report
from toolkit.instruments.saved_keys import saved_keys, to_saved_dict
from toolkit.instruments.token_view import Inline, TokenLabel, format_count, truncate_text

MAX_VISIBLE_FAULTS = 10
MAX_VISIBLE_CHOICES = 4
MAX_VISIBLE_TOKENS = 120
MAX_VISIBLE_CHARACTERS = 600


@saved_keys(kind="kind", message="message", cause="cause", choice="choice")
@dataclass(frozen=True)
class Fault:
    kind: str
    message: str
    cause: str  # the likely one
    choice: int | None = None  # None if it concerns the whole response


@saved_keys(
    index="index",
    text="text",
    reasoning="reasoning",
    calls="calls",
    finish_reason="finish_reason",
    tokens="tokens",
)
@dataclass(frozen=True)
class InspectedChoice:
    index: int
    text: str
    reasoning: str
    calls: list[tuple[str, str]]  # name and arguments
    finish_reason: str | None
    tokens: list[bytes]  # from the token ids or the logprob entries, if any


@saved_keys(faults="faults", choices="choices", notes="notes")
@dataclass(frozen=True, repr=False)
class ResponseInspection(Report):
    """The result of `inspect_response`.

    Attributes:
        faults: Each fault's `kind`, `message`, likely `cause` and `choice` index. Causes precede their
            symptoms.
        choices: Each choice's `text`, `reasoning`, `calls`, `finish_reason` and `tokens`, joined over the
            stream.
        notes: What could not be checked, and remarks that are not faults.
    """

    kind = "response-inspection"

    faults: list[Fault]
    choices: list[InspectedChoice]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return not self.faults

    @property
    def cause(self) -> str | None:
        """The likely cause of the first fault."""
        return self.faults[0].cause if self.faults else None

    @property
    def finding(self) -> str:
        if self.faults:
            return self.faults[0].message
        token_count = sum(len(choice.tokens) for choice in self.choices)
        tokens = f" with {format_count(token_count, 'token')}" if token_count else ""
        return f"No fault was found in {format_count(len(self.choices), 'choice')}{tokens}."

    def build_blocks(self) -> Iterator[Block]:
        has_several_choices = len(self.choices) > 1
        for index, fault in enumerate(self.faults[:MAX_VISIBLE_FAULTS]):
            location = (
                f" in choice {fault.choice}" if has_several_choices and fault.choice is not None else ""
            )
            if index:
                yield Line(fault.message, "bad")
            yield Line([TokenLabel(fault.kind, "bad"), f"{location} Likely cause: {fault.cause}"])
        if len(self.faults) > MAX_VISIBLE_FAULTS:
            yield Line(f"… and {len(self.faults) - MAX_VISIBLE_FAULTS:,} more; to_frame() lists every fault.")
        for choice in self.choices[:MAX_VISIBLE_CHOICES]:
            yield Heading(f"Choice {choice.index}" if has_several_choices else "The response")
            yield Table(["", ""], _build_choice_rows(choice))
        yield from (Line(note, "muted") for note in self.notes[:MAX_VISIBLE_FAULTS])

    def to_records(self) -> list[dict[str, Any]]:
        return list(map(to_saved_dict, self.faults))

    def to_details(self) -> dict[str, Any]:
        return to_saved_dict(self)


def _build_choice_rows(choice: InspectedChoice) -> list[list[Inline]]:
    texts = [("reasoning", choice.reasoning), ("text", choice.text)]
    texts += [("call", f"{name}({arguments})") for name, arguments in choice.calls]
    rows: list[list[Inline]] = [
        [name, truncate_text(text, MAX_VISIBLE_CHARACTERS)] for name, text in texts if text
    ]
    if choice.tokens:
        labels = [TokenLabel(token) for token in choice.tokens[:MAX_VISIBLE_TOKENS]]
        rows.append(["tokens", [labels, "…" * (len(choice.tokens) > MAX_VISIBLE_TOKENS)]])
    return [*rows, ["finish_reason", choice.finish_reason or "none"]]
