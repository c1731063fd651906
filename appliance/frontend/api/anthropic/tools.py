"""The tools of a Messages request, and the blocks that add and remove one in mid-conversation."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, ValidationInfo

from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label


class Tool(Body):
    """A tool that the model may call."""

    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool = False

    def as_function(self) -> dict[str, Any]:
        return self.model_dump(exclude={"input_schema"}) | {"parameters": self.input_schema}


def _tool_type(tool: object) -> str:
    return str(tool.get("type") or "custom")[:40] if isinstance(tool, dict) else "custom"


def _only_custom(tool: object) -> object:
    if (kind := _tool_type(tool)) != "custom":
        raise ValueError(f"the tool type {kind} is not supported: give an input_schema")
    return tool


def _without_search(tools: object, info: ValidationInfo) -> object:
    """A search among the tools has nothing to find, since the model is shown them all."""
    if not isinstance(tools, list) or len(tools) > limits.MAX_TOOLS:
        return tools
    kept = []
    for tool in tools:
        if not _tool_type(tool).startswith("tool_search_tool_"):
            kept.append(tool)
        elif info.context:
            info.context.ignored.add(f"tools.{_tool_type(tool)}")
    return kept


_CustomTool = Annotated[Tool, BeforeValidator(_only_custom)]
Tools = Annotated[
    list[_CustomTool],
    Field(max_length=limits.MAX_TOOLS, fail_fast=True),
    BeforeValidator(_without_search),
]


class _Reference(Body):
    """A tool that was defined earlier."""

    type: Literal["tool_reference"]
    name: Label


class _Definition(Body):
    """A tool that is defined here."""

    type: Literal["tool_definition"]
    definition: _CustomTool

    @property
    def name(self) -> str:
        return self.definition.name


class ToolChange(Body):
    """A block that offers or withdraws a tool from here on."""

    type: Literal["tool_addition", "tool_removal"]
    tool: Annotated[_Reference | _Definition, Discriminator("type")]

    @property
    def definition(self) -> Tool | None:
        return self.tool.definition if isinstance(self.tool, _Definition) else None

    @property
    def is_removal(self) -> bool:
        return self.type == "tool_removal"

    def chat_parts(self) -> list[dict[str, Any]]:
        verb = "can no longer" if self.is_removal else "can"
        return [{"type": "text", "text": f"The tool {self.tool.name} {verb} be called."}]
