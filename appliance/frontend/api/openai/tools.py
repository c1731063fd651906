"""The tools of a chat request, and its choice among them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo

from appliance.frontend.api.openai.common import OpenAIRequest
from appliance.frontend.api.openai.custom_tools import Custom, ToolName
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.constraints.schemas import SchemaError, checked_schema
from appliance.frontend.outputs.parsers.tools import Tool, Toolset
from appliance.web.errors import invalid


class Function(Body):
    """A function that the model may call."""

    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}
    strict: bool = False

    def as_tool(self) -> Tool:
        """The tool, with its schema checked. Raises SchemaError."""
        return Tool(self.name, checked_schema(self.parameters), self.strict)


class FunctionTool(Body):
    """A tool that is a function."""

    type: Literal["function"] = "function"
    definition: Function = Field(alias="function")


class CustomTool(Body):
    """A tool whose input is free text."""

    type: Literal["custom"]
    definition: Custom = Field(alias="custom")


def _as_tool(given: object, info: ValidationInfo) -> FunctionTool | CustomTool:
    """A tagged union would put its tag into the name of each field that an error names."""
    is_custom = isinstance(given, dict) and given.get("type") == "custom"
    return (CustomTool if is_custom else FunctionTool).model_validate(given, context=info.context)


Tools = Annotated[
    list[Annotated[FunctionTool | CustomTool, BeforeValidator(_as_tool)]],
    Field(max_length=limits.MAX_TOOLS, fail_fast=True),
]


class ToolChoice(Body):
    """Whether the model must call a tool, and which it may call."""

    mode: Literal["none", "auto", "required"] = "auto"
    tools: Tools | None = None  # Only these may be called.
    is_single: bool = False


def _as_choice(given: object) -> object:
    if not isinstance(given, dict):
        return {"mode": given}
    if given.get("type") == "allowed_tools":
        return given.get("allowed_tools")
    return {"mode": "required", "tools": [given], "is_single": True}


class ToolRequest(OpenAIRequest):
    """The fields of a chat request that offer tools."""

    tools: Tools = []
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(_as_choice, json_schema_input_type=str | dict[str, Any])
    ] = ToolChoice()
    parallel_tool_calls: bool = True

    def toolset(self) -> Toolset | None:
        """The tools that the reply may call, or None if it may call none."""
        tools = tools_by_name(self.tools)
        choice = self.tool_choice
        if choice.tools is not None:
            names = [tool.definition.name for tool in choice.tools]
            if unknown := [name for name in names if name not in tools]:
                raise invalid("tool_choice", f"{unknown[0]!r} is not among the tools")
            tools = {name: tools[name] for name in names}
        if choice.mode == "required" and not tools:
            raise invalid("tool_choice", "it requires a call, but there are no tools")
        if choice.mode == "none" or not tools:
            return None
        is_parallel = self.parallel_tool_calls and not choice.is_single
        return Toolset(tools, is_required=choice.mode == "required", is_parallel=is_parallel)

    def shown_tools(self) -> list[dict[str, Any]]:
        """The tools for the template: all, whichever is chosen, so that the prefix stays cached."""
        shown = [] if self.tool_choice.mode == "none" else self.tools
        names = "name", "description", "parameters"
        functions = ({name: getattr(tool.definition, name) for name in names} for tool in shown)
        return [{"type": "function", "function": function} for function in functions]


def tools_by_name(listed: Tools) -> dict[str, Tool]:
    """The tools with their schemas checked. Raises 400 for a bad schema or a repeated name."""
    tools: dict[str, Tool] = {}
    for index, given in enumerate(tool.definition for tool in listed):
        if given.name in tools:
            raise invalid("tools", f"two are named {given.name!r}")
        try:
            tools[given.name] = given.as_tool()
        except SchemaError as error:
            raise invalid(f"tools.{index}.function.parameters", str(error)) from None
    return tools
