"""The saved form of a grammar trace, which does not include the tokenizer or the compiled grammar."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from toolkit.instruments.blocks import Block, Line
from toolkit.instruments.data_view import build_data_blocks
from toolkit.instruments.grammar.records import Comparison, Ending, Flag, Step
from toolkit.instruments.grammar.report import build_step_table, get_tone
from toolkit.instruments.saved_keys import saved_keys, to_saved_dict
from toolkit.instruments.token_view import TokenLabel


@saved_keys(index="step", token_name="token")
@dataclass(kw_only=True)
class SavedStep(Step):
    index: int
    token_name: str


@saved_keys(
    backend="backend", flags="flags", ending="ending", unenforced="unenforced", steps="steps",
    comparison="comparison",
)  # fmt: skip
@dataclass(frozen=True)
class SavedGrammarTrace:
    backend: str
    flags: list[Flag]
    ending: Ending
    unenforced: list[str]
    steps: list[SavedStep]
    comparison: Comparison | None

    def build_blocks(self) -> Iterator[Block]:
        yield from (Line(flag.message, "warning") for flag in self.flags[1:])
        if self.steps:
            focus_index = next((flag.step for flag in self.flags if flag.step is not None), 0)
            yield from build_step_table(self.steps, focus_index, self._build_label)
        yield from build_data_blocks(to_saved_dict(self) | {"flags": None, "steps": None})

    def to_records(self) -> list[dict[str, Any]]:
        return list(map(to_saved_dict, self.steps))

    def _build_label(self, index: int) -> TokenLabel:
        step = self.steps[index]
        return TokenLabel(step.bytes or step.token_name, get_tone(step), f"id {step.id}")
