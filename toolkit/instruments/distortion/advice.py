"""Name the schema keyword that excludes a value which the model preferred, and the change that allows it."""

import json
import re

from toolkit.errors import GrammarError
from toolkit.grammar import Grammar
from toolkit.instruments.grammar.overrides import Lexeme

_BROKEN_KEYWORD = re.compile(r"breaks (\w+) at ")
_TYPE_NAMES = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object",
    type(None): "null",
}  # fmt: skip
_GENERIC_SUGGESTION = "describe the field's format in the prompt"


def suggest_change(grammar: Grammar, text: bytes, lexeme: Lexeme, preferred: str) -> str:
    """Substitute `preferred` for the lexeme in the reply `text`, and ask the validator what it breaks."""
    if not lexeme.is_value:
        return "list the keys and their order in the prompt, or rename, reorder or add properties"
    try:
        value = json.loads(preferred)
        rest = text[lexeme.start :].decode(errors="replace")
        _, value_length = json.JSONDecoder().raw_decode(rest)
    except ValueError:
        return _GENERIC_SUGGESTION
    try:
        grammar.parse(text[: lexeme.start].decode(errors="replace") + preferred + rest[value_length:])
    except GrammarError as error:
        match = _BROKEN_KEYWORD.search(str(error))
        if match is None:
            return _GENERIC_SUGGESTION
        if match[1] in ("type", "anyOf", "oneOf"):
            return f'allow the type "{_TYPE_NAMES[type(value)]}"'
        if match[1] in ("enum", "const"):
            return f"add the preferred values to {match[1]}, or list the allowed values in the prompt"
        return f"relax {match[1]}, or state it in the prompt"
    return _GENERIC_SUGGESTION
