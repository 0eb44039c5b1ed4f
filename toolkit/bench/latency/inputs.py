"""Inputs of any size. Each call returns a new one, so that no cache has seen it."""

import random
from itertools import count
from typing import Any

from toolkit.bench.workloads import get_paragraph

Json = dict[str, Any]

WORDS = sorted(
    {word.lower() for index in range(64) for word in get_paragraph(index).split() if word.isalpha()}
)
_seeds = count()


def create_text(word_count: int) -> str:
    return " ".join(random.Random(next(_seeds)).choices(WORDS, k=word_count))


def create_history(message_count: int) -> list[Json]:
    """Turns of 20 words, of which the last is the user's."""
    roles = ["user" if index % 2 else "assistant" for index in range(message_count, 0, -1)]
    roles[0] = roles[0].replace("assistant", "system")
    return [{"role": role, "content": create_text(20)} for role in roles]


def create_functions(function_count: int) -> list[Json]:
    """Tools with four parameters each, of which two are required."""

    def create_function(index: int) -> Json:
        text_key, count_key, mode_key, list_key = (f"{create_text(1)}_{suffix}" for suffix in "abcd")
        properties = {
            text_key: {"type": "string", "description": create_text(6)},
            count_key: {"type": "integer", "minimum": 0},
            mode_key: {"type": "string", "enum": list(dict.fromkeys(create_text(4).split()))},
            list_key: {"type": "array", "items": {"type": "string"}},
        }
        return {
            "name": f"{create_text(2).replace(' ', '_')}_{index}",
            "description": create_text(10),
            "parameters": {"type": "object", "properties": properties, "required": [text_key, count_key]},
        }

    return list(map(create_function, range(function_count)))


def create_choices(choice_count: int) -> list[str]:
    """Labels of one to three words."""
    choices: dict[str, None] = {}
    while len(choices) < choice_count:
        choices[create_text(1 + next(_seeds) // 2 % 3)] = None
    return list(choices)


def wrap_functions(functions: list[Json]) -> list[Json]:
    return [{"type": "function", "function": function} for function in functions]
