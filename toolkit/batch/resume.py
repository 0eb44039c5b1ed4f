"""Matches the rows of an earlier run to the lines of an input that may have been edited since."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from toolkit.batch.processing import Line, is_malformed


class StoredRow(NamedTuple):
    line_number: int
    request_fingerprint: int | None  # None if the row belongs to another model or input
    error_message: str | None


@dataclass
class ResumePlan:
    """Stored rows are identified by the line number that they hold, which is unique in an output."""

    is_done: bytearray  # indexed by the input's line numbers
    kept_errors: dict[int, str] = field(default_factory=dict)
    renumbered: dict[int, int] = field(default_factory=dict)
    retried: set[int] = field(default_factory=set)  # error rows to remove
    superseded: set[int] = field(
        default_factory=set
    )  # successful rows whose request is no longer in the input
    matches_input: bool = False  # whether any row's request is in the input

    @property
    def needs_rewrite(self) -> bool:
        return bool(self.renumbered or self.retried or self.superseded)


def plan_resume(rows: Iterable[StoredRow], lines: Iterable[Line], fingerprints: Sequence[int]) -> ResumePlan:
    """`fingerprints` is indexed by line number, and is 0 where there is no request."""
    plan = ResumePlan(bytearray(len(fingerprints)))
    unmatched_rows: defaultdict[int | None, deque[int]] = defaultdict(deque)
    for line_number, fingerprint, error_message in rows:
        if line_number < len(fingerprints) and fingerprint and fingerprint == fingerprints[line_number]:
            plan.is_done[line_number] = plan.matches_input = True
            if error_message is not None:
                plan.kept_errors[line_number] = error_message
        elif error_message is None:
            unmatched_rows[fingerprint].append(line_number)
        else:
            plan.retried.add(line_number)

    # Any other error may depend on settings such as max_model_len, or on sampling.
    for line in lines if plan.kept_errors else ():
        if line.number in plan.kept_errors and not is_malformed(line.data):
            del plan.kept_errors[line.number]
            plan.is_done[line.number] = False
            plan.retried.add(line.number)

    for line_number, fingerprint in enumerate(fingerprints if unmatched_rows else ()):
        if fingerprint and not plan.is_done[line_number] and (candidates := unmatched_rows.get(fingerprint)):
            plan.renumbered[candidates.popleft()] = line_number
            plan.is_done[line_number] = plan.matches_input = True
    plan.superseded.update(*unmatched_rows.values())
    return plan
