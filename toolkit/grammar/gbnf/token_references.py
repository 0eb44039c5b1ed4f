"""Resolves GBNF token references (`<think>`, `<[1000]>`, `!<think>`) against a vocabulary.

The backends' own token syntax differs from llama.cpp's: both let a character rule match the text of a
referenced token, and llguidance follows only one rule where several match a token. So the vocabulary is
partitioned into token classes that no reference tells apart, and the backend's grammar references one
placeholder id for each class. `TokenReferenceState` maps tokens to placeholders.
"""

import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import GrammarError
from toolkit.grammar.gbnf.nodes import Ranges, TokenReference
from toolkit.grammar.gbnf.parser import list_token_references
from toolkit.grammar.limits import check_time, truncate_message
from toolkit.grammar.vocabulary import Bitmask, Vocabulary
from toolkit.tokens.table import TokenKind

MAX_TOKEN_CLASSES = 128
UNREFERENCED_CLASS = 0  # the tokens that no reference lists; only these can match a character rule


class TokenReferences:
    """The token references of one grammar, for one vocabulary. Threads may share it."""

    def __init__(self, text: str, references: Sequence[TokenReference], vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        kinds = vocabulary.table.kinds
        self._special_ids = {
            vocabulary.table.name(token_id): token_id
            for token_id, kind in enumerate(kinds)
            if kind in (TokenKind.CONTROL, TokenKind.ADDED)
        }
        id_ranges = {reference: self._resolve_ranges(reference) for reference in references}
        # A backend has one extra row for each byte value, which is unused if the byte has a token.
        self.placeholder_ids = [32 * vocabulary.num_mask_words + byte for byte in vocabulary.byte_ids]
        del self.placeholder_ids[MAX_TOKEN_CLASSES:]
        self.class_indexes = self._partition_tokens(set(id_ranges.values()))
        del self.placeholder_ids[self.class_indexes.max() + 1 :]

        all_classes = set(range(len(self.placeholder_ids)))
        self._required_classes: set[int] = set()
        self.matched_classes: set[int] = set()  # those that some reference matches
        classes_by_ranges = {ranges: self._find_classes(ranges) for ranges in set(id_ranges.values())}
        pieces, offset = [], 0
        for reference in sorted(references, key=lambda reference: reference.span):
            classes = classes_by_ranges[id_ranges[reference]]
            if reference.is_negated:
                classes = all_classes - classes
            else:
                self._required_classes |= classes
            self.matched_classes |= classes
            listed_ids = ",".join(str(self.placeholder_ids[index]) for index in sorted(classes))
            pieces += [text[offset : reference.span[0]], f"<[{listed_ids}]>"]
            offset = reference.span[1]
        self.backend_text = "".join([*pieces, text[offset:]])

        is_token = np.zeros(32 * vocabulary.num_mask_words, bool)
        is_token[: len(kinds)] = [kind != TokenKind.PADDING for kind in kinds]
        self.class_bitmasks: list[Bitmask] = [
            np.packbits(is_token & (self.class_indexes == index), bitorder="little").view(np.int32)
            for index in sorted(all_classes)
        ]
        # The control tokens that the grammar can generate. Other constraints generate none.
        self.control_ids = [
            token_id
            for token_id, kind in enumerate(kinds)
            if kind == TokenKind.CONTROL and self.class_indexes[token_id] in self.matched_classes
        ]

    def has_positive_reference(self, token_id: int | None) -> bool:
        """Whether a reference without `!` lists `token_id`."""
        return token_id is not None and self.class_indexes[token_id] in self._required_classes

    def encode_text(self, text: str) -> list[int] | None:
        """The canonical tokens of `text`, in which the name of a referenced special token is that token."""
        token_ids: list[int] = []
        for index, piece in enumerate(self._special_token_pattern.split(text)):
            if index % 2:
                token_ids.append(self._special_ids[piece])
            elif (
                piece_ids := self.vocabulary.encode_bytes(piece.encode(errors="surrogatepass"))
            ) is not None:
                token_ids += piece_ids
            else:
                return None
        return token_ids

    @cached_property
    def _special_token_pattern(self) -> re.Pattern[str]:
        names = [name for name, token_id in self._special_ids.items() if self.class_indexes[token_id]]
        return re.compile(f"({'|'.join(map(re.escape, sorted(names, key=len, reverse=True))) or '(?!)'})")

    def _resolve_ranges(self, reference: TokenReference) -> Ranges:
        if reference.name is None:
            vocabulary_size = len(self.vocabulary.table)
            for low, _ in reference.ranges:
                if low >= vocabulary_size:
                    raise GrammarError(
                        f"The GBNF grammar references token id {low}, but the vocabulary has only "
                        f"{vocabulary_size} ids."
                    )
            return reference.ranges
        if (token_id := self._special_ids.get(reference.name)) is None:
            token_ids = self.vocabulary.encode_bytes(reference.name.encode()) or []
            if len(token_ids) != 1:
                raise GrammarError(
                    f"The GBNF grammar references {truncate_message(reference.name, 80)}, which is "
                    "not a single token "
                    "of this vocabulary; to match it as text, put it in double quotes."
                )
            [token_id] = token_ids
        return ((token_id, token_id),)

    def _select_tokens(self, ranges: Ranges) -> NDArray[np.bool_]:
        is_listed = np.zeros(32 * self.vocabulary.num_mask_words, bool)
        for low, high in ranges:
            is_listed[low : high + 1] = True
        return is_listed

    def _find_classes(self, ranges: Ranges) -> set[int]:
        check_time()
        return set(np.flatnonzero(np.bincount(self.class_indexes[self._select_tokens(ranges)])).tolist())

    def _partition_tokens(self, token_sets: set[Ranges]) -> NDArray[np.intp]:
        """The class index of each token id, by partition refinement."""
        class_indexes = np.full(32 * self.vocabulary.num_mask_words, UNREFERENCED_CLASS, np.intp)
        for ranges in sorted(token_sets):
            check_time()
            keys = 2 * class_indexes + self._select_tokens(ranges)
            is_used = np.bincount(keys) > 0
            is_used[UNREFERENCED_CLASS] = True
            if is_used.sum() > len(self.placeholder_ids):
                raise GrammarError(
                    f"The GBNF grammar's token references distinguish more than {len(self.placeholder_ids)} "
                    "sets of tokens; list alternative ids in one reference, as in <[1,5,9]>."
                )
            class_indexes = (np.cumsum(is_used) - 1)[keys]
        return class_indexes


def resolve_token_references(text: str, vocabulary: Vocabulary) -> TokenReferences | None:
    """The token references of the GBNF grammar `text`, or None if it has none."""
    references = list_token_references(text) if "<" in text else []
    return TokenReferences(text, references, vocabulary) if references else None
