"""The grammar of a tool's arguments, in the styles other than JSON."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice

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
_MAX_ELEMENT_DEPTH = 3  # References are written out, so the grammar can grow with each level,
_MAX_CHILD_ELEMENTS = 128  # and with each child.
_Style = TagArguments | LiteralArguments | ElementArguments
_MemberGrammar = Callable[[Tag | str, Schema], Tag | None]  # Takes a key, and its value's schema.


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
    member_of: _MemberGrammar = (
        _ElementGrammar(style, narrowed).element
        if isinstance(style, ElementArguments)
        else partial(_member, style, narrowed)
    )
    members = {}
    for key, value in schema.get("properties", {}).items():
        if value is False:
            continue
        member = member_of(key, value) if re.fullmatch(_PLAIN_KEY, key) else None
        if member:
            members[key] = member
        else:
            narrowed.unenforced.add("required" if key in required else "properties")
    unlisted = None if "properties" in schema else _unlisted_member(schema, member_of, narrowed)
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


def _unlisted_member(
    schema: Schema, member_of: _MemberGrammar, narrowed: NarrowedSchema
) -> Tag | None:
    """An argument of a tool that lists none, but takes some."""
    value = schema["additionalProperties"]
    if value is False:
        return None
    if schema.get("propertyNames") != {"type": "string"}:
        narrowed.unenforced.update(["patternProperties", "propertyNames"])
    return member_of(tags.pattern(_PLAIN_KEY), {} if value is True else value)


def _member(
    style: TagArguments | LiteralArguments, narrowed: NarrowedSchema, key: Tag | str, schema: Schema
) -> Tag | None:
    values = [_value(branch, style, narrowed) for branch in branches(schema, narrowed)]
    if not values:
        return None
    if isinstance(style, TagArguments):
        return sequence(style.before, key, either(*values), style.pad, style.after)
    return sequence(key, style.assign, either(*values))


class _ElementGrammar:
    """One call's elements. What is too large or intricate for child elements is JSON in a text."""

    def __init__(self, style: ElementArguments, narrowed: NarrowedSchema) -> None:
        self._prefix = style.prefix
        self._narrowed = narrowed
        self._num_children_left = _MAX_CHILD_ELEMENTS

    def element(
        self, key: Tag | str, schema: Schema, depth: int = _MAX_ELEMENT_DEPTH
    ) -> Tag | None:
        prefix = self._prefix
        as_text = TagArguments(before="", between="", after=prefix)
        options = [*branches(schema, self._narrowed)]
        # The parser could not tell which of several containers the children belong to.
        num_containers = sum(option.get("type") not in tags.SCALAR_TYPES for option in options)
        contents = [
            (depth and num_containers == 1 and self._children(option, depth - 1))
            or _value(option, as_text, self._narrowed)
            for option in options
        ]
        if not contents:
            return None
        return sequence(f"{prefix}<", key, ">", either(*contents), f"{prefix}</", key, ">")

    def _children(self, schema: Schema, depth: int) -> Tag | None:
        """The child elements of a plain array or object."""
        if schema.get("items") and "prefixItems" not in schema:
            fewest, most = schema.get("minItems", 0), schema.get("maxItems", -1)
            if max(fewest, most) > _MAX_COUNTED or not self._reserve([schema["items"]]):
                return None
            item = self.element("item", schema["items"], depth)
            return item and {"type": "repeat", "min": fewest, "max": most, "content": item}
        properties = schema.get("properties")
        if not properties or schema.keys() & {"minProperties", "maxProperties"}:
            return None
        if False in properties.values() or not self._reserve(properties.values()):
            return None
        members = []
        for key, value in properties.items():
            member = self.element(key, value, depth) if re.fullmatch(_PLAIN_KEY, key) else None
            if not member:
                return None
            members.append(member if key in schema.get("required", []) else optional(member))
        return sequence(*members)

    def _reserve(self, schemas: Iterable[Schema]) -> bool:
        """Counts the alternatives of some children, unless there is no room for them."""
        options = (option for schema in schemas for option in branches(schema, self._narrowed))
        count = len([*islice(options, self._num_children_left + 1)])
        if count > self._num_children_left:
            return False
        self._num_children_left -= count
        return True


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
    if "lark" in schema:
        return sequence(before_text, tags.raw_lark(schema["lark"], end_marker), after_text)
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
