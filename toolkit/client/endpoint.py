"""A server's validated URL and API key."""

import re
from ipaddress import ip_address

import httpx

from toolkit.errors import RequestError


class Endpoint:
    """Accepts the root URL, the API's base URL or the URL of a completions route.

    >>> Endpoint("http://localhost:8000/v1/chat/completions").api_url
    'http://localhost:8000/v1'
    """

    def __init__(self, url: str, api_key: str | None = None) -> None:
        self.url = _parse_url(url)
        path = self.url.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/completions")
        self.api_url = str(self.url.copy_with(path=path or "/v1"))
        self.root_url = self.api_url.removesuffix("/v1")
        self.api_key = key = api_key or ""
        if not (key.isascii() and key.isprintable() and key == key.strip()):
            raise RequestError("The API key has characters that cannot be sent in an HTTP header.")

    @property
    def is_local(self) -> bool:
        """Whether the server runs on this host, in which case proxy environment variables do not apply."""
        try:
            address = ip_address(self.url.host)
        except ValueError:
            return self.url.host == "localhost"
        return address.is_loopback or address.is_unspecified  # servers print 0.0.0.0 as their address

    def redact_key(self, text: str) -> str:
        """Replace the API key in `text` with `$API_KEY`, including any JSON-escaped form of it."""
        pattern = "".join(rf"(?:\\?{re.escape(c)}|\\u(?i:{ord(c):04x}))" for c in self.api_key)
        return re.sub(pattern, "$API_KEY", text) if self.api_key else text


def _parse_url(url: str) -> httpx.URL:
    try:
        parsed = httpx.URL(url.strip())
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host or not 0 <= (parsed.port or 0) < 2**16:
        raise RequestError("The URL must have the form http://localhost:8000 or https://host/v1.")
    if parsed.userinfo or parsed.query or parsed.fragment:  # the URL appears in reports
        raise RequestError("The URL must contain no password or query; pass a key as the API key.")
    return parsed
