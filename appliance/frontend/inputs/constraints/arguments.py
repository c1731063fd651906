"""The grammar of a tool's arguments, in the styles other than JSON."""

import re
from collections.abc import Iterator

from appliance.frontend.inputs.constraints import tags
from appliance.frontend.inputs.constraints.keywords import Schema
from appliance.frontend.inputs.constraints.references import json_type
from appliance.frontend.inputs.constraints.schemas import NarrowedSchema
from appliance.frontend.inputs.constraints.tags import Tag, either, optional, repeated, sequence
from appliance.frontend.outputs.parsers.syntax import (
    ElementArguments,
    LiteralArguments,
    TagArguments,
    as_json,
)

_PLAIN_KEY = r"[\w.$-]+"
_MAX_COUNTED = 16  # Each counted character takes as long to compile as a small schema.
_MAX_ELEMENT_DEPTH = 3  # References are written out, so the grammar can grow with each level.
_Style = TagArguments | LiteralArguments | ElementArguments


def branches(schema: Schema, narrowed: NarrowedSchema) -> Iterator[Schema]:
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


def arguments_grammar(schema: Schema, style: _Style, narrowed: NarrowedSchema) -> Tag:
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
    if isinstance(style, ElementArguments):
        return _element(key, schema, style, narrowed, _MAX_ELEMENT_DEPTH)
    values = [_value(branch, style, narrowed) for branch in branches(schema, narrowed)]
    if not values:
        return None
    if isinstance(style, TagArguments):
        return sequence(style.before, key, either(*values), style.pad, style.after)
    return sequence(key, style.assign, either(*values))


def _element(
    key: Tag | str, schema: Schema, style: ElementArguments, narrowed: NarrowedSchema, depth: int
) -> Tag | None:
    """An element. What is too deep or too intricate for child elements is JSON in its text."""
    as_text = TagArguments(before="", between="", after=style.prefix)
    options = [*branches(schema, narrowed)]
    contents = [
        (depth and len(options) == 1 and _children(option, style, narrowed, depth - 1))
        or _value(option, as_text, narrowed)
        for option in options
    ]
    if not contents:
        return None
    return sequence(f"{style.prefix}<", key, ">", either(*contents), f"{style.prefix}</", key, ">")


def _children(
    schema: Schema, style: ElementArguments, narrowed: NarrowedSchema, depth: int
) -> Tag | None:
    """The child elements of a plain array or object."""
    if schema.get("items") and "prefixItems" not in schema:
        item = _element("item", schema["items"], style, narrowed, depth)
        fewest, most = schema.get("minItems", 0), schema.get("maxItems", -1)
        if not item or max(fewest, most) > _MAX_COUNTED:
            return None
        return {"type": "repeat", "min": fewest, "max": most, "content": item}
    if not schema.get("properties") or schema.keys() & {"minProperties", "maxProperties"}:
        return None
    members = []
    for key, value in schema["properties"].items():
        is_plain = value is not False and re.fullmatch(_PLAIN_KEY, key)
        member = _element(key, value, style, narrowed, depth) if is_plain else None
        if not member:
            return None
        members.append(member if key in schema.get("required", []) else optional(member))
    return sequence(*members)


def _value(schema: Schema, style: TagArguments | LiteralArguments, narrowed: NarrowedSchema) -> Tag:
    """One argument's value: raw text for a string, if the style has that, and otherwise JSON."""
    if isinstance(style, TagArguments):
        end_marker = style.after.strip()
        before_text = style.between + style.pad
        after_text = ""
    else:
        end_marker = before_text = after_text = style.quote
    marks_strings = bool(style.between_json if isinstance(style, TagArguments) else style.quote)
    is_never_text = schema and "enum" not in schema and schema["type"] != "string"
    if not end_marker or is_never_text:
        return sequence(
            _before_json(style, schema.get("type")), tags.json_value(schema, narrowed.definitions)
        )
    if not schema and marks_strings:  # So any value needs both forms.
        text = sequence(before_text, tags.free_text(end_marker), after_text)
        return either(text, sequence(_before_json(style, None), tags.json_value(schema, {})))
    if "enum" in schema:
        options = [
            sequence(before_text, value, after_text)
            if isinstance(value, str)
            else sequence(_before_json(style, json_type(value)), as_json(value))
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


def _before_json(style: TagArguments | LiteralArguments, kind: str | None) -> Tag | str:
    """What precedes a value that is written as JSON, and has this type or any."""
    if isinstance(style, LiteralArguments):
        return ""
    return either(*(sequence(between + style.pad) for between in style.betweens_for(kind)))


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
