"""The tools that a request offers."""

from dataclasses import dataclass
from typing import Any

from appliance.frontend.inputs.constraints.references import kinds_of, resolve
from appliance.frontend.inputs.constraints.validation import Steps, Validator, read_json

_MAX_PARTS = 1000
_MAX_STEPS = 1000  # Of validating one value, which is done on the event loop.
_SLOW_KEYWORDS = frozenset(["pattern", "format", "patternProperties"])


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    is_strict: bool = False

    def kinds(self, key: str) -> set[str]:
        """The JSON types that an argument may have. Empty if its schema does not say."""
        root = self.parameters
        return {kind for schema in _properties(root, key) for kind in kinds_of(schema, root)}

    def refuses(self, key: str, spelt: str) -> bool:
        """Whether a quick look shows that an argument cannot have this JSON value."""
        validator = Validator(self.parameters, _SLOW_KEYWORDS)
        schemas = [schema for schema in _properties(self.parameters, key) if schema is not None]
        either = {"anyOf": schemas or [True]}
        try:
            value, _ = read_json(spelt)
            return _ends_in_fault(validator.validate_part(either, value))
        except (ValueError, RecursionError, ArithmeticError):
            return False


@dataclass(frozen=True, slots=True)
class Toolset:
    tools: dict[str, Tool]  # Those that may be called, by name.
    is_required: bool = False
    is_parallel: bool = True


def _ends_in_fault(steps: Steps) -> bool:
    """Whether a validation finds a fault within its first steps."""
    try:
        for _ in range(_MAX_STEPS):
            next(steps)
    except StopIteration as end:
        return end.value is not None
    return False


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
