"""A server's response, with the assertions that checks make on it."""

from dataclasses import dataclass, field
from typing import Any, Self

from toolkit.client.responses import LogprobEntry, ServerResponse
from toolkit.instruments.probe.errors import CheckFailure, Inconclusive, ServerFailure, Unsupported
from toolkit.instruments.token_view import truncate_text

TRANSIENT_STATUSES = (408, 429, 502, 503, 504)
MAX_RECEIVED_CHARACTERS = 300


@dataclass
class ProbeResponse(ServerResponse):
    curl: str = ""  # a command that reproduces the request
    message: dict[str, Any] = field(default_factory=dict)  # of an unstreamed chat, exactly as received

    @property
    def is_rejected(self) -> bool:
        return self.status == 501 or (400 <= self.status < 500 and self.status not in TRANSIENT_STATUSES)

    def served(self) -> Self:
        """Return this response if its status is 200; otherwise raise the verdict that the status implies."""
        if self.status == 200:
            return self
        message = f"HTTP {self.status}: {self.error}"
        if self.is_rejected:
            raise Unsupported(message)
        if self.status in TRANSIENT_STATUSES or self.status < 400:
            raise Inconclusive(message)
        raise ServerFailure("HTTP 200, or a 4xx error that names its cause", message, self.curl)

    def finished(self) -> Self:
        """Like `served`, and also raise `Inconclusive` if `max_tokens` truncated the output."""
        if self.served().finish_reason == "length":
            raise Inconclusive("the output reached max_tokens")
        return self

    def require_logprobs(self) -> list[LogprobEntry]:
        if not self.served().logprob_entries:
            raise Unsupported("the server returns no logprobs")
        return self.logprob_entries

    def failure(self, expected: str, received: str) -> CheckFailure:
        """Build the exception that fails the check on this response."""
        return CheckFailure(expected, truncate_text(received, MAX_RECEIVED_CHARACTERS), self.curl)


def join_token_bytes(entries: list[LogprobEntry]) -> bytes:
    """Concatenate the bytes of `entries`, excluding a final EOS."""
    has_eos = bool(entries) and entries[-1].is_control_like
    return b"".join(entry.token_bytes for entry in (entries[:-1] if has_eos else entries))
