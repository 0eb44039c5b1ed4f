"""Errors of chat formats, apart from the modules that import Jinja."""

from toolkit.errors import RequestError


class TemplateLimitError(RequestError):
    """A rendering took too much time or memory. It is not retried with another form of the chat."""
