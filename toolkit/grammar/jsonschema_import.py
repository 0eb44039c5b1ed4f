"""The names that we use from `jsonschema`, imported without `rfc3987_syntax`, which JupyterLab installs.

That package builds its parsers at import, which takes a second, for two formats that we do not check.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

__all__ = [
    "Draft4Validator",
    "Draft6Validator",
    "Draft7Validator",
    "Draft201909Validator",
    "Draft202012Validator",
    "FormatChecker",
    "ValidationError",
    "best_match",
    "validators",
]

_DEFERRED_NAME = "rfc3987_syntax"


class _DeferredModule(ModuleType):
    """Imports the real module at first use, so other users of `jsonschema` keep their `iri` formats."""

    def is_valid_syntax(self, *args: Any, **kwargs: Any) -> Any:
        return self._import_real_module().is_valid_syntax(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # the import system probes for these
            raise AttributeError(name)
        return getattr(self._import_real_module(), name)

    def _import_real_module(self) -> ModuleType:
        self.unregister()
        return import_module(_DEFERRED_NAME)

    def unregister(self) -> None:
        if sys.modules.get(_DEFERRED_NAME) is self:
            sys.modules.pop(_DEFERRED_NAME, None)


_deferred_module = _DeferredModule(_DEFERRED_NAME)
try:
    if _DEFERRED_NAME not in sys.modules and find_spec(_DEFERRED_NAME):
        sys.modules[_DEFERRED_NAME] = _deferred_module
    from jsonschema import (
        Draft4Validator,
        Draft6Validator,
        Draft7Validator,
        Draft201909Validator,
        Draft202012Validator,
        FormatChecker,
        ValidationError,
        validators,
    )
    from jsonschema.exceptions import best_match
finally:
    _deferred_module.unregister()
