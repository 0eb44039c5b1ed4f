"""OpenAI's `verbosity`. Open models have no such control, so it becomes a system message."""

from collections.abc import Sequence
from typing import Any, Literal

Verbosity = Literal["low", "medium", "high"]

INSTRUCTION_BY_VERBOSITY = {"low": "Keep your answers brief.", "high": "Give thorough, detailed answers."}


def add_verbosity_instruction(messages: Sequence[Any], verbosity: Verbosity) -> Sequence[Any]:
    """Inserts it after the leading system messages. "medium" is the model's own behaviour."""
    if verbosity == "medium":
        return messages
    index = next(
        (index for index, message in enumerate(messages) if message["role"] not in ("system", "developer")),
        len(messages),
    )
    instruction = {"role": "system", "content": INSTRUCTION_BY_VERBOSITY[verbosity]}
    return [*messages[:index], instruction, *messages[index:]]
