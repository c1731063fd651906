"""The messages of a chat request."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from appliance.frontend import limits
from appliance.frontend.body import Body, lacking
from appliance.frontend.fields import Label


def _join_parts(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        if not (
            isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
        ):
            raise ValueError('this model takes only parts like {"type": "text", "text": "..."}')
    return "\n".join(part["text"] for part in content)


def _decoded(arguments: object) -> object:
    try:
        return from_json(arguments or "{}") if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise ValueError(f"it must hold a JSON object ({error})") from None


def _as_messages(given: object) -> object:
    return [{"role": "user", "content": given}] if given and isinstance(given, str) else given


class FunctionCall(Body):
    name: Label
    arguments: Annotated[dict[str, Any], BeforeValidator(_decoded, json_schema_input_type=str)] = {}


class ToolCall(Body):
    id: Label = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Body):
    unsupported = lacking("function_call audio")

    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool", "function"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: Annotated[
        str, BeforeValidator(_join_parts, json_schema_input_type=str | list[dict[str, Any]])
    ] = ""
    name: Label | None = None
    tool_calls: Annotated[list[ToolCall], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = []
    tool_call_id: Label | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, Any]:
        """Templates test for a key's presence."""
        return self.model_dump(
            exclude_none=True, exclude=None if self.tool_calls else {"tool_calls"}
        )


Messages = Annotated[
    list[Message],
    Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True),
    BeforeValidator(_as_messages, json_schema_input_type=str | list[Message]),
]
