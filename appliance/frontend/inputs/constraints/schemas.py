"""Narrows a JSON Schema to one that a grammar enforces in full, and names what it left out.

In the narrowed form a node is a `$ref` into `$defs`, an `anyOf`, an `enum`, or one `type` with its
keywords; `{}` is any value.
"""

import json
import re
from collections.abc import Mapping
from itertools import combinations, product
from types import MappingProxyType
from typing import Any, NamedTuple

import jsonschema_rs

from appliance.frontend.inputs import limits
from appliance.frontend.inputs.constraints.keywords import (
    KEYWORDS_BY_TYPE,
    NARROWERS_BY_TYPE,
    Schema,
    implied_types,
)
from appliance.frontend.inputs.constraints.references import (
    allowed_types,
    declared_types,
    enum_values,
    json_type,
    resolve,
)

_GENERAL = "type enum const $ref allOf anyOf oneOf not if $dynamicRef $recursiveRef"
# The keywords that constrain a value. All others only annotate, or count only beside one of these.
_ASSERTING = frozenset(
    [*_GENERAL.split(), *(name for names in KEYWORDS_BY_TYPE.values() for name in names)]
)
_TIGHTER: Mapping[str, Any] = MappingProxyType(
    dict.fromkeys(["minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"], max)
    | dict.fromkeys(["maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"], min)
)
_METASCHEMA = jsonschema_rs.validator_for(  # The library holds a copy, and fetches nothing.
    {"$ref": "https://json-schema.org/draft/2020-12/schema"}, validate_formats=False
)
_CHECKED_LOCATION = re.compile(r"#(/(\$defs|definitions)/[^/%]+)?")
_MAX_STRAY_REFERENCES = 256
# In each pair, the first keyword holds for what its own schema does not list under the second.
_CLOSING = (
    *product(
        ["additionalProperties", "unevaluatedProperties"], ["properties", "patternProperties"]
    ),
    *product(["items", "unevaluatedItems"], ["prefixItems"]),
)
_BOUNDS = frozenset([*_TIGHTER, "multipleOf"])


class SchemaError(ValueError):
    """A caller's schema is invalid, too large, or satisfied by no value."""


class NarrowedSchema(NamedTuple):
    """A schema in the narrowed form, with its `$defs` and the keywords that it leaves out."""

    schema: Schema
    definitions: dict[str, Schema]
    unenforced: set[str]
    source: Any  # The caller's schema, converted to draft 2020-12.


def checked_schema(given: Any) -> Any:
    """A copy of a caller's schema, converted to draft 2020-12. Raises SchemaError."""
    references: set[str] = set()
    schema = _modernized(given, references)
    # A target may lie under a keyword that nothing checks.
    elsewhere = [name for name in references if not _CHECKED_LOCATION.fullmatch(name)]
    if len(elsewhere) > _MAX_STRAY_REFERENCES:
        raise SchemaError("too many references point outside $defs: move their targets there")
    try:
        for target in schema, *(resolve(name, schema) or True for name in elsewhere):
            _METASCHEMA.validate(target)
        json.dumps(schema, allow_nan=False)
    except jsonschema_rs.ValidationError as error:
        where = "/".join(map(str, error.instance_path))[:200]
        raise SchemaError(f"not valid JSON Schema at /{where}: {error.message[:200]}") from None
    except ValueError as error:
        raise SchemaError(f"not valid JSON Schema: {error}") from None
    return schema


def _modernized(node: Any, references: set[str], keys_are_names: bool = False) -> Any:
    """A copy with the tuples and exclusive bounds of earlier drafts converted.

    Each `$ref` is added to `references`. In a node such as `properties`, keys are not keywords.
    """
    if isinstance(node, list):
        return [_modernized(item, references) for item in node]
    if not isinstance(node, dict):
        return node
    if keys_are_names:
        return {name: _modernized(value, references) for name, value in node.items()}
    copy = {}
    for key, value in node.items():
        converted = _modernized(value, references, key in ("properties", "$defs", "definitions"))
        copy[key] = value if key in ("const", "enum") else converted
    if isinstance(copy.get("$ref"), str):
        references.add(copy["$ref"])
    if isinstance(copy.get("items"), list):
        copy["prefixItems"] = copy["items"]
        copy["items"] = copy.pop("additionalItems", True)
    for bound, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(copy.get(exclusive), bool):
            is_exclusive = copy.pop(exclusive)
            if is_exclusive and bound in copy:
                copy[exclusive] = copy.pop(bound)
    return copy


