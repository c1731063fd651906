"""The tools that a request offers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from appliance.frontend.constraints.references import kinds_of, resolve


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    is_strict: bool = False

    def kinds(self, key: str) -> set[str]:
        """The JSON types that an argument may have. Empty if its schema does not say."""
        root = self.parameters
        return {kind for schema in _properties(root, key) for kind in kinds_of(schema, root)}


@dataclass(frozen=True, slots=True)
class Toolset:
    tools: dict[str, Tool]  # Those that may be called, by name.
    is_required: bool = False
    is_parallel: bool = True


def _properties(root: dict[str, Any], key: str) -> Iterator[Any]:
    top = resolve(root.get("$ref", "#"), root)
    for schema in [top, *root.get("anyOf", []), *root.get("oneOf", []), *root.get("allOf", [])]:
        if isinstance(schema, dict) and key in schema.get("properties", {}):
            yield schema["properties"][key]
