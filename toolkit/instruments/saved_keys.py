"""The keys under which a record is saved. They are a released format, independent of its field names."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any, TypeVar

from pydantic import ConfigDict

Record = TypeVar("Record", bound=type)

BYTES_AS_HEX = ConfigDict(val_json_bytes="hex")
_KEY_BY_FIELD: dict[type, dict[str, str]] = {}


def saved_keys(**key_by_field: str) -> Callable[[Record], Record]:
    """Declare each field's key, as `field="key"`, for `to_saved_dict` and for Pydantic to read it back.

    A subclass declares only the fields that it adds. A dataclass whose fields differ from the
    declaration fails at import.
    """

    def register(cls: Any) -> Any:
        declared = key_by_field | _KEY_BY_FIELD.get(cls.__base__, {})
        if mismatched := declared.keys() ^ {field.name for field in fields(cls)}:
            raise TypeError(f"@saved_keys and the fields of {cls.__name__} differ in {sorted(mismatched)}.")
        _KEY_BY_FIELD[cls] = declared
        cls.__pydantic_config__ = BYTES_AS_HEX | ConfigDict(alias_generator=declared.__getitem__)
        return cls

    return register


def to_saved_dict(record: Any) -> dict[str, Any]:
    """A record's values by saved key. Nested values are not converted."""
    if type(record) not in _KEY_BY_FIELD:
        raise TypeError(f"{type(record).__name__} cannot be saved: it has no @saved_keys.")
    return {key: getattr(record, field) for field, key in _KEY_BY_FIELD[type(record)].items()}
