"""The grammar of tool calls, from the same `CallSyntax` that the parser reads."""

from appliance.frontend.inputs import limits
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
from appliance.frontend.outputs.parsers.tools import CUSTOM_INPUT, Tool, Toolset
from appliance.frontend.outputs.reply_check import ReplyCheck
from appliance.grammar.lark import UnenforceableError, lark_rules
from appliance.grammar.patterns import translate_terminal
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


def tool_calls_grammar(
    toolset: Toolset, tool_format: ToolFormat, enforces_schemas: bool = True
) -> OutputGrammar:
    """The grammar of one tool call or more, and nothing else.

    Without `enforces_schemas`, a tool that has no Lark grammar takes any arguments.
    """
    if sum(len(tool.lark) for tool in toolset.tools.values()) > limits.MAX_GRAMMAR_BYTES:
        raise invalid("tools", f"their grammars have over {limits.MAX_GRAMMAR_BYTES:,} characters")
    schemas = {
        name: _narrowed(tool if enforces_schemas or tool.lark else Tool(name, {}))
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


def _narrowed(tool: Tool) -> NarrowedSchema:
    """A tool's narrowed schema, in which a Lark grammar is the keyword `lark` of the input."""
    field = f"tools.{tool.name}"
    narrowed = tags.narrow_or_refuse(field, _parameters(tool), tool.is_strict)
    if tool.lark:
        try:
            lark_rules(tool.lark, translate_terminal)
        except UnenforceableError:
            narrowed.unenforced.add("lark")
        except ValueError as error:
            raise invalid(field, f"not a valid Lark grammar: {error}") from None
        else:
            narrowed.schema["properties"][CUSTOM_INPUT]["lark"] = tool.lark
    return narrowed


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
