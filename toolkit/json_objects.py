"""Detects repeated keys in JSON objects, of which `json` would silently keep only the last value."""

from collections import Counter
from typing import Any


class DuplicateKeyError(ValueError):
    def __init__(self, key: str) -> None:
        super().__init__(f"the key {key[:100]!r} is repeated")
        self.key = key


def build_json_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook` that raises DuplicateKeyError."""
    if len(parsed := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise DuplicateKeyError(key)
    return parsed
