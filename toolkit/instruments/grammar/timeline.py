"""A timeline of tokens, in which selecting a token shows the details of its step."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from toolkit.instruments.blocks import Block
from toolkit.instruments.rendering import render_macro
from toolkit.instruments.token_view import TokenLabel, Tone


@dataclass(frozen=True)
class TimelineItem:
    label: TokenLabel
    grammar_label: TokenLabel | None  # the token's bytes in the grammar's table, if they differ
    panel: Sequence[Block]
    selected: bool = False


@dataclass(frozen=True)
class TokenTimeline:
    items: Sequence[TimelineItem]
    legend: Sequence[tuple[str, Tone]]
    notes: Sequence[Block]  # displayed below the timeline
    terminal_blocks: Sequence[Block]  # replace the timeline and its notes in a terminal

    def render_text(self) -> str:
        panels = [block for item in self.items if item.selected for block in item.panel]
        return "\n" + "\n".join(block.render_text() for block in [*self.terminal_blocks, *panels])

    def render_html(self) -> str:
        # Of the <details> elements that share a name, only one is open. A checksum of the content gives
        # each timeline on a page its own name, which is the same in every run.
        content = "".join(block.render_text() for block in self.terminal_blocks)
        selection = [item.selected for item in self.items]
        group_name = f"tg{zlib.crc32(f'{content}{selection}'.encode()):x}"
        return render_macro("timeline.html", "timeline", self.items, self.legend, self.notes, group_name)
