"""The tools that a request offers."""

from dataclasses import dataclass
from typing import Any

from appliance.frontend.constraints.references import kinds_of, resolve

_MAX_PARTS = 1000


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


def _properties(root: dict[str, Any], key: str) -> list[Any]:
    """The schemas of an argument, in every part and alternative of the tool's schema."""
    listed, unlisted = [], []
    pending: list[Any] = [root]
    seen = set[int]()
    while pending and len(seen) < _MAX_PARTS:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        if key in schema.get("properties", {}):
            listed.append(schema["properties"][key])
        unlisted += [schema.get("additionalProperties"), schema.get("unevaluatedProperties")]
        pending += [*schema.get("anyOf", []), *schema.get("oneOf", []), *schema.get("allOf", [])]
        if "$ref" in schema:
            pending.append(resolve(schema["$ref"], root))
    return listed or unlisted
