"""Builders for the nodes of xgrammar's structural tags, and the grammar that a request gets."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from appliance.frontend.inputs.constraints.keywords import Schema
from appliance.frontend.inputs.constraints.schemas import NarrowedSchema, SchemaError, narrow_schema
from appliance.frontend.inputs.constraints.validation import Validator
from appliance.frontend.outputs.reply_check import ReplyCheck
from appliance.grammar.patterns import translate_pattern
from appliance.web.errors import invalid

Tag = dict[str, Any]
SCALAR_TYPES = "string", "integer", "number", "boolean", "null"


@dataclass(frozen=True, slots=True)
class OutputGrammar:
    """A structural tag that a reply must match, with what the frontend must know about it."""

    field: str  # The request's field that asked for it.
    tag: Tag
    _: KW_ONLY
    unenforced: frozenset[str] = frozenset()  # Keywords of its schemas.
    # Text that a stop cuts short still matches, unless the cut is inside a structure.
    allows_free_text: bool = False
    structure_markers: tuple[tuple[str, str], ...] = ()  # Where each structure begins and ends.
    check: ReplyCheck | None = None  # Of a finished reply, if there are schemas.


def narrow_or_refuse(field: str, schema: Any, is_strict: bool) -> NarrowedSchema:
    """Narrows a schema. Raises 400 if it is invalid, or is strict and cannot be fully enforced."""
    try:
        narrowed = narrow_schema(schema)
    except SchemaError as error:
        raise invalid(field, str(error)) from None
    if is_strict:
        refuse_unenforced(field, narrowed.unenforced)
    return narrowed


def refuse_unenforced(field: str, keywords: set[str]) -> None:
    if keywords:
        names = ", ".join(sorted(keywords))
        raise invalid(
            field, f"{names} cannot be enforced here: remove that, or set strict to false"
        )


def schema_grammar(field: str, schema: Any, is_strict: bool = False) -> OutputGrammar:
    """The grammar of an answer that is one JSON value of a caller's schema."""
    narrowed = narrow_or_refuse(field, schema, is_strict)
    tag = json_value(narrowed.schema, narrowed.definitions)
    check = ReplyCheck(answer=Validator(narrowed.source, narrowed.unenforced))
    return OutputGrammar(field, tag, unenforced=frozenset(narrowed.unenforced), check=check)


def json_value(schema: Schema, definitions: dict[str, Schema]) -> Tag:
    """A value of a narrowed schema. Neither a scalar nor any value needs definitions."""
    needs_definitions = definitions and schema and schema.get("type") not in SCALAR_TYPES
    with_definitions = schema | {"$defs": definitions} if needs_definitions else schema
    return {"type": "json_schema", "json_schema": with_definitions}


def raw_string(searched: str, end: str) -> Tag:
    """Text that holds a match of a pattern, and that a marker will end."""
    return {"type": "raw_string", "pattern": searched, "end": end}


def raw_lark(definition: str, end: str) -> Tag:
    """Text that follows a Lark grammar, and that a marker will end."""
    return {"type": "raw_lark", "lark": definition, "end": end}


def pattern(text: str) -> Tag:
    """Text that matches a regex as a whole. Raises ValueError."""
    return {"type": "regex", "pattern": translate_pattern(text)}


def free_text(*excluded: str) -> Tag:
    """Any text that holds none of these markers."""
    return {"type": "any_text", "excludes": sorted(set(filter(None, excluded)))}


def sequence(*items: Tag | str) -> Tag:
    """The items in order, where a string is literal text and an empty one is left out."""
    tags = [
        {"type": "const_string", "value": item} if isinstance(item, str) else item
        for item in items
        if item
    ]
    if not tags:
        return {"type": "const_string", "value": ""}
    return {"type": "sequence", "elements": tags} if len(tags) > 1 else tags[0]


def either(*tags: Tag) -> Tag:
    return {"type": "or", "elements": tags} if len(tags) > 1 else tags[0]


def optional(tag: Tag) -> Tag:
    return {"type": "optional", "content": tag}


def repeated(tag: Tag) -> Tag:
    return {"type": "star", "content": tag}
