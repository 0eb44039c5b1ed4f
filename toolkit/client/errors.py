"""Failures of one HTTP request. A response with an error status is returned, not raised."""


class TransportError(Exception):
    """No complete response was received. The message never contains the API key."""


class BrokenConnectionError(TransportError):
    """The server closed the connection early, or violated HTTP."""


class RequestTimeoutError(TransportError):
    """A socket operation or the whole request exceeded its timeout."""


class ResponseTooLargeError(TransportError):
    """The response body exceeded `max_bytes`."""


class MalformedResponseError(ValueError):
    """A response body or event does not match OpenAI's response schema."""

    def __init__(self, data: str) -> None:
        super().__init__(f"not an OpenAI response: {data[:200]!r}")
        self.data = data
