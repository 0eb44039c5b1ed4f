"""Shared by the grammar trace and the stream trace: id validation, and the range of steps to display."""

import operator
from collections.abc import Iterable

from toolkit.errors import RequestError
from toolkit.instruments.blocks import Line
from toolkit.tokens.table import TokenTable

MAX_STEPS = 200_000


def validate_token_ids(ids: Iterable[int], table: TokenTable) -> list[int]:
    """Convert a list, an array or a tensor to a list of integers that are ids of `table`."""
    try:
        token_ids = [operator.index(token_id) for token_id in ids]
    except TypeError:
        raise RequestError("ids must be a flat list of integers; pass text as text=.") from None
    if len(token_ids) > MAX_STEPS:
        raise RequestError(f"ids has {len(token_ids):,} tokens; a trace takes at most {MAX_STEPS:,}.")
    for token_id in token_ids:
        if not 0 <= token_id < len(table):
            raise RequestError(
                f"Token id {token_id} is out of range for a vocabulary of size {len(table):,}."
            )
    return token_ids


def get_visible_range(step_count: int, focus_index: int, max_steps: int) -> range:
    """At most `max_steps` step indices, about a quarter of them before `focus_index`."""
    start = max(0, min(focus_index - max_steps // 4, step_count - max_steps))
    return range(start, min(step_count, start + max_steps))


def build_range_note(visible: range, step_count: int) -> list[Line]:
    """A note on which steps are displayed, unless all of them are."""
    if len(visible) == step_count:
        return []
    steps = f"Steps {visible[0]:,} to {visible[-1]:,} of {step_count:,}"
    return [Line(f"{steps} are shown; to_frame() and to_json() include all steps.")]
