"""The pieces of a structural tag, and a constraint made of them."""

from dataclasses import dataclass
from typing import Any

from appliance.frontend.inputs.constraints.keywords import Schema
from appliance.frontend.inputs.constraints.schemas import NarrowedSchema, SchemaError, narrow_schema
from appliance.frontend.inputs.constraints.validation import Validator
from appliance.frontend.outputs.reply_check import ReplyCheck
from appliance.grammar.patterns import translate_pattern
from appliance.web.errors import invalid

Tag = dict[str, Any]


@dataclass(frozen=True, slots=True)
class OutputGrammar:
    """What an answer must be."""

    field: str  # That asked for it.
    tag: Tag
    unenforced: frozenset[str] = frozenset()  # Keywords of its schemas.
    is_free: bool = False  # Text that is cut short still keeps to it,
    structures: tuple[tuple[str, str], ...] = ()  # unless the cut is between one of these pairs.
    check: ReplyCheck | None = None  # Of a finished reply, if there are schemas.


def screened(field: str, schema: Any, is_strict: bool) -> NarrowedSchema:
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
    narrowed = screened(field, schema, is_strict)
    tag = json_value(narrowed.schema, narrowed.definitions)
    check = ReplyCheck(answer=Validator(narrowed.source, narrowed.unenforced))
    return OutputGrammar(field, tag, frozenset(narrowed.unenforced), check=check)


def json_value(schema: Schema, definitions: dict[str, Schema]) -> Tag:
    """A value of a narrowed schema. Any value needs no definitions."""
    whole = schema | {"$defs": definitions} if definitions and schema else schema
    return {"type": "json_schema", "json_schema": whole}


def raw_string(searched: str, end: str) -> Tag:
    """Text that holds a match of a pattern, and that a marker will end."""
    return {"type": "raw_string", "pattern": searched, "end": end}


def pattern(text: str) -> Tag:
    """Raises ValueError."""
    return {"type": "regex", "pattern": translate_pattern(text)}


def free_text(*excluded: str) -> Tag:
    return {"type": "any_text", "excludes": sorted(set(filter(None, excluded)))}


def sequence(*items: Tag | str) -> Tag:
    tags = [
        {"type": "const_string", "value": item} if isinstance(item, str) else item
        for item in items
        if item
    ]
    if not tags:
        return {"type": "const_string", "value": ""}
    return {"type": "sequence", "elements": tags} if tags[1:] else tags[0]


def either(*tags: Tag) -> Tag:
    return {"type": "or", "elements": tags} if tags[1:] else tags[0]


def optional(tag: Tag) -> Tag:
    return {"type": "optional", "content": tag}


def repeated(tag: Tag) -> Tag:
    return {"type": "star", "content": tag}
