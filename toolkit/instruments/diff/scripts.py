"""Tokens per byte for each Unicode script."""

import unicodedata
from collections import Counter
from functools import cache

import numpy as np

_BATCH_TOKENS = 200_000
_OTHER_CATEGORIES = {"N": "Digits", "S": "Symbols and emoji", "P": "Punctuation"}
_NON_SCRIPT_PREFIXES = {"SPACE", "MODIFIER", "COMBINING", "VARIATION"}


@cache
def get_script(character: str) -> str:
    if character.isspace():
        return "Whitespace"
    normalized = unicodedata.normalize("NFKC", character)[
        0
    ]  # so that a mathematical bold or fullwidth A is Latin
    category = unicodedata.category(character)[0]
    name_prefix = unicodedata.name(normalized, "").replace("-", " ").partition(" ")[0]
    if category in "LM" and name_prefix and name_prefix not in _NON_SCRIPT_PREFIXES:
        return "Han" if name_prefix == "CJK" else name_prefix.title()
    return _OTHER_CATEGORIES.get(category, "Other")


class ScriptCounter:
    """Attributes a token to the script of its last byte, and a space to the script that follows it."""

    def __init__(self) -> None:
        self._pending_tokens: list[bytes] = []
        self._token_counts: Counter[str] = Counter()
        self._byte_counts: Counter[str] = Counter()

    def add_tokens(self, tokens: list[bytes]) -> None:
        self._pending_tokens += tokens
        if len(self._pending_tokens) > _BATCH_TOKENS:
            self._flush()

    def compute_tokens_per_byte(self) -> dict[str, float]:
        """Scripts are in descending order of byte count."""
        self._flush()
        return {
            script: self._token_counts[script] / size
            for script, size in self._byte_counts.most_common()
            if size
        }

    def _flush(self) -> None:
        tokens, self._pending_tokens = self._pending_tokens, []
        data = b"".join(tokens)
        if not data:
            return
        text = data.decode(errors="surrogateescape")  # an invalid byte becomes one character
        code_points = np.frombuffer(text.encode("utf-32-le", errors="surrogatepass"), np.uint32)
        unique_code_points, inverse = np.unique(code_points, return_inverse=True)
        characters = [chr(code_point) for code_point in unique_code_points]
        scripts, script_indices = np.unique([get_script(c) for c in characters], return_inverse=True)
        byte_lengths = np.array([len(c.encode(errors="surrogateescape")) for c in characters])

        character_scripts = script_indices[inverse]
        space_indices = np.flatnonzero(code_points[:-1] == ord(" "))
        character_scripts[space_indices] = character_scripts[space_indices + 1]
        byte_scripts = np.repeat(character_scripts, byte_lengths[inverse])
        token_scripts = byte_scripts[np.cumsum(np.fromiter(map(len, tokens), np.int64)) - 1]
        for counter, indices in ((self._byte_counts, byte_scripts), (self._token_counts, token_scripts)):
            counter.update(dict(zip(scripts.tolist(), np.bincount(indices).tolist(), strict=False)))
