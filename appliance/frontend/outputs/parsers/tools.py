"""The tools that a request offers."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from appliance.frontend.inputs.constraints.keywords import implied_types
from appliance.frontend.inputs.constraints.references import allowed_types, resolve
from appliance.frontend.inputs.constraints.validation import ValidationSteps, Validator, read_json

CUSTOM_INPUT = "input"  # The one argument of the function that stands for a custom tool.
_MAX_PARTS = 1000
_MAX_READINGS = 64  # Of one text, under the alternatives of all the values that hold it.
_MAX_STEPS = 1000  # Of validating one value, which is done on the event loop.
_CONTAINERS = frozenset(["array", "object"])
_SLOW_KEYWORDS = frozenset(["pattern", "format", "patternProperties"])


@dataclass(frozen=True, slots=True)
class ValueSchemas:
    """The schemas that apply to a value in a tool's arguments, through any part or alternative."""

    listed: list[Any]
    root: dict[str, Any]
    max_readings: int = _MAX_READINGS

    @property
    def types(self) -> set[str]:
        """The JSON types that a grammar would give the value. Empty if its schemas do not say."""
        return {
            kind
            for schema in self.listed
            for kind in allowed_types(schema, self.root, fallback=implied_types)
        }

    def readings(self) -> list["ValueSchemas"]:
        """Each alternative for an object or an array, if there are several, and then all as one."""
        alternatives = [ValueSchemas([schema], self.root) for schema in self._alternatives()]
        containers = [one for one in alternatives if not one.types or one.types & _CONTAINERS]
        if not 1 < len(containers) < self.max_readings:
            return [self]
        share = self.max_readings // (len(containers) + 1)
        return [replace(one, max_readings=share) for one in [*containers, self]]

    def member(self, key: str) -> "ValueSchemas":
        named = []
        others = []
        for part in self._parts():
            if key in part.get("properties", {}):
                named.append(part["properties"][key])
            others += [part.get("additionalProperties"), part.get("unevaluatedProperties")]
        return replace(self, listed=named or others)

    def item(self, index: int) -> "ValueSchemas":
        listed = []
        for part in self._parts():
            leading = part.get("prefixItems", [])
            listed.append(leading[index] if index < len(leading) else part.get("items"))
        return replace(self, listed=listed)

    def refuse(self, value_json: str) -> bool:
        """Whether a quick look shows that the value cannot be this JSON."""
        validator = Validator(self.root, _SLOW_KEYWORDS)
        any_of = {"anyOf": [schema for schema in self.listed if schema is not None] or [True]}
        try:
            value, _ = read_json(value_json)
            return _fails_quickly(validator.validate_part(any_of, value))
        except (ValueError, RecursionError, ArithmeticError):
            return False

    def _alternatives(self) -> list[Any]:
        """Each branch, with the keywords that stand beside it. Empty if there are too many."""
        found: list[Any] = []
        pending: deque[tuple[Any, list[Any]]] = deque((schema, []) for schema in self.listed)
        for _ in range(4 * self.max_readings):
            if not pending:
                return found
            schema, beside = pending.popleft()
            if not isinstance(schema, dict):
                continue
            keyword = next((name for name in ("$ref", "anyOf", "oneOf") if name in schema), None)
            if not keyword:
                found.append({"allOf": [schema, *beside]})
                continue
            rest = schema.copy()
            target = rest.pop(keyword)
            branches = [resolve(target, self.root)] if keyword == "$ref" else target
            pending += [(branch, [*beside, rest]) for branch in branches[:_MAX_PARTS]]
        return []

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
    lark: str = ""  # The grammar of a custom tool's input.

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
