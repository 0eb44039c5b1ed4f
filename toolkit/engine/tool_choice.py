"""A `tool_choice` of type "allowed_tools": the prompt lists every tool, and the grammar only some."""

from typing import Any

from toolkit.errors import RequestError

Tools = list[dict[str, Any]] | None
ToolChoice = str | dict[str, Any]


def resolve_allowed_tools(tools: Tools, tool_choice: ToolChoice) -> tuple[Tools, ToolChoice]:
    """The tools that the output may call, and an ordinary `tool_choice` among them."""
    if isinstance(tool_choice, str) or tool_choice.get("type") != "allowed_tools":
        return tools, tool_choice
    match tool_choice.get("allowed_tools"):
        case {"mode": "auto" | "required" as mode, "tools": list(references)}:
            allowed_names = set(map(_get_function_name, references))
        case _:
            raise RequestError('tool_choice.allowed_tools needs tools, and the mode "auto" or "required".')
    if unknown_names := allowed_names - set(map(_get_function_name, tools or ())):
        raise RequestError(f"tool_choice allows {min(unknown_names)[:80]!r}, which is not among the tools.")
    return [tool for tool in tools or () if _get_function_name(tool) in allowed_names], mode


def _get_function_name(tool: Any) -> str:
    match tool:
        case {"function": {"name": str(name)}}:
            return name
    raise RequestError(
        'Each of tools and allowed_tools.tools must be {"type": "function", "function": {"name": ...}}.'
    )
