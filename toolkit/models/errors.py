"""The error of a model that no native family implements."""

from typing import Any

from toolkit.errors import LoadError


class UnsupportedModelError(LoadError):
    """An architecture or setting that is not implemented natively, and that transformers may implement."""


def make_unsupported_error(name: str, value: Any) -> UnsupportedModelError:
    return UnsupportedModelError(f"The model's setting {name}={value!r:.80} is not implemented.")
