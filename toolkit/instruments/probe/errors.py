"""The exceptions that end a check with a verdict other than "pass"."""


class Unsupported(Exception):
    """The server lacks or rejects a feature that the check needs."""


class Inconclusive(Exception):
    """The responses neither confirm nor refute the claim: the model is too weak, or the server overloaded."""


class CheckFailure(Exception):
    """The check's claim is false. `curl` is a command that reproduces the request."""

    def __init__(self, expected: str, received: str, curl: str) -> None:
        super().__init__(expected, received)
        self.expected, self.received, self.curl = expected, received, curl


class ServerFailure(CheckFailure):
    """A server error or a broken connection, whose cause may differ from the one that the check tests."""
