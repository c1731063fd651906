"""The tools of a Responses request, as the plain functions that the model is shown."""

from collections.abc import Iterator
from contextlib import suppress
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
from pydantic_core import from_json

from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label

CUSTOM_INPUT = "input"  # The one argument of the function that stands for a custom tool.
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

    def as_function(self) -> dict[str, Any]:
        return self.model_dump(exclude={"type"})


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

    def as_function(self) -> dict[str, Any]:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        is_regex = self.format.syntax == "regex"
        if is_regex:
            text["pattern"] = f"^(?:{self.format.definition or ''})$"
        elif self.format.definition:
            text["description"] += f" It must follow this Lark grammar:\n{self.format.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_INPUT: text},
            "required": [CUSTOM_INPUT],
            "additionalProperties": False,
        }
        fields = self.model_dump(include={"name", "description"})
        return fields | {"parameters": parameters, "strict": is_regex}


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

    @property
    def has_lark_grammar(self) -> bool:
        """Such a grammar is shown and not enforced: most models write the input escaped as JSON."""
        return isinstance(self.tool, _Custom) and self.tool.format.syntax == "lark"

    def as_function(self) -> dict[str, Any]:
        description = "\n\n".join(filter(None, [self.introduction, self.tool.description])) or None
        return self.tool.as_function() | {"name": self.shown_name, "description": description}

    def call_fields(self, arguments: str) -> dict[str, Any]:
        """The fields of the output item for a call of it."""
        fields = {"name": self.tool.name} | (
            {"namespace": self.namespace} if self.namespace else {}
        )
        if isinstance(self.tool, _Custom):
            return fields | {"type": "custom_tool_call", "input": _custom_input(arguments)}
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


def _custom_input(arguments: str) -> str:
    """A model that names the argument otherwise is understood. Anything else is passed on whole."""
    with suppress(ValueError):
        values = from_json(arguments or "{}", allow_partial="trailing-strings")
        if isinstance(values, dict):
            text = values.get(CUSTOM_INPUT, next(iter(values.values()), ""))
            if isinstance(text, str) and (CUSTOM_INPUT in values or len(values) <= 1):
                return text
    return arguments
