"""Probe messages for detecting a chat format's behaviour. Their texts are easy to find in its output."""

from typing import Any

TOOL_NAME = "qz_tool"
ARGUMENT = "qz_argument"
_CALL_ID = "qzcall123"

TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": TOOL_NAME,
        "description": "A tool.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "string", "description": "A value."}},
            "required": ["x"],
        },
    },
}
QUESTION: dict[str, Any] = {"role": "user", "content": "qz_question"}
ANSWER = {"role": "assistant", "content": "qz_answer"}
RESULT = {"role": "tool", "tool_call_id": _CALL_ID, "name": TOOL_NAME, "content": "qz_result"}


def build_call_message(arguments: Any) -> dict[str, Any]:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": TOOL_NAME, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}
