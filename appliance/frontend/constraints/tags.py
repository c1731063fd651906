"""The pieces of a structural tag, and a constraint made of them."""

from dataclasses import dataclass
from typing import Any

from appliance.frontend.constraints.keywords import Schema
from appliance.frontend.constraints.patterns import respell
from appliance.frontend.constraints.schemas import Narrowed, SchemaError, narrow_schema
from appliance.web.errors import invalid

Tag = dict[str, Any]
_MAX_WHITE_SPACE = 8  # In a row, between JSON's tokens: no bias can then keep an object open.


@dataclass(frozen=True, slots=True)
class Rule:
    """What an answer must be."""

    field: str  # That asked for it.
    tag: Tag
    unenforced: frozenset[str] = frozenset()  # Keywords of its schemas.
    is_free: bool = False  # Text that is cut short still keeps to it,
    structures: tuple[tuple[str, str], ...] = ()  # unless the cut is between one of these pairs.


def screened(field: str, schema: Any, is_strict: bool) -> Narrowed:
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


def schema_rule(field: str, schema: Any, is_strict: bool = False) -> Rule:
    narrowed = screened(field, schema, is_strict)
    tag = json_value(narrowed.schema, narrowed.definitions)
    return Rule(field, tag, frozenset(narrowed.unenforced))


def json_value(schema: Schema, definitions: dict[str, Schema]) -> Tag:
    whole = _respelt(schema | {"$defs": definitions} if definitions else schema)
    return {"type": "json_schema", "json_schema": whole, "max_whitespace_cnt": _MAX_WHITE_SPACE}


def _respelt(node: Any) -> Any:
    if isinstance(node, list):
        return [*map(_respelt, node)]
    if not isinstance(node, dict) or isinstance(node.get("enum"), list):
        return node
    if isinstance(node.get("pattern"), str):
        return node | {"pattern": respell(node["pattern"], in_json=True)}
    if node.get("type") == "string" and "maxLength" not in node and node.get("minLength", 99) <= 4:
        # xgrammar's own string of bounded length can hold no escape.
        return _respelt({"type": "string", "pattern": f"(?s).{{{node['minLength']},}}"})
    return {name: _respelt(value) for name, value in node.items()}


def pattern(text: str) -> Tag:
    """Raises ValueError."""
    return {"type": "regex", "pattern": respell(text)}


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
