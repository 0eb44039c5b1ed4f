"""Finds token ids by their bytes, for grammars, `bad_words` and token healing."""

from bisect import bisect_left
from functools import lru_cache

from toolkit.tokens.table import TokenTable


class TokenIndex:
    """The ids that have bytes. With byte fallback, two ids can have the same bytes; the lower comes first."""

    def __init__(self, table: TokenTable) -> None:
        self._rows = rows = table.rows
        token_ids = [token_id for token_id, row in enumerate(rows) if row]
        self._sorted_ids = sorted(token_ids, key=rows.__getitem__)
        # A list for every token would take three times the memory, so the rare duplicates are separate.
        self._last_ids = {rows[token_id]: token_id for token_id in token_ids}
        self._earlier_ids: dict[bytes, list[int]] = {}
        for token_id in token_ids:
            if self._last_ids[rows[token_id]] != token_id:
                self._earlier_ids.setdefault(rows[token_id], []).append(token_id)
        self.max_token_length = max(map(len, self._last_ids), default=0)

    def find_equal_tokens(self, data: bytes) -> list[int]:
        if data not in self._last_ids:
            return []
        return [*self._earlier_ids.get(data, ()), self._last_ids[data]]

    def find_prefix_tokens(self, data: bytes) -> list[int]:
        """The tokens that `data` starts with, shortest first."""
        token_ids = []
        for end in range(1, min(len(data), self.max_token_length) + 1):
            if (prefix := data[:end]) in self._last_ids:
                token_ids += self.find_equal_tokens(prefix)
        return token_ids

    def find_tokens_starting_with(self, data: bytes) -> list[int]:
        """The tokens that start with `data`, sorted by their bytes."""
        token_ids, get_bytes = self._sorted_ids, self._rows.__getitem__
        start = bisect_left(token_ids, data, key=get_bytes)
        # This sorts after every token that starts with `data`, even one that continues with the byte 0xFF.
        end = bisect_left(token_ids, data + b"\xff" * (self.max_token_length + 1), start, key=get_bytes)
        return token_ids[start:end]


@lru_cache(maxsize=4)
def get_token_index(table: TokenTable) -> TokenIndex:
    return TokenIndex(table)
