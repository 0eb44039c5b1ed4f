"""The candidate's evidence about the model's distribution, and its distance from a reference's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from toolkit.instruments.compare.target import NUM_CANDIDATE_LOGPROBS, Target, TopLogprobs

Floats = NDArray[np.float64]
MAX_GAP = 30.0  # nats; also the gap of a logprob that is not finite


@dataclass(frozen=True)
class ObservedSequence:
    """A prompt and the candidate's greedy output. A position's row is empty if only its token is known."""

    ids: list[int]
    rows: dict[int, TopLogprobs]  # by position, in ascending order


def get_best_id(row: TopLogprobs) -> int:
    return max(row, key=row.__getitem__)


def keep_top_logprobs(row: TopLogprobs) -> TopLogprobs:
    """Low logprobs are noisier, and the reference may not report them."""
    return {
        token_id: row[token_id] for token_id in sorted(row, key=row.__getitem__)[-NUM_CANDIDATE_LOGPROBS:]
    }


def compute_margin(row: TopLogprobs, token_id: int) -> float:
    """How far a token is below the best. For a token outside `row`, this is a lower bound."""
    return max(row.values()) - row.get(token_id, min(row.values())) if row else 0.0


def score_sequences(reference: Target, sequences: Sequence[ObservedSequence]) -> list[TopLogprobs]:
    """The reference's row for each observed position of each sequence."""
    return [
        row
        for sequence in sequences
        for row in reference.score_as_reference(sequence.ids, list(sequence.rows))
    ]


def compute_residuals(sequences: Sequence[ObservedSequence], reference_rows: Sequence[TopLogprobs]) -> Floats:
    """[positions, NUM_CANDIDATE_LOGPROBS], scaled so that a row's norm is that position's gap.

    The gap is the root mean square difference of the candidate's top logprobs. If there are none, it is
    the margin by which the reference prefers another token.
    """
    observations = [(item.ids[position], row) for item in sequences for position, row in item.rows.items()]
    residuals = np.zeros((len(observations), NUM_CANDIDATE_LOGPROBS))
    for residual, (token_id, row), reference_row in zip(residuals, observations, reference_rows, strict=True):
        if not row:
            residual[0] = compute_margin(reference_row, token_id)
        elif reference_row:
            # A token that the reference does not list is at most as likely as the last that it does.
            bound = min(keep_listed_logprobs(reference_row, token_id))
            differences = [value - reference_row.get(key, min(bound, value)) for key, value in row.items()]
            residual[: len(row)] = np.array(differences) / len(row) ** 0.5
    return np.nan_to_num(residuals, nan=MAX_GAP).clip(-MAX_GAP, MAX_GAP)


def keep_listed_logprobs(row: TopLogprobs, token_id: int) -> list[float]:
    """Without the sequence's own token, which `row` includes at any rank."""
    return [value for key, value in row.items() if key != token_id] or list(row.values())


def compute_gaps(residuals: Floats) -> Floats:
    return np.asarray(np.linalg.norm(residuals, axis=1))
