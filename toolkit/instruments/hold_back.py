"""Detect a server that always holds back the same number of characters.

Each of its chunks ends that many characters before the end of a token. The hold-back is therefore the shift
that moves the chunk boundaries onto token boundaries.
"""

import math
from collections.abc import Collection

MAX_HOLD_BACK = 1024
MIN_MATCH_FRACTION = 0.9  # below 1, because re-encoded tokens may differ from those that the model generated
MAX_P_VALUE = 0.01


def infer_hold_back(
    boundaries: Collection[int], token_ends: Collection[int], expected: int = 0
) -> int | None:
    """Return the hold-back in characters, or None if no shift matches significantly better than chance.

    Both collections are character offsets from the start of the text. `boundaries` excludes the end of the
    last chunk, where a server flushes its buffer. A shift equal to `expected` skips the significance test.
    """
    boundary_bits, end_bits = _build_bitset(boundaries) & ~1, _build_bitset(token_ends) & ~1
    if not boundary_bits & ~end_bits:
        return None
    length = end_bits.bit_length() - 1
    shifts = range(1, min(length, MAX_HOLD_BACK + 1))
    match_counts = {shift: (boundary_bits << shift & end_bits).bit_count() for shift in shifts}
    best_count = max(match_counts.values(), default=0)
    if best_count <= (boundary_bits & end_bits).bit_count():
        return None
    # If token lengths repeat, several shifts tie. The largest leaves the fewest token ends unmatched.
    best_shifts = [shift for shift, count in match_counts.items() if count == best_count]
    hold_back = expected if expected in best_shifts else max(best_shifts)
    # A stop string may end the text early. Boundaries that are shifted past its end are not counted.
    trial_count = sum(0 < boundary <= length - hold_back for boundary in set(boundaries))
    # A union bound over all shifts, if boundaries were placed at random.
    log_p_value = math.log(len(shifts) * math.comb(trial_count, best_count))
    log_p_value += best_count * math.log(end_bits.bit_count() / length)
    is_significant = hold_back == expected or log_p_value < math.log(MAX_P_VALUE)
    return hold_back if is_significant and best_count >= MIN_MATCH_FRACTION * trial_count else None


def _build_bitset(offsets: Collection[int]) -> int:
    """Encode `offsets` as one integer, so that a shift or an intersection is a single operation."""
    bits = bytearray(max(offsets, default=0) // 8 + 1)
    for offset in offsets:
        bits[offset // 8] |= 1 << offset % 8
    return int.from_bytes(bits, "little")
