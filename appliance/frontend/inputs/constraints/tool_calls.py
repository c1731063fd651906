"""The grammar of tool calls, from the same `CallSyntax` that the parser reads."""

from appliance.frontend.inputs.constraints import tags
from appliance.frontend.inputs.constraints.arguments import arguments_grammar, branches
from appliance.frontend.inputs.constraints.keywords import Schema
from appliance.frontend.inputs.constraints.schemas import NarrowedSchema
from appliance.frontend.inputs.constraints.tags import (
    OutputGrammar,
    Tag,
    either,
    repeated,
    sequence,
)
from appliance.frontend.inputs.constraints.validation import Validator
from appliance.frontend.outputs.parsers.syntax import (
    CallSyntax,
    ToolFormat,
)
from appliance.frontend.outputs.parsers.tools import Tool, Toolset
from appliance.frontend.outputs.reply_check import ReplyCheck
from appliance.web.errors import invalid

# Beside any of these, empty `properties` still leave a tool with arguments.
_NAMING_KEYWORDS = (
    "$ref",
    "allOf",
    "anyOf",
    "oneOf",
    "required",
    "minProperties",
    "patternProperties",
    "propertyNames",
    "unevaluatedProperties",
)


def tool_calls_grammar(toolset: Toolset, tool_format: ToolFormat) -> OutputGrammar:
    """The grammar of one tool call or more, and nothing else."""
    schemas = {
        name: tags.narrow_or_refuse(f"tools.{name}", _parameters(tool), tool.is_strict)
        for name, tool in toolset.tools.items()
    }
    is_parallel = toolset.is_parallel and not tool_format.is_single
    sections = []
    for syntax in tool_format.syntaxes:
        call = either(*(_call(syntax, tool, schemas[tool.name]) for tool in toolset.tools.values()))
        more_calls = repeated(sequence(syntax.separator, call)) if is_parallel else ""
        sections.append(sequence(syntax.opening, call, more_calls, syntax.closing))
    unenforced = frozenset(name for schema in schemas.values() for name in schema.unenforced)
    validators = {name: Validator(s.source, s.unenforced) for name, s in schemas.items()}
    check = ReplyCheck(tools=validators)
    return OutputGrammar("tools", either(*sections), unenforced=unenforced, check=check)


def _parameters(tool: Tool) -> Schema:
    """The schema of a tool's arguments. Empty `properties` are how a tool says that it has none."""
    schema = {"type": "object"} | tool.parameters
    if schema.get("properties") == {} and not any(map(schema.get, _NAMING_KEYWORDS)):
        return {"additionalProperties": False} | schema
    return schema


def _call(syntax: CallSyntax, tool: Tool, narrowed: NarrowedSchema) -> Tag:
    """One call of a tool. What its syntax cannot enforce is added to `narrowed.unenforced`."""
    field = f"tools.{tool.name}"
    objects = [*branches(narrowed.schema, narrowed)]
    if any(branch.get("type") != "object" for branch in objects):
        raise invalid(field, "its parameters must be the schema of an object")
    if syntax.arguments is None:
        arguments = tags.json_value(narrowed.schema, narrowed.definitions)
    else:
        arguments = either(
            *(arguments_grammar(branch, syntax.arguments, narrowed) for branch in objects)
        )
    if tool.is_strict:
        tags.refuse_unenforced(field, narrowed.unenforced)
    label = (
        sequence(syntax.label.marker, tags.pattern(syntax.label.pattern)) if syntax.label else ""
    )
    return sequence(syntax.head(tool.name), label, syntax.between, arguments, syntax.tail)
