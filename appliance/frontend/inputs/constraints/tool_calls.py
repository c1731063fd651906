"""The grammar of tool calls, from the same spellings that the parser reads."""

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


def tool_calls_grammar(toolset: Toolset, calls: ToolFormat) -> OutputGrammar:
    """One call or more, and nothing else."""
    schemas = {
        name: tags.screened(f"tools.{name}", _parameters(tool), tool.is_strict)
        for name, tool in toolset.tools.items()
    }
    sections = []
    for syntax in calls.syntaxes:
        call = either(*(_call(syntax, t, schemas[t.name]) for t in toolset.tools.values()))
        more = repeated(sequence(syntax.separator, call))
        is_parallel = toolset.is_parallel and not calls.is_single
        sections.append(sequence(syntax.opening, call, more if is_parallel else "", syntax.closing))
    unenforced = frozenset(name for schema in schemas.values() for name in schema.unenforced)
    validators = {name: Validator(s.source, s.unenforced) for name, s in schemas.items()}
    return OutputGrammar("tools", either(*sections), unenforced, check=ReplyCheck(tools=validators))


def _parameters(tool: Tool) -> Schema:
    """The schema of a tool's arguments. Empty `properties` are how a tool says that it has none."""
    schema = {"type": "object"} | tool.parameters
    if schema.get("properties") == {} and not any(map(schema.get, _NAMING_KEYWORDS)):
        return {"additionalProperties": False} | schema
    return schema


def _call(syntax: CallSyntax, tool: Tool, narrowed: NarrowedSchema) -> Tag:
    style, field = syntax.arguments, f"tools.{tool.name}"
    objects = [*_branches(narrowed.schema, narrowed)]
    if any(branch.get("type") != "object" for branch in objects):
        raise invalid(field, "its parameters must be the schema of an object")
    if style is None:
        arguments = tags.json_value(narrowed.schema, narrowed.definitions)
    else:
        arguments = either(*(_members(branch, style, narrowed) for branch in objects))
    if tool.is_strict:
        tags.refuse_unenforced(field, narrowed.unenforced)
    number = tags.pattern(r":\d{1,6}") if syntax.is_numbered else ""
    return sequence(syntax.head(tool.name), number, syntax.between, arguments, syntax.tail)


def _branches(schema: Schema, narrowed: NarrowedSchema) -> Iterator[Schema]:
    pending, seen = [schema], set()
    while pending:
        node = pending.pop(0)
        if "anyOf" in node:
            pending += node["anyOf"]
        elif "$ref" not in node:
            yield node
        elif node["$ref"] not in seen:
            seen.add(node["$ref"])
            pending.append(narrowed.definitions[node["$ref"].rpartition("/")[2]])


def _members(
    schema: Schema, style: TagArguments | LiteralArguments, narrowed: NarrowedSchema
) -> Tag:
    narrowed.unenforced.update(schema.keys() & {"minProperties", "maxProperties"})
    required, members = schema.get("required", []), {}
    for key, value in schema.get("properties", {}).items():
        if value is False:
            continue
        if re.fullmatch(_PLAIN_KEY, key) and (member := _member(key, value, style, narrowed)):
            members[key] = member
        else:
            narrowed.unenforced.add("required" if key in required else "properties")
    if "properties" not in schema and (member := _unlisted_member(schema, style, narrowed)):
        if isinstance(style, TagArguments):
            return repeated(member)
        members[""] = member
    if isinstance(style, TagArguments):
        return sequence(
            *(tag if key in required else optional(tag) for key, tag in members.items())
        )
    comma, listed = tags.pattern(", ?"), list[Tag]()
    if firsts := [key for key in members if key in required][:1]:
        listed.append(members.pop(firsts[0]))
        for key, tag in members.items():
            listed.append(
                sequence(comma, tag) if key in required else optional(sequence(comma, tag))
            )
    elif members:  # None can be counted on to come first.
        member = either(*members.values())
        listed.append(optional(sequence(member, repeated(sequence(comma, member)))))
    return sequence(style.opening, *listed, style.closing)


def _unlisted_member(
    schema: Schema, style: TagArguments | LiteralArguments, narrowed: NarrowedSchema
) -> Tag | None:
    """An argument of a tool that lists none, but takes some."""
    if (value := schema["additionalProperties"]) is False:
        return None
    if schema.get("propertyNames") != {"type": "string"}:
        narrowed.unenforced.update(["patternProperties", "propertyNames"])
    return _member(tags.pattern(_PLAIN_KEY), {} if value is True else value, style, narrowed)


def _member(
    key: Tag | str, schema: Schema, style: TagArguments | LiteralArguments, narrowed: NarrowedSchema
) -> Tag | None:
    values = [_value(branch, style, narrowed) for branch in _branches(schema, narrowed)]
    if not values:
        return None
    if isinstance(style, TagArguments):
        return sequence(style.before, key, either(*values), style.pad, style.after)
    return sequence(key, style.assign, either(*values))


def _value(schema: Schema, style: TagArguments | LiteralArguments, narrowed: NarrowedSchema) -> Tag:
    """Strings are raw text, and all else is JSON."""
    if isinstance(style, TagArguments):
        end, before, after = style.after.strip(), style.between + style.pad, ""
        before_json = (style.between_json or style.between) + style.pad
    else:
        end, before, after, before_json = style.quote, style.quote, style.quote, ""
    if not end or (schema and "enum" not in schema and schema["type"] != "string"):
        return sequence(before_json, tags.json_value(schema, narrowed.definitions))
    if not schema and before != before_json:  # The format marks strings, so any value needs both.
        as_text = sequence(before, tags.free_text(end), after)
        return either(as_text, sequence(before_json, tags.json_value(schema, {})))
    if "enum" in schema:
        return either(
            *(
                sequence(before, v, after)
                if isinstance(v, str)
                else sequence(before_json, as_json(v))
                for v in schema["enum"]
            )
        )
    if "pattern" in schema:
        return sequence(before, tags.raw_string(schema["pattern"], end), after)
    least = schema.get("minLength", 0)
    if least > _MAX_COUNTED:
        least = 0
        narrowed.unenforced.add("minLength")
    return sequence(before, _raw_text(least, schema.get("maxLength"), end), after)


def _raw_text(least: int, most: int | None, end: str) -> Tag:
    """Text of bounded length. The end marker must not begin among the first `least` characters."""

    def rest(written: int) -> Tag:
        return tags.free_text(end) | ({} if most is None else {"max_chars": most - written})

    if not least:
        return rest(0)
    first, second = map(re.escape, end[:2])
    options = [sequence(tags.pattern(f"[^{first}]{{{least}}}"), rest(least))]
    if most is None or most > least:  # Such as markup, which begins as the marker does.
        start = f"(?s).[^{second}]{{{least - 1}}}[^{first}{second}]"
        options.append(sequence(tags.pattern(start), rest(least + 1)))
    return either(*options)
