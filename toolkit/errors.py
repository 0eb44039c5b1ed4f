"""The errors that users see. Each message is one sentence that names the cause."""

import logging
import traceback
from collections.abc import Iterable
from difflib import get_close_matches


class TokenglassError(Exception):
    """The base class of Tokenglass's errors. Each message names the cause."""


class RequestError(TokenglassError, ValueError):
    """A prompt, option or input file that is invalid or unsupported."""


class GrammarError(RequestError):
    """A constraint that cannot be compiled or matched."""


class LoadError(TokenglassError):
    """A model or tokenizer that cannot be found, read, run or fitted into memory."""


class EngineError(TokenglassError, RuntimeError):
    """A failure that the request did not cause: a step failed, or the engine is closed or has crashed.

    A failed step fails only the requests in it.
    """


def to_tokenglass_error(error: Exception) -> TokenglassError:
    """`error` itself, or an EngineError that it caused."""
    if isinstance(error, TokenglassError):
        return error
    wrapper = EngineError(f"Generation failed with {type(error).__name__}: {error}")
    wrapper.__cause__ = error
    return wrapper


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """A sentence to append to an error about a misspelt name, or "" if no known name is similar."""
    matches = get_close_matches(name.lower(), list(known_names), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def log_failure(message: str, error: BaseException) -> None:
    """Log an exception's type and traceback. Its message may quote a prompt, and logs hold none."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("tokenglass").error("%s: %s\n%s", message, type(error).__name__, frames)
