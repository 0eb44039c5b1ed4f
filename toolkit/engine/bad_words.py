"""`bad_words`, matched by bytes, so that no tokenization of a word escapes the ban."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache, partial

from toolkit.tokens.table import TokenTable
from toolkit.tokens.token_index import TokenIndex, get_token_index

_MAX_CACHED_PREFIXES = 4096


class BadWords:
    """Finds the tokens that would complete a word that starts at a token boundary."""

    def __init__(self, table: TokenTable, words: Iterable[str]) -> None:
        self._table = table
        self._spellings = sorted({(space + word.lstrip()).encode() for word in words for space in ("", " ")})
        # In a repetitive output, hundreds of suffixes can each begin every word, at every step.
        self._find_ids_after_prefix = lru_cache(_MAX_CACHED_PREFIXES)(
            partial(_find_ids_after_prefix, get_token_index(table), self._spellings)
        )
        self.single_token_ids = self.find_completing_ids([b""])

    def extend_prefixes(self, prefixes: Iterable[bytes], token_id: int) -> list[bytes]:
        """The output's suffixes that begin a word, given those before `token_id`."""
        suffixes = {prefix + self._table.rows[token_id] for prefix in (b"", *prefixes)}
        return [suffix for suffix in suffixes if suffix and any(_iter_remainders(self._spellings, suffix))]

    def find_completing_ids(self, prefixes: Iterable[bytes]) -> set[int]:
        return {token_id for prefix in prefixes for token_id in self._find_ids_after_prefix(prefix)}


def _find_ids_after_prefix(index: TokenIndex, spellings: Sequence[bytes], prefix: bytes) -> list[int]:
    remainders = _iter_remainders(spellings, prefix)
    return [token_id for remainder in remainders for token_id in index.find_equal_tokens(remainder)]


def _iter_remainders(sorted_spellings: Sequence[bytes], prefix: bytes) -> Iterator[bytes]:
    for index in range(bisect_left(sorted_spellings, prefix), len(sorted_spellings)):
        if not sorted_spellings[index].startswith(prefix):
            return
        yield sorted_spellings[index][len(prefix) :]
