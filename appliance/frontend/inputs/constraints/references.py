"""Looks things up in a JSON Schema, without ever leaving it."""

from typing import Any
from urllib.parse import unquote

_MAX_VISITS = 1000


def resolve(reference: str, root: Any) -> Any:
    """The schema that a `$ref` points to, or None."""
    head, *path = unquote(reference).split("/")
    node = root if head == "#" else None
    for step in path:
        if isinstance(node, list):
            node = node[int(step)] if step in map(str, range(len(node))) else None
        elif isinstance(node, dict):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return node if isinstance(node, dict | bool) else None


def kind_of(value: object) -> str:
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def values_of(schema: dict[str, Any]) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def types_of(schema: dict[str, Any]) -> list[str]:
    given = schema.get("type", [])
    return [given] if isinstance(given, str) else given


def kinds_of(schema: Any, root: Any) -> set[str]:
    """The JSON types that a value may have. Empty if the schema does not say."""
    kinds: set[str] = set()
    pending, seen = [schema], set[int]()
    while pending:
        node = pending.pop()
        if not isinstance(node, dict) or len(seen) > _MAX_VISITS:
            return set()
        if id(node) in seen:
            continue
        seen.add(id(node))
        if own := types_of(node) or [*map(kind_of, values_of(node) or [])]:
            kinds.update(own)
        elif "$ref" in node:
            pending.append(resolve(node["$ref"], root))
        else:
            pending += node.get("anyOf") or node.get("oneOf") or node.get("allOf", [None])[:1]
    return kinds
