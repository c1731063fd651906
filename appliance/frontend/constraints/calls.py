"""The grammar of tool calls, from the same spellings that the parser reads."""

import re
from collections.abc import Iterator

from appliance.frontend.constraints import tags
from appliance.frontend.constraints.keywords import Schema
from appliance.frontend.constraints.schemas import Narrowed
from appliance.frontend.constraints.tags import Rule, Tag, either, optional, repeated, sequence
from appliance.frontend.parsers.formats import Literals, Spelling, Tags, ToolFormat, as_json
from appliance.frontend.parsers.tools import Tool, Toolset
from appliance.web.errors import invalid

_PLAIN_KEY = re.compile(r"[\w.$-]+")
_MAX_COUNTED = 16  # Each counted character takes as long to compile as a small schema.


def calls_rule(toolset: Toolset, calls: ToolFormat) -> Rule:
    """One call or more, and nothing else."""
    schemas = {
        name: tags.screened(f"tools.{name}", {"type": "object"} | tool.parameters, tool.is_strict)
        for name, tool in toolset.tools.items()
    }
    sections = []
    for spelling in calls.spellings:
        call = either(*(_call(spelling, t, schemas[t.name]) for t in toolset.tools.values()))
        more = repeated(sequence(spelling.separator, call))
        is_parallel = toolset.is_parallel and not calls.is_single
        sections.append(
            sequence(spelling.opening, call, more if is_parallel else "", spelling.closing)
        )
    unenforced = frozenset(name for schema in schemas.values() for name in schema.unenforced)
    return Rule("tools", either(*sections), unenforced)


def _call(spelling: Spelling, tool: Tool, narrowed: Narrowed) -> Tag:
    style, field = spelling.arguments, f"tools.{tool.name}"
    objects = [*_branches(narrowed.schema, narrowed)]
    if any(branch.get("type") != "object" for branch in objects):
        raise invalid(field, "its parameters must be the schema of an object")
    if style is None:
        arguments = tags.json_value(narrowed.schema, narrowed.definitions)
    else:
        arguments = either(*(_members(branch, style, narrowed) for branch in objects))
    if tool.is_strict:
        tags.refuse_unenforced(field, narrowed.unenforced)
    number = tags.pattern(r":\d{1,6}") if spelling.is_numbered else ""
    return sequence(spelling.head(tool.name), number, spelling.between, arguments, spelling.tail)


def _branches(schema: Schema, narrowed: Narrowed) -> Iterator[Schema]:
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


def _members(schema: Schema, style: Tags | Literals, narrowed: Narrowed) -> Tag:
    narrowed.unenforced.update(schema.keys() & {"minProperties", "maxProperties"})
    required, members = schema.get("required", []), {}
    for key, value in schema.get("properties", {}).items():
        values = [_value(branch, style, narrowed) for branch in _branches(value, narrowed)]
        if not values or not _PLAIN_KEY.fullmatch(key):
            narrowed.unenforced.add("properties")
        elif isinstance(style, Tags):
            members[key] = sequence(style.before, key, either(*values), style.pad, style.after)
        else:
            members[key] = sequence(key, style.assign, either(*values))
    if isinstance(style, Tags):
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


def _value(schema: Schema, style: Tags | Literals, narrowed: Narrowed) -> Tag:
    """Strings are raw text, and all else is JSON."""
    if isinstance(style, Tags):
        end, before, after = style.after.strip(), style.between + style.pad, ""
        before_json = (style.between_json or style.between) + style.pad
    else:
        end, before, after, before_json = style.quote, style.quote, style.quote, ""
    if not end or (schema and "enum" not in schema and schema["type"] != "string"):
        return sequence(before_json, tags.json_value(schema, narrowed.definitions))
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
        return sequence(before, tags.pattern(schema["pattern"]), after)
    text, least = tags.free_text(end), schema.get("minLength", 0)
    if least > _MAX_COUNTED:
        least = 0
        narrowed.unenforced.add("minLength")
    if "maxLength" in schema:
        text["max_chars"] = schema["maxLength"] - least
    start = tags.pattern(f"[^<]{{{least}}}") if least else ""  # No end marker can begin in it.
    return sequence(before, start, text, after)
