"""The items of OpenAI's built-in tools, which a conversation has if it began on another server."""

from typing import Any

from msgspec.json import encode

# The server ran these, and the assistant's next message tells what came of them.
_HOSTED = (
    "web_search_call file_search_call code_interpreter_call image_generation_call mcp_call "
    "mcp_list_tools mcp_approval_request mcp_approval_response tool_search_call clock_call "
    "clock_call_output reasoning_deadline program program_output"
)
HOSTED_TYPES = frozenset(_HOSTED.split())
# The client ran these. Each has its arguments in this field.
_CALLS = {"local_shell_call": "action", "shell_call": "action", "apply_patch_call": "operation"}


def as_plain_item(kind: str, item: dict[str, Any]) -> dict[str, Any]:
    """The message, function call or output that an item stands for; or else the item itself."""
    if kind == "current_time_reminder":
        return {"role": "developer", "content": f"The time is {item.get('current_time')}."}
    if kind == "function_call_output" and item.get("call_id") is None:  # It answers no call.
        return {"role": "user", "content": item.get("output")}
    if kind == "tool_search_output":
        return {"type": "additional_tools", "tools": item.get("tools")}
    call_id = item.get("call_id", item.get("id"))
    if kind in _CALLS:
        call = {"name": kind.removesuffix("_call"), "arguments": _as_text(item.get(_CALLS[kind]))}
        return {"type": "function_call", "call_id": call_id, **call}
    if kind.removesuffix("_output") in _CALLS:
        output = _as_text(item.get("output") or item.get("status", ""))
        return {"type": "function_call_output", "call_id": call_id, "output": output}
    return item


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else encode(value).decode()
