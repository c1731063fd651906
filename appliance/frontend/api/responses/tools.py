"""The tools of a Responses request, as the plain functions that the model is shown."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    ValidationInfo,
    computed_field,
)

from appliance.frontend.api.openai.custom_tools import custom_input
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label

ADDITIONAL_TOOLS = "additional_tools"  # The type of an input item.


class _Function(Body):
    """A function that the model may call."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    @computed_field  # type: ignore[prop-decorator]
    @property
    def type(self) -> str:
        """A request may leave it out, and a response repeats it."""
        return "function"

    def chat_fields(self) -> dict[str, Any]:
        return self.model_dump(include={"parameters", "strict"})


class _Format(Body):
    """What a custom tool's input looks like."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None


class _Custom(Body):
    """A tool whose input is free text."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: _Format = _Format()

    def chat_fields(self) -> dict[str, Any]:
        grammar = self.format.model_dump(exclude={"type"}) if self.format.definition else None
        return {"format": {"type": self.format.type, "grammar": grammar}}


def _tool_type(tool: object) -> str:
    """The type of a tool that is being validated, or dumped."""
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return str(kind or "function")[:40]


_Callable = Annotated[_Function, Tag("function")] | Annotated[_Custom, Tag("custom")]


class _Namespace(Body):
    """Tools under a common name."""

    type: Literal["namespace"]
    name: Label
    description: str = ""
    tools: Annotated[
        list[Annotated[_Callable, Discriminator(_tool_type)]],
        Field(max_length=limits.MAX_TOOLS, fail_fast=True),
    ]


def _without_hosted(tools: object, info: ValidationInfo) -> object:
    """Agents offer hosted tools, such as `web_search`, by default. They work well without."""
    if not isinstance(tools, list) or len(tools) > limits.MAX_TOOLS:
        return tools
    kept = []
    for tool in tools:
        if _tool_type(tool) in ("function", "custom", "namespace"):
            kept.append(tool)
        elif info.context:
            info.context.ignored.add(f"tools.{_tool_type(tool)}")
    return kept


Tools = Annotated[
    list[Annotated[_Callable | Annotated[_Namespace, Tag("namespace")], Discriminator(_tool_type)]],
    Field(max_length=limits.MAX_TOOLS, fail_fast=True),
    BeforeValidator(_without_hosted),
]
_TOOLS: TypeAdapter[Tools] = TypeAdapter(Tools)


class OfferedTool(NamedTuple):
    """One tool that the model may call, and the namespace that it is in."""

    tool: _Function | _Custom
    namespace: str = ""
    introduction: str = ""  # The namespace's description, which goes with its first tool.

    @property
    def shown_name(self) -> str:
        return shown_name(self.tool.name, self.namespace)

    def as_chat_tool(self) -> dict[str, Any]:
        description = "\n\n".join(filter(None, [self.introduction, self.tool.description]))
        fields = self.tool.chat_fields() | {"name": self.shown_name, "description": description}
        return {"type": self.tool.type, self.tool.type: fields}

    def call_fields(self, arguments: str) -> dict[str, Any]:
        """The fields of the output item for a call of it."""
        fields = {"name": self.tool.name} | (
            {"namespace": self.namespace} if self.namespace else {}
        )
        if isinstance(self.tool, _Custom):
            return fields | {"type": "custom_tool_call", "input": custom_input(arguments)}
        return fields | {"type": "function_call", "arguments": arguments}


def offered_tools(tools: Tools, items: list[dict[str, Any]]) -> list[OfferedTool]:
    """A request's tools, and those that its items add. One that is added replaces its namesake."""
    added = {
        tool.shown_name: tool
        for item in items
        if item["type"] == ADDITIONAL_TOOLS
        for tool in _flattened(_TOOLS.validate_python(item["tools"]))
    }
    own = [added.pop(tool.shown_name, tool) for tool in _flattened(tools)]
    return [*own, *added.values()]


def _flattened(tools: Tools) -> Iterator[OfferedTool]:
    for tool in tools:
        if isinstance(tool, _Namespace):
            for index, member in enumerate(tool.tools):
                yield OfferedTool(member, tool.name, "" if index else tool.description)
        else:
            yield OfferedTool(tool)


def shown_name(name: str, namespace: str | None) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace}__{name}" if namespace else name
