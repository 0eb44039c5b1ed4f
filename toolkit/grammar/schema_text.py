"""A user's schema as JSON text, which serves as a cache key and is sent to workers."""

import json
from typing import Any

from toolkit.errors import GrammarError
from toolkit.grammar import limits


def serialize_schema(schema: Any) -> str:
    """The JSON text of `schema`, with its keys in their own order. A string is taken to be JSON already."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
    except RecursionError:
        raise GrammarError(f"The schema is nested more than {limits.MAX_DEPTH} levels deep.") from None
    except (TypeError, ValueError) as error:
        raise GrammarError(f"The schema is not JSON: {limits.truncate_message(error)}.") from None
    limits.check_size("schema", len(text))
    return text
