"""Strict parsing of user-supplied JSON."""

import json
from typing import Any

from toolkit.errors import RequestError
from toolkit.json_objects import build_json_object


def parse_json_text(text: str, description: str) -> Any:
    """Rejects a repeated key, of which `json.loads` would silently keep the last value."""
    try:
        return json.loads(text, object_pairs_hook=build_json_object)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{description} is not valid JSON: {error}.") from None
