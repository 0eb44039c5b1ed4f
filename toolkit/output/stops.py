"""Incremental matching of stop strings."""

from collections.abc import Sequence


class StopStringMatcher:
    """Keeps only the partial match, so the cost of a call does not grow with the length of the output."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._first_characters = {stop[0] for stop in stops}
        self.partial_match = ""  # the longest suffix of the text that is a prefix of a stop string
        self.end = 0  # the offset after the text so far
        self.ignore_until = 0  # a stop string counts only if it ends after this offset

    def search(self, text: str, offset: int) -> tuple[str, int] | None:
        """Consume `text`, and return the stop string that matches and its offset.

        A gap before `offset` discards the partial match. The match that ends first wins, and then the
        longest, so the result does not depend on how the text is split.
        """
        window = self.partial_match + text if offset == self.end else text
        self.partial_match, self.end = "", offset + len(text)
        if self._first_characters.isdisjoint(window):
            return None
        start = self.end - len(window)
        matches = [
            (index + len(stop), index, stop)
            for stop in self._stops
            if (index := window.find(stop, max(0, self.ignore_until - start - len(stop) + 1))) >= 0
        ]
        if matches:
            _, index, stop = min(matches)
            return stop, start + index
        suffixes = (
            window[index:] for index, character in enumerate(window) if character in self._first_characters
        )
        self.partial_match = next(filter(self._is_proper_prefix, suffixes), "")
        return None

    def _is_proper_prefix(self, text: str) -> bool:
        return any(stop.startswith(text) and stop != text for stop in self._stops)
