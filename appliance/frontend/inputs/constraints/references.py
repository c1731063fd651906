"""Looks things up in a JSON Schema, without ever leaving it."""

from collections.abc import Callable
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


def json_type(value: object) -> str:
    """The JSON Schema type of a value. A whole float is an integer."""
    if isinstance(value, float):
        return "integer" if value.is_integer() else "number"
    names = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
    return names.get(type(value), "null")


def enum_values(schema: dict[str, Any]) -> list[Any] | None:
    """The values of a schema's `const` or `enum`, or None if it has neither."""
    return [schema["const"]] if "const" in schema else schema.get("enum")


def declared_types(schema: dict[str, Any]) -> list[str]:
    """A schema's own `type`, as a list."""
    given = schema.get("type", [])
    return [given] if isinstance(given, str) else given


def allowed_types(
    schema: Any, root: Any, fallback: Callable[[dict[str, Any]], list[str]] = lambda schema: []
) -> set[str]:
    """The JSON types that a value may have, in all alternatives. Empty if any does not say.

    `fallback` gives those of an alternative that declares none.
    """
    types: set[str] = set()
    pending = [schema]
    seen: set[int] = set()
    while pending:
        node = pending.pop()
        if not isinstance(node, dict) or len(seen) > _MAX_VISITS:
            return set()
        if id(node) in seen:
            continue
        seen.add(id(node))
        node_types = declared_types(node) or [*map(json_type, enum_values(node) or [])]
        if node_types:
            types.update(node_types)
        elif "$ref" in node:
            pending.append(resolve(node["$ref"], root))
        elif parts := node.get("anyOf") or node.get("oneOf") or node.get("allOf", [])[:1]:
            pending += parts
        elif implied := fallback(node):
            types.update(implied)
        else:
            return set()
    return types
