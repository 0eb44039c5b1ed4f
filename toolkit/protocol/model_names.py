"""The served model names: those that a request's `model` field may have."""

from collections.abc import Sequence

from toolkit.protocol.errors import ApiError
from toolkit.protocol.limits import MAX_QUOTED_LENGTH


def to_string_list(strings: str | Sequence[str]) -> list[str]:
    """A single string becomes a list of one item, not of its characters."""
    return [strings] if isinstance(strings, str) else list(strings)


def resolve_model_name(requested_name: str | None, served_names: Sequence[str]) -> str:
    """The name for the response. A request may omit `model`, but may not name another model."""
    if requested_name and requested_name not in served_names:
        message = (
            f"The model {requested_name[:MAX_QUOTED_LENGTH]!r} is not served here; "
            f"set model to {served_names[0]!r} or omit it."
        )
        raise ApiError(404, message, "model_not_found", "model")
    return requested_name or served_names[0]
