"""The tools that a request offers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from appliance.frontend.inputs.constraints.references import allowed_types, resolve
from appliance.frontend.inputs.constraints.validation import ValidationSteps, Validator, read_json

_MAX_PARTS = 1000
_MAX_STEPS = 1000  # Of validating one value, which is done on the event loop.
_SLOW_KEYWORDS = frozenset(["pattern", "format", "patternProperties"])


@dataclass(frozen=True, slots=True)
class ValueSchemas:
    """The schemas that apply to a value in a tool's arguments, through any part or alternative."""

    listed: list[Any]
    root: dict[str, Any]

    @property
    def types(self) -> set[str]:
        """The JSON types that the value may have. Empty if its schemas do not say."""
        return {kind for schema in self.listed for kind in allowed_types(schema, self.root)}

    def member(self, key: str) -> "ValueSchemas":
        named = []
        others = []
        for part in self._parts():
            if key in part.get("properties", {}):
                named.append(part["properties"][key])
            others += [part.get("additionalProperties"), part.get("unevaluatedProperties")]
        return ValueSchemas(named or others, self.root)

    def item(self, index: int) -> "ValueSchemas":
        listed = []
        for part in self._parts():
            leading = part.get("prefixItems", [])
            listed.append(leading[index] if index < len(leading) else part.get("items"))
        return ValueSchemas(listed, self.root)

    def refuse(self, value_json: str) -> bool:
        """Whether a quick look shows that the value cannot be this JSON."""
        validator = Validator(self.root, _SLOW_KEYWORDS)
        any_of = {"anyOf": [schema for schema in self.listed if schema is not None] or [True]}
        try:
            value, _ = read_json(value_json)
            return _fails_quickly(validator.validate_part(any_of, value))
        except (ValueError, RecursionError, ArithmeticError):
            return False

    def _parts(self) -> Iterator[dict[str, Any]]:
        pending = list(self.listed)
        seen = set[int]()
        while pending and len(seen) < _MAX_PARTS:
            schema = pending.pop()
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            yield schema
            for keyword in "anyOf", "oneOf", "allOf":
                pending += schema.get(keyword, [])
            if "$ref" in schema:
                pending.append(resolve(schema["$ref"], self.root))


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that a model may call, with the JSON Schema of its arguments."""

    name: str
    parameters: dict[str, Any]
    is_strict: bool = False

    @property
    def schemas(self) -> ValueSchemas:
        return ValueSchemas([self.parameters], root=self.parameters)


@dataclass(frozen=True, slots=True)
class Toolset:
    """The tools that a reply may call, and what `tool_choice` demands."""

    tools: dict[str, Tool]  # Those that may be called, by name.
    is_required: bool = False
    is_parallel: bool = True


def _fails_quickly(steps: ValidationSteps) -> bool:
    """Whether a validation finds a violation within its first steps."""
    try:
        for _ in range(_MAX_STEPS):
            next(steps)
    except StopIteration as end:
        return end.value is not None
    return False
