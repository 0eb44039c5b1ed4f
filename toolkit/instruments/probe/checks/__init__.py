"""Every check, by name, in report order."""

from toolkit.instruments.probe.check import Check
from toolkit.instruments.probe.checks import (
    determinism,
    history,
    logprobs,
    prompts,
    reasoning,
    stops,
    structured,
    text,
    tool_arguments,
    tools,
)

CHECKS = {
    value.name: value
    for module in (
        structured,
        text,
        stops,
        logprobs,
        reasoning,
        tools,
        tool_arguments,
        history,
        prompts,
        determinism,
    )
    for value in vars(module).values()
    if isinstance(value, Check)
}
