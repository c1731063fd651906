"""The grammar of tool calls, from the same `CallSyntax` that the parser reads."""

import re
from collections.abc import Iterator

from appliance.frontend.inputs.constraints import tags
from appliance.frontend.inputs.constraints.keywords import Schema
from appliance.frontend.inputs.constraints.schemas import NarrowedSchema
from appliance.frontend.inputs.constraints.tags import (
    OutputGrammar,
    Tag,
    either,
    optional,
    repeated,
    sequence,
)
from appliance.frontend.inputs.constraints.validation import Validator
from appliance.frontend.outputs.parsers.formats import (
    CallSyntax,
    LiteralArguments,
    TagArguments,
    ToolFormat,
    as_json,
)
from appliance.frontend.outputs.parsers.tools import Tool, Toolset
from appliance.frontend.outputs.reply_check import ReplyCheck
from appliance.web.errors import invalid

_PLAIN_KEY = r"[\w.$-]+"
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
_MAX_COUNTED = 16  # Each counted character takes as long to compile as a small schema.
_Style = TagArguments | LiteralArguments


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
    objects = [*_branches(narrowed.schema, narrowed)]
    if any(branch.get("type") != "object" for branch in objects):
        raise invalid(field, "its parameters must be the schema of an object")
    if syntax.arguments is None:
        arguments = tags.json_value(narrowed.schema, narrowed.definitions)
    else:
        arguments = either(*(_arguments(branch, syntax.arguments, narrowed) for branch in objects))
    if tool.is_strict:
        tags.refuse_unenforced(field, narrowed.unenforced)
    number = tags.pattern(r":\d{1,6}") if syntax.is_numbered else ""
    return sequence(syntax.head(tool.name), number, syntax.between, arguments, syntax.tail)


def _branches(schema: Schema, narrowed: NarrowedSchema) -> Iterator[Schema]:
    """A schema's alternatives, through any `anyOf` and `$ref`."""
    pending = [schema]
    seen = set()
    while pending:
        node = pending.pop(0)
        if "anyOf" in node:
            pending += node["anyOf"]
        elif "$ref" not in node:
            yield node
        elif node["$ref"] not in seen:
            seen.add(node["$ref"])
            pending.append(narrowed.definitions[node["$ref"].rpartition("/")[2]])


def _arguments(schema: Schema, style: _Style, narrowed: NarrowedSchema) -> Tag:
    """The arguments of one object's schema, in a style other than JSON."""
    narrowed.unenforced.update(schema.keys() & {"minProperties", "maxProperties"})
    required = schema.get("required", [])
    members = {}
    for key, value in schema.get("properties", {}).items():
        if value is False:
            continue
        member = _member(key, value, style, narrowed) if re.fullmatch(_PLAIN_KEY, key) else None
        if member:
            members[key] = member
        else:
            narrowed.unenforced.add("required" if key in required else "properties")
    unlisted = None if "properties" in schema else _unlisted_member(schema, style, narrowed)
    if isinstance(style, LiteralArguments):
        if unlisted:
            members[""] = unlisted
        return sequence(style.opening, *_comma_separated(members, required), style.closing)
    if unlisted:
        return repeated(unlisted)
    return sequence(*(tag if key in required else optional(tag) for key, tag in members.items()))


def _comma_separated(members: dict[str, Tag], required: list[str]) -> list[Tag]:
    """The members with commas between them. A required one comes first, and so needs none."""
    if not members:
        return []
    comma = tags.pattern(", ?")
    first = next((key for key in members if key in required), None)
    if first is None:  # No member can be counted on to come first, so any order is allowed.
        member = either(*members.values())
        return [optional(sequence(member, repeated(sequence(comma, member))))]
    listed = [members[first]]
    for key, member in members.items():
        if key != first:
            after_comma = sequence(comma, member)
            listed.append(after_comma if key in required else optional(after_comma))
    return listed


def _unlisted_member(schema: Schema, style: _Style, narrowed: NarrowedSchema) -> Tag | None:
    """An argument of a tool that lists none, but takes some."""
    value = schema["additionalProperties"]
    if value is False:
        return None
    if schema.get("propertyNames") != {"type": "string"}:
        narrowed.unenforced.update(["patternProperties", "propertyNames"])
    return _member(tags.pattern(_PLAIN_KEY), {} if value is True else value, style, narrowed)


def _member(key: Tag | str, schema: Schema, style: _Style, narrowed: NarrowedSchema) -> Tag | None:
    values = [_value(branch, style, narrowed) for branch in _branches(schema, narrowed)]
    if not values:
        return None
    if isinstance(style, TagArguments):
        return sequence(style.before, key, either(*values), style.pad, style.after)
    return sequence(key, style.assign, either(*values))


def _value(schema: Schema, style: _Style, narrowed: NarrowedSchema) -> Tag:
    """One argument's value: raw text for a string, if the style has that, and otherwise JSON."""
    if isinstance(style, TagArguments):
        end_marker = style.after.strip()
        before_text = style.between + style.pad
        after_text = ""
        before_json = (style.between_json or style.between) + style.pad
    else:
        end_marker = before_text = after_text = style.quote
        before_json = ""
    is_never_text = schema and "enum" not in schema and schema["type"] != "string"
    if not end_marker or is_never_text:
        return sequence(before_json, tags.json_value(schema, narrowed.definitions))
    if (
        not schema and before_text != before_json
    ):  # The style marks strings, so any value needs both.
        text = sequence(before_text, tags.free_text(end_marker), after_text)
        return either(text, sequence(before_json, tags.json_value(schema, {})))
    if "enum" in schema:
        options = [
            sequence(before_text, value, after_text)
            if isinstance(value, str)
            else sequence(before_json, as_json(value))
            for value in schema["enum"]
        ]
        return either(*options)
    if "pattern" in schema:
        return sequence(before_text, tags.raw_string(schema["pattern"], end_marker), after_text)
    min_length = schema.get("minLength", 0)
    if min_length > _MAX_COUNTED:
        min_length = 0
        narrowed.unenforced.add("minLength")
    text = _raw_text(min_length, schema.get("maxLength"), end_marker)
    return sequence(before_text, text, after_text)


def _raw_text(min_length: int, max_length: int | None, end_marker: str) -> Tag:
    """Text of bounded length, in whose first `min_length` characters no end marker begins."""

    def rest(num_written: int) -> Tag:
        text = tags.free_text(end_marker)
        if max_length is not None:
            text["max_chars"] = max_length - num_written
        return text

    if not min_length:
        return rest(0)
    first, second = map(re.escape, end_marker[:2])
    options = [sequence(tags.pattern(f"[^{first}]{{{min_length}}}"), rest(min_length))]
    if max_length is None or max_length > min_length:
        # Text such as markup, which may begin as the marker does.
        start = f"(?s).[^{second}]{{{min_length - 1}}}[^{first}{second}]"
        options.append(sequence(tags.pattern(start), rest(min_length + 1)))
    return either(*options)