def narrow_schema(given: Any) -> NarrowedSchema:
    """Checks and narrows a caller's schema. Raises SchemaError."""
    schema = checked_schema(given)
    narrower = _Narrower(schema)
    try:
        narrowed = narrower.narrow(schema)
    except (RecursionError, OverflowError):
        raise SchemaError(
            "the schema is nested too deeply, or a number in it is too large"
        ) from None
    except ValueError as error:  # Of a pattern.
        raise SchemaError(str(error)) from None
    if narrowed is None:
        raise SchemaError("no value can satisfy the schema")
    return NarrowedSchema(narrowed, narrower.definitions, narrower.unenforced, schema)


class _Narrower:
    """A walk over one schema, with a limit on its work. None stands for an unsatisfiable schema."""

    def __init__(self, root: Any) -> None:
        self.definitions: dict[str, Schema] = {}
        self.unenforced: set[str] = set()
        self._root = root
        self._definition_names: dict[str, str] = {}  # By the JSON of the schema with the `$ref`.
        self._work = 0

    def narrow(self, given: Any) -> Schema | None:
        schema = self._assertions_of(given)
        if schema is None:
            return None
        if "$ref" in schema:
            return self._define(schema)
        if "allOf" in schema:
            return self.narrow(self._flatten(schema))
        for keyword in "anyOf", "oneOf":
            if branches := schema.pop(keyword, None):
                if keyword == "oneOf" and not self._are_disjoint(schema, branches):
                    self.unenforced.add(keyword)
                joined = [self._merge(schema, branch) if schema else branch for branch in branches]
                return _any_of([*map(self.narrow, joined)])
        self.unenforced |= schema.keys() & {"not", "if", "$dynamicRef", "$recursiveRef"}
        values = enum_values(schema)
        if values is not None:
            return self._narrow_enum(schema, values)
        types = declared_types(schema) or implied_types(schema)
        return _any_of([self._narrow_type(schema, kind) for kind in types]) if types else {}

    def _assertions_of(self, given: Any) -> Schema | None:
        """A shallow copy with only the keywords that constrain a value."""
        if not isinstance(given, dict):
            self._spend(1)
            return {} if given else None
        self._spend(1 + len(given.get("properties", ())))
        schema = {name: value for name, value in given.items() if name in _ASSERTING}
        return None if schema.get("not") in (True, {}) else schema

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > limits.MAX_SCHEMA_PARTS:
            raise SchemaError(f"the schema unfolds into over {limits.MAX_SCHEMA_PARTS:,} parts")

    def _define(self, schema: Schema) -> Schema:
        """A reference to the definition of a schema that has a `$ref`, which is narrowed once."""
        key = json.dumps(schema, sort_keys=True)
        if key not in self._definition_names:
            name = f"d{len(self._definition_names)}"
            self._definition_names[key] = name  # First, since the definition may refer to itself.
            narrowed = self.narrow(self._flatten(schema))
            if narrowed is None:
                raise SchemaError(f"no value can satisfy {schema['$ref'][:80]!r}")
            self.definitions[name] = narrowed
        return {"$ref": f"#/$defs/{self._definition_names[key]}"}

    def _flatten(self, given: Any) -> Schema | None:
        """The schema with its `$ref` and its `allOf` merged into it."""
        schema = self._assertions_of(given)
        if schema is None:
            return None
        parts = schema.pop("allOf", [])
        reference = schema.pop("$ref", None)
        if reference is not None:
            target = resolve(reference, self._root)
            if target is None:
                raise SchemaError(f"the $ref {reference[:80]!r} points to nothing in this schema")
            parts = [target, *parts]
        for part in parts:
            schema = self._merge(schema, part)
        return schema

    def _merge(self, first: Any, second: Any) -> Schema | None:
        """The schema of the values that satisfy both."""
        a = self._flatten(first)
        b = self._flatten(second)
        if a is None or b is None:
            return None
        self.unenforced |= _lost_closings(a, b) | _lost_closings(b, a)
        merged = a | b
        for name in [name for name in a if name in b and a[name] != b[name]]:
            if name == "properties":
                both = {k: {"allOf": [a[name][k], b[name][k]]} for k in a[name] if k in b[name]}
                merged[name] = a[name] | b[name] | both
            elif name == "required":
                merged[name] = [*dict.fromkeys(a[name] + b[name])]
            elif name == "type":
                types = dict.fromkeys(declared_types(a) + declared_types(b))
                merged[name] = [kind for kind in types if _allows(a, kind) and _allows(b, kind)]
                if not merged[name]:
                    return None
            elif name in _TIGHTER:
                merged[name] = _TIGHTER[name](a[name], b[name])
            else:
                self.unenforced.add(name)
        return merged

    def _narrow_enum(self, schema: Schema, values: list[Any]) -> Schema | None:
        self._spend(len(values) // 16)
        if "const" in schema and "enum" in schema and schema["const"] not in schema["enum"]:
            return None
        values = [value for value in values if _allows(schema, json_type(value))]
        if any(type(value) is int and abs(value) >= 2**63 for value in values):
            raise SchemaError("an integer in an enum must fit in 64 bits")
        bounds = {name: schema.pop(name) for name in schema.keys() & _BOUNDS}
        if bounds:
            values = [*filter(jsonschema_rs.Draft202012Validator(bounds).is_valid, values)]
        for kind in {_base_type(json_type(value)) for value in values}:
            self.unenforced |= schema.keys() & KEYWORDS_BY_TYPE.get(kind, ())
        return {"enum": values} if values else None

    def _narrow_type(self, schema: Schema, kind: str) -> Schema | None:
        keywords = KEYWORDS_BY_TYPE.get(_base_type(kind), ())
        self._spend(len(schema.get("pattern", "")) // 16)
        remaining = {keyword: schema[keyword] for keyword in keywords if keyword in schema}
        narrow_keywords = NARROWERS_BY_TYPE.get(kind)
        narrowed = narrow_keywords(remaining, self.narrow) if narrow_keywords else {}
        if narrowed is None:
            return None
        self.unenforced |= remaining.keys()
        return narrowed if "enum" in narrowed else {"type": kind} | narrowed

    def _are_disjoint(self, shared: Schema, branches: list[Any]) -> bool:
        """Whether it is plain that no value fits two branches, so that `oneOf` is an `anyOf`."""
        self._spend(len(branches) ** 2 // 8)
        merged = [self._merge(shared, branch) for branch in branches]
        possible = [schema for schema in merged if schema is not None]
        return all(self._differ(a, b, by_members=True) for a, b in combinations(possible, 2))

    def _differ(self, a: Schema, b: Schema, by_members: bool) -> bool:
        """Whether two schemas differ in type, in values, or in a property that both require."""
        a_types = {*map(_base_type, allowed_types(a, self._root))}
        b_types = {*map(_base_type, allowed_types(b, self._root))}
        if a_types and b_types and a_types.isdisjoint(b_types):
            return True
        a_values = enum_values(a)
        b_values = enum_values(b)
        if a_values and b_values:
            self._spend(len(a_values) * len(b_values) // 1024)
            return not any(value in b_values for value in a_values)
        if not by_members or a_types & b_types != {"object"}:
            return False
        keys = [key for key in a.get("required", []) if key in b.get("required", [])]
        return any(
            self._differ(self._member(a, key), self._member(b, key), by_members=False)
            for key in keys
        )

    def _member(self, schema: Schema, key: str) -> Schema:
        return self._flatten(schema.get("properties", {}).get(key, True)) or {}


def _lost_closings(schema: Schema, other: Schema) -> set[str]:
    """The keywords such as `additionalProperties` that a merge with `other` would weaken."""
    lost = set()
    for closing, listing in _CLOSING:
        listed = schema.get(listing, [])
        is_wider = any(item not in listed for item in other.get(listing, []))
        if is_wider and schema.get(closing, True) is not True:
            lost.add(closing)
    return lost


def _base_type(kind: str) -> str:
    return "number" if kind == "integer" else kind


def _allows(schema: Schema, kind: str) -> bool:
    types = declared_types(schema)
    return not types or kind in types or _base_type(kind) in types


def _any_of(branches: list[Schema | None]) -> Schema | None:
    possible = [branch for branch in branches if branch is not None]
    if len(possible) > 1:
        return {"anyOf": possible}
    return possible[0] if possible else None
