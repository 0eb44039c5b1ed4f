"""The engine's interface to a constraint, independent of the backend."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Matcher(Protocol):
    """One sequence's state in a constraint. A backend's failure is raised as GrammarError, never hidden."""

    def fill_bitmask(self, mask: NDArray[np.int32]) -> None:
        """Write the token bitmask: id i is bit i % 32 of word i // 32. Stop ids need an accepting state."""

    def is_token_allowed(self, token: int) -> bool:
        """The bit of `token` in the bitmask, at less cost."""

    def accept_token(self, token: int) -> None:
        """Accept an allowed token, which may be a stop id. Raises GrammarError for any other."""

    def forced_tokens(self) -> list[int]:
        """The canonical tokens that every continuation starts with, never a stop id. Does not advance."""

    def is_finished(self) -> bool:
        """Whether only stop ids are allowed."""

    def copy(self) -> "Matcher":
        """A matcher in the same state, which advances independently and shares the request's budget."""
