"""Find the ids that differ between a reference table and another table, and classify each by cause."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property

from toolkit.instruments.saved_keys import saved_keys
from toolkit.instruments.token_view import format_count
from toolkit.tokens.codec import BYTE_ALPHABET, SPACE_MARK
from toolkit.tokens.table import TokenKind, TokenTable

_MIN_SHIFT_LENGTH = 4  # consecutive rows with the same offset; fewer could match by chance
_MAX_SHIFT_GAP = 50  # rows without the offset, after which a shift has ended
_SAMPLE_SIZE = 200
_REPLACEMENT = "\ufffd".encode()
_SPACE_MARK_BYTES = SPACE_MARK.encode()


class Cause(StrEnum):
    COLLAPSED = "collapsed duplicates"
    SHIFT = "shift"
    LOSSY = "lossy UTF-8"
    PREFIX_SPACE = "prefix space"
    NOTATION = "undecoded notation"
    TEXT_AS_NOTATION = "text read as notation"
    CONTROL_AS_TEXT = "control seen as text"
    TEXT_AS_CONTROL = "text seen as control"
    RENAMED = "renamed control"
    KIND = "other kind"
    MISSING = "missing rows"
    EXTRA = "extra rows"
    MOVED = "moved rows"
    OTHER = "other bytes"


_DESCRIPTIONS = {
    Cause.COLLAPSED: "wrong bytes at {ids} from id {first} on, through collapsed duplicates ({note})",
    Cause.SHIFT: "wrong bytes at {ids}, through a shift from id {first} on ({note})",
    Cause.LOSSY: "lossy UTF-8 at {ids} (part of a character was replaced)",
    Cause.PREFIX_SPACE: "a prefix space lost or gained at {ids}",
    Cause.NOTATION: "undecoded notation, such as Ġ or ▁, at {ids}",
    Cause.TEXT_AS_NOTATION: "an added token's letters read as byte-level notation at {ids}",
    Cause.CONTROL_AS_TEXT: "a control token seen as text at {ids}",
    Cause.TEXT_AS_CONTROL: "text seen as a control token at {ids}",
    Cause.RENAMED: "a renamed control token at {ids}",
    Cause.KIND: "the same bytes but another kind at {ids}",
    Cause.MISSING: "missing rows at {ids} from id {first} on",
    Cause.EXTRA: "extra rows at {ids} from id {first} on",
    Cause.MOVED: "another id's bytes at {ids}",
    Cause.OTHER: "unexplained bytes at {ids}",
}


@saved_keys(cause="cause", ids="ids", note="note")
@dataclass(frozen=True)
class CauseGroup:
    """The ids that differ for one cause."""

    cause: Cause
    ids: list[int]
    note: str = ""

    def __str__(self) -> str:
        return _DESCRIPTIONS[self.cause].format(
            ids=format_count(len(self.ids), "id"), first=self.ids[0], note=self.note
        )

    def sample_ids(self, sample_size: int = 3) -> list[int]:
        """The first id, and others at equal intervals."""
        return self.ids[:: -(-len(self.ids) // sample_size)]


def _is_text_read_as_notation(reference_row: bytes, row: bytes) -> bool:
    """Whether `row` results from mapping each letter of `reference_row` through the byte-level alphabet."""
    if reference_row.isascii():
        return False
    byte_values = [BYTE_ALPHABET.find(character) for character in reference_row.decode(errors="replace")]
    return -1 not in byte_values and row in (
        bytes(byte_values),
        bytes(byte_values).decode(errors="replace").encode(),
    )


class VocabularyDiff:
    """Each differing id is in exactly one of `groups`, which are in descending order of size."""

    def __init__(self, a: TokenTable, b: TokenTable, has_kinds: bool = True) -> None:
        vocab_size = max(len(a), len(b))
        self.a, self.b = a.pad_to_width(vocab_size), b.pad_to_width(vocab_size)
        self._reference_size = len(a)
        differing_ids = [
            token_id for token_id, (x, y) in enumerate(zip(self.a.rows, self.b.rows, strict=True)) if x != y
        ]

        self._notes: dict[Cause, str] = {}
        causes = dict.fromkeys(self._find_collapsed_ids(differing_ids), Cause.COLLAPSED)
        causes |= self._classify_ids([token_id for token_id in differing_ids if token_id not in causes])
        if has_kinds:
            causes = self._find_relabeled_ids() | causes
        grouped = defaultdict(list)
        for token_id in sorted(causes):
            grouped[causes[token_id]].append(token_id)
        groups = [CauseGroup(cause, ids, self._notes.get(cause, "")) for cause, ids in grouped.items()]
        self.groups = sorted(groups, key=lambda group: -len(group.ids))

    def __len__(self) -> int:
        return sum(len(group.ids) for group in self.groups)

    def ids(self, cause: str) -> list[int]:
        """The ids that differ for one cause, such as "lossy UTF-8"."""
        return next((group.ids for group in self.groups if group.cause == Cause(cause)), [])

    @property
    def is_unrelated(self) -> bool:
        """Whether the tables are different vocabularies, rather than one and a corrupted copy."""
        return len(self.ids(Cause.OTHER)) > len(self.a) / 10

    @cached_property
    def shared_token_count(self) -> int:
        return len(set(self.a.rows).intersection(self.b.rows) - {b""})

    @cached_property
    def _lossy_rows(self) -> list[bytes]:
        """Each reference row after a lossy round trip through `str`."""
        names = self.a.control_names
        return [
            row.decode(errors="replace").encode() if row else names.get(token_id, "").encode()
            for token_id, row in enumerate(self.a.rows)
        ]

    @cached_property
    def _id_by_bytes(self) -> dict[bytes, int]:
        return {row: token_id for token_id, row in enumerate(self.a.rows) if row}

    def _matches_source(self, token_id: int, source_id: int) -> bool:
        """Whether B's row `token_id` is A's row `source_id`, possibly after a lossy conversion."""
        row = self.b.rows[token_id]
        if not 0 <= source_id < self._reference_size:
            return not row
        if row == self.a.rows[source_id]:
            return True
        string = self._lossy_rows[source_id]
        return row in (string, string.replace(_SPACE_MARK_BYTES, b" "), string.removeprefix(b" "))

    def _find_collapsed_ids(self, differing_ids: list[int]) -> list[int]:
        """Simulate the common ways to rebuild a table from a dict, and return the ids that one predicts."""
        if len(differing_ids) < _MIN_SHIFT_LENGTH:
            return []
        sample = differing_ids[:: max(1, len(differing_ids) // _SAMPLE_SIZE)]
        candidates = []
        for keys in (self._lossy_rows, self.a.rows):
            last_ids = dict(zip(keys, range(self._reference_size), strict=False))
            if len(last_ids) < self._reference_size:
                descending_ids = range(self._reference_size - 1, -1, -1)
                first_ids = dict(zip(keys[self._reference_size - 1 :: -1], descending_ids, strict=True))
                in_dict_order = list(last_ids.values())
                candidates += [sorted(in_dict_order), in_dict_order, sorted(first_ids.values())]
        best = max(
            candidates, key=lambda source_ids: len(self._filter_predicted_ids(sample, source_ids)), default=[]
        )
        # Empty rows and rows corrupted in place match many candidates, so they are not evidence.
        evidence = [
            token_id
            for token_id in self._filter_predicted_ids(sample, best)
            if self.b.rows[token_id] and not self._matches_source(token_id, token_id)
        ]
        if len(evidence) < max(_MIN_SHIFT_LENGTH, len(sample) / 2):
            return []
        self._notes[Cause.COLLAPSED] = f"{self._reference_size:,} ids became {len(best):,} keys of a dict"
        return self._filter_predicted_ids(differing_ids, best)

    def _filter_predicted_ids(self, token_ids: list[int], source_ids: Sequence[int]) -> list[int]:
        pairs = (
            (token_id, source_ids[token_id] if token_id < len(source_ids) else -1) for token_id in token_ids
        )
        return [
            token_id
            for token_id, source_id in pairs
            if source_id != token_id and self._matches_source(token_id, source_id)
        ]

    def _classify_ids(self, differing_ids: list[int]) -> dict[int, Cause]:
        causes: dict[int, Cause] = {}
        offsets, gap_length = [0], _MAX_SHIFT_GAP
        for token_id in differing_ids:
            if gap_length < _MAX_SHIFT_GAP and self._matches_source(token_id, token_id + offsets[-1]):
                causes[token_id], gap_length = Cause.SHIFT, 0
                continue
            gap_length += 1
            causes[token_id] = self._classify_row(token_id)
            if causes[token_id] is Cause.MOVED and (offset := self._find_shift_offset(token_id)):
                # Extend the shift backwards, over rows with duplicate bytes and over inserted rows.
                start = token_id
                while start - 1 in causes and self._matches_source(start - 1, start - 1 + offset):
                    start -= 1
                start -= max(0, offsets[-1] - offset)
                causes.update(
                    (earlier_id, Cause.SHIFT)
                    for earlier_id in range(start, token_id + 1)
                    if earlier_id in causes
                )
                offsets.append(offset)
                gap_length = 0
        if len(offsets) > 1:
            more = f", then {format_count(len(offsets) - 2, 'more shift')}" if len(offsets) > 2 else ""
            self._notes[Cause.SHIFT] = f"id n has the bytes of id n{offsets[1]:+}{more}"
        if Cause.PREFIX_SPACE in causes.values():  # stripping the space token leaves an empty row
            causes.update(
                (token_id, Cause.PREFIX_SPACE)
                for token_id in differing_ids
                if self._is_stripped_space(token_id)
            )
        return causes

    def _is_stripped_space(self, token_id: int) -> bool:
        return self.a.rows[token_id] == b" " and not self.b.rows[token_id]

    def _find_shift_offset(self, token_id: int) -> int | None:
        offset = self._id_by_bytes[self.b.rows[token_id]] - token_id
        next_ids = range(token_id + 1, token_id + _MIN_SHIFT_LENGTH)
        is_consistent = next_ids.stop <= len(self.b) and all(
            self._matches_source(later_id, later_id + offset) for later_id in next_ids
        )
        return offset if is_consistent else None

    def _classify_row(self, token_id: int) -> Cause:
        reference_row, row = self.a.rows[token_id], self.b.rows[token_id]
        if not row:
            return Cause.TEXT_AS_CONTROL if self.b.kinds[token_id] == TokenKind.CONTROL else Cause.MISSING
        if not reference_row:
            name = self._lossy_rows[token_id]
            if name and row[1:-1] == name[1:-1]:
                return Cause.CONTROL_AS_TEXT
            return Cause.MOVED if row in self._id_by_bytes else Cause.OTHER if name else Cause.EXTRA
        if row.lstrip(b" ") == reference_row.lstrip(b" ") and abs(len(row) - len(reference_row)) == 1:
            return Cause.PREFIX_SPACE
        if _is_text_read_as_notation(reference_row, row):
            return Cause.TEXT_AS_NOTATION
        if self._lossy_rows[token_id] != reference_row and (
            _REPLACEMENT in row or row == reference_row.decode(errors="ignore").encode()
        ):
            return Cause.LOSSY
        if not row.isascii() or row.startswith((b"<0x", b"##")):
            byte_level = reference_row.decode("latin-1").translate(BYTE_ALPHABET).encode()
            if row in (
                byte_level,
                reference_row.replace(b" ", _SPACE_MARK_BYTES),
                b"##" + reference_row,
                b"<0x%s>" % reference_row.hex().upper().encode(),
            ):
                return Cause.NOTATION
        return Cause.MOVED if row in self._id_by_bytes else Cause.OTHER

    def _find_relabeled_ids(self) -> dict[int, Cause]:
        """The ids whose kind or control-token name differs, regardless of their bytes."""
        a, b = self.a, self.b
        causes = {
            token_id: Cause.MISSING
            if y is TokenKind.PADDING
            else Cause.EXTRA
            if x is TokenKind.PADDING
            else Cause.KIND
            for token_id, (x, y) in enumerate(zip(a.kinds, b.kinds, strict=True))
            if x != y
        }
        renamed = (
            token_id
            for token_id, name in a.control_names.items()
            if b.control_names.get(token_id, name) != name
        )
        return causes | dict.fromkeys(renamed, Cause.RENAMED)
