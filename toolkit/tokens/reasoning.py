"""The tags that delimit reasoning, and reasoning blocks in the text of an assistant message."""

import re
from collections.abc import Container
from typing import NamedTuple


class ReasoningTags(NamedTuple):
    open: str
    close: str

    def occur_in(self, text: str) -> bool:
        return self.open in text or self.close in text


THINK_TAGS = ReasoningTags("<think>", "</think>")
MISTRAL_THINK_TAGS = ReasoningTags("[THINK]", "[/THINK]")


class ReasoningBlock(NamedTuple):
    """A partition of a message's text: the fields concatenate to the original."""

    opening: str  # the opening tag, with any whitespace before it
    reasoning: str
    closing: str  # empty if the block is still open
    answer: str


def find_reasoning_tags(markers: Container[str], template: str | None) -> ReasoningTags | None:
    """The tags that the template contains, or else those among the vocabulary's `markers`."""
    candidates = (MISTRAL_THINK_TAGS, THINK_TAGS)
    in_template = [tags for tags in candidates if tags.occur_in(template or "")]
    in_vocabulary = [tags for tags in candidates if tags.close in markers]
    return next(iter(in_template + in_vocabulary), None)


def split_reasoning_block(text: str, tags: ReasoningTags, allow_open: bool) -> ReasoningBlock | None:
    """The block at the start of `text`. Without its closing tag it counts only if `allow_open` is set."""
    opening = re.match(rf"\s*{re.escape(tags.open)}", text)
    if opening is None:
        return None
    block = ReasoningBlock(opening[0], *text[opening.end() :].partition(tags.close))
    return block if block.closing or allow_open else None
