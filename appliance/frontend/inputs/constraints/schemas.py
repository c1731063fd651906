"""Narrows a JSON Schema to one that a grammar enforces in full, and names what it had to leave out.

In the narrow form a node is a `$ref` into `$defs`, an `anyOf`, an `enum`, or one `type` with its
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
from appliance.frontend.inputs.constraints.keywords import BY_TYPE, FOR_TYPE, Schema
from appliance.frontend.inputs.constraints.references import (
    kind_of,
    kinds_of,
    resolve,
    types_of,
    values_of,
)

_GENERAL = "type enum const $ref allOf anyOf oneOf not if $dynamicRef $recursiveRef"
# All others only annotate, or count only beside one of these.
_ASSERTING = frozenset([*_GENERAL.split(), *(name for names in BY_TYPE.values() for name in names)])
_TIGHTER: Mapping[str, Any] = MappingProxyType(
    dict.fromkeys(["minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"], max)
    | dict.fromkeys(["maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"], min)
)
_METASCHEMA = jsonschema_rs.validator_for(  # The library holds a copy, and fetches nothing.
    {"$ref": "https://json-schema.org/draft/2020-12/schema"}, validate_formats=False
)
_CHECKED_PLACE = re.compile(r"#(/(\$defs|definitions)/[^/%]+)?")
_MAX_STRAY_REFERENCES = 256
# Each of these holds for what its own schema does not list in the other.
_CLOSING = (
    *product(
        ["additionalProperties", "unevaluatedProperties"], ["properties", "patternProperties"]
    ),
    *product(["items", "unevaluatedItems"], ["prefixItems"]),
)
_BOUNDS = frozenset([*_TIGHTER, "multipleOf"])


class SchemaError(ValueError):
    pass


class NarrowedSchema(NamedTuple):
    schema: Schema
    definitions: dict[str, Schema]
    unenforced: set[str]
    source: Any  # The caller's schema, in the words of draft 2020-12.


def checked(given: Any) -> Any:
    """A copy in the words of draft 2020-12. Raises SchemaError."""
    references: set[str] = set()
    schema = _modernized(given, references)
    # A target may lie under a keyword that nothing checks.
    elsewhere = [name for name in references if not _CHECKED_PLACE.fullmatch(name)]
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


def _modernized(node: Any, references: set[str], holds_names: bool = False) -> Any:
    """Earlier drafts spell tuples and exclusive bounds in other ways."""
    if isinstance(node, list):
        return [_modernized(item, references) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {}
    for key, value in node.items():
        is_named = not holds_names and key in ("properties", "$defs", "definitions")
        changed = _modernized(value, references, is_named)
        copy[key] = value if key in ("const", "enum") and not holds_names else changed
    if holds_names:
        return copy
    if isinstance(copy.get("$ref"), str):
        references.add(copy["$ref"])
    if isinstance(copy.get("items"), list):
        copy["prefixItems"], copy["items"] = copy["items"], copy.pop("additionalItems", True)
    for bound, flag in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(copy.get(flag), bool) and copy.pop(flag) and bound in copy:
            copy[flag] = copy.pop(bound)
    return copy


def narrow_schema(given: Any) -> NarrowedSchema:
    schema = checked(given)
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
    def __init__(self, root: Any) -> None:
        self.definitions: dict[str, Schema] = {}
        self.unenforced: set[str] = set()
        self._root = root
        self._names: dict[str, str] = {}
        self._work = 0

    def narrow(self, given: Any) -> Schema | None:
        """None if no value satisfies it."""
        if (schema := self._asserting(given)) is None:
            return None
        if "$ref" in schema:
            return self._define(schema)
        if "allOf" in schema:
            return self.narrow(self._flat(schema))
        for keyword in "anyOf", "oneOf":
            if branches := schema.pop(keyword, None):
                if keyword == "oneOf" and not self._are_disjoint(schema, branches):
                    self.unenforced.add(keyword)
                joined = [self._merge(schema, branch) if schema else branch for branch in branches]
                return _any_of([*map(self.narrow, joined)])
        kinds = types_of(schema) or [k for k, names in BY_TYPE.items() if schema.keys() & names]
        self.unenforced |= schema.keys() & {"not", "if", "$dynamicRef", "$recursiveRef"}
        if (values := values_of(schema)) is not None:
            return self._enum(schema, values)
        return _any_of([self._typed(schema, kind) for kind in kinds]) if kinds else {}

    def _asserting(self, given: Any) -> Schema | None:
        self._spend(1 + (len(given.get("properties", ())) if isinstance(given, dict) else 0))
        if not isinstance(given, dict):
            return {} if given else None
        schema = {name: value for name, value in given.items() if name in _ASSERTING}
        return None if schema.get("not") in (True, {}) else schema

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > limits.MAX_SCHEMA_PARTS:
            raise SchemaError(f"the schema unfolds into over {limits.MAX_SCHEMA_PARTS:,} parts")

    def _define(self, schema: Schema) -> Schema:
        key = json.dumps(schema, sort_keys=True)
        if key not in self._names:
            name = self._names[key] = f"d{len(self._names)}"
            if (narrowed := self.narrow(self._flat(schema))) is None:
                raise SchemaError(f"no value can satisfy {schema['$ref'][:80]!r}")
            self.definitions[name] = narrowed
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _flat(self, given: Any) -> Schema | None:
        """With its `$ref` and `allOf` merged into it."""
        if (schema := self._asserting(given)) is None:
            return None
        parts = schema.pop("allOf", [])
        if (reference := schema.pop("$ref", None)) is not None:
            if (target := resolve(reference, self._root)) is None:
                raise SchemaError(f"the $ref {reference[:80]!r} points to nothing in this schema")
            parts = [target, *parts]
        for part in parts:
            schema = self._merge(schema, part)
        return schema

    def _merge(self, first: Any, second: Any) -> Schema | None:
        """What satisfies both."""
        a, b = self._flat(first), self._flat(second)
        if a is None or b is None:
            return None
        for one, other in (a, b), (b, a):
            for closing, listing in _CLOSING:
                listed = one.get(listing, [])
                is_wider = any(item not in listed for item in other.get(listing, []))
                if one.get(closing, True) is not True and is_wider:
                    self.unenforced.add(closing)
        merged = a | b
        for name in [name for name in a if name in b and a[name] != b[name]]:
            if name == "properties":
                both = {k: {"allOf": [a[name][k], b[name][k]]} for k in a[name] if k in b[name]}
                merged[name] = a[name] | b[name] | both
            elif name == "required":
                merged[name] = [*dict.fromkeys(a[name] + b[name])]
            elif name == "type":
                kinds = dict.fromkeys(types_of(a) + types_of(b))
                merged[name] = [k for k in kinds if _allows(a, k) and _allows(b, k)]
                if not merged[name]:
                    return None
            elif name in _TIGHTER:
                merged[name] = _TIGHTER[name](a[name], b[name])
            else:
                self.unenforced.add(name)
        return merged

    def _enum(self, schema: Schema, values: list[Any]) -> Schema | None:
        self._spend(len(values) // 16)
        if "const" in schema and "enum" in schema and schema["const"] not in schema["enum"]:
            return None
        values = [value for value in values if _allows(schema, kind_of(value))]
        if any(type(value) is int and abs(value) >= 2**63 for value in values):
            raise SchemaError("an integer in an enum must fit in 64 bits")
        if bounds := {name: schema.pop(name) for name in schema.keys() & _BOUNDS}:
            values = [*filter(jsonschema_rs.Draft202012Validator(bounds).is_valid, values)]
        for kind in {kind_of(value).replace("integer", "number") for value in values}:
            self.unenforced |= schema.keys() & BY_TYPE.get(kind, ())
        return {"enum": values} if values else None

    def _typed(self, schema: Schema, kind: str) -> Schema | None:
        names = BY_TYPE.get(kind.replace("integer", "number"), ())
        self._spend(len(schema.get("pattern", "")) // 16)
        left = {name: schema[name] for name in names if name in schema}
        own = FOR_TYPE[kind](left, self.narrow) if kind in FOR_TYPE else {}
        if own is None:
            return None
        self.unenforced |= left.keys()
        return own if "enum" in own else {"type": kind} | own

    def _are_disjoint(self, shared: Schema, branches: list[Any]) -> bool:
        """By their types, their values, or those of a property that both require."""
        self._spend(len(branches) ** 2 // 8)

        def differ(a: Schema, b: Schema, deep: bool = True) -> bool:
            kinds = [
                {kind.replace("integer", "number") for kind in kinds_of(s, self._root)}
                for s in (a, b)
            ]
            if all(kinds) and not kinds[0] & kinds[1]:
                return True
            if (ours := values_of(a)) and (theirs := values_of(b)):
                self._spend(len(ours) * len(theirs) // 1024)
                return not any(value in theirs for value in ours)
            keys = [key for key in a.get("required", []) if key in b.get("required", [])]
            return (deep and kinds[0] & kinds[1] == {"object"}) and any(
                differ(member(a, key), member(b, key), deep=False) for key in keys
            )

        def member(schema: Schema, key: str) -> Schema:
            return self._flat(schema.get("properties", {}).get(key, True)) or {}

        flat = [s for branch in branches if (s := self._merge(shared, branch)) is not None]
        return all(differ(a, b) for a, b in combinations(flat, 2))


def _allows(schema: Schema, kind: str) -> bool:
    kinds = types_of(schema)
    return not kinds or kind in kinds or (kind == "integer" and "number" in kinds)


def _any_of(branches: list[Schema | None]) -> Schema | None:
    possible = [branch for branch in branches if branch is not None]
    return {"anyOf": possible} if possible[1:] else next(iter(possible), None)
