"""The tools that a request offers."""

from dataclasses import dataclass
from typing import Any

from appliance.frontend.inputs.constraints.references import allowed_types, resolve
from appliance.frontend.inputs.constraints.validation import ValidationSteps, Validator, read_json

_MAX_PARTS = 1000
_MAX_STEPS = 1000  # Of validating one value, which is done on the event loop.
_SLOW_KEYWORDS = frozenset(["pattern", "format", "patternProperties"])


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that a model may call, with the JSON Schema of its arguments."""

    name: str
    parameters: dict[str, Any]
    is_strict: bool = False

    def argument_types(self, key: str) -> set[str]:
        """The JSON types that an argument may have. Empty if its schema does not say."""
        root = self.parameters
        return {
            kind for schema in _argument_schemas(root, key) for kind in allowed_types(schema, root)
        }

    def refuses(self, key: str, value_json: str) -> bool:
        """Whether a quick look shows that an argument cannot have this JSON value."""
        validator = Validator(self.parameters, _SLOW_KEYWORDS)
        schemas = [
            schema for schema in _argument_schemas(self.parameters, key) if schema is not None
        ]
        any_of = {"anyOf": schemas or [True]}
        try:
            value, _ = read_json(value_json)
            return _fails_quickly(validator.validate_part(any_of, value))
        except (ValueError, RecursionError, ArithmeticError):
            return False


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


def _argument_schemas(root: dict[str, Any], key: str) -> list[Any]:
    """The schemas of an argument, in every part and alternative of the tool's schema."""
    listed = []
    unlisted = []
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
