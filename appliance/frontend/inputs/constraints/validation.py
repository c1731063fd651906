"""Validates a value against the keywords of a schema that its grammar claims to enforce.

A library would do it in one call that nothing can interrupt, which a caller's schema can make
last for ever. Here the work comes in small steps, and no reference is followed twice for a value.
"""

import json
import operator
from collections.abc import Collection, Generator, Iterable, Iterator
from decimal import Decimal
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

import jsonschema_rs

from appliance.frontend.inputs.constraints.keywords import Schema, exact
from appliance.frontend.inputs.constraints.references import declared_types, json_type, resolve
from appliance.frontend.inputs.constraints.string_formats import FORMATS
from appliance.grammar.patterns import translate_search_pattern

# A validation yields between its steps, and returns the keyword that is broken, if one is.
ValidationSteps = Generator[None, None, str | None]

_LIMITS = MappingProxyType(  # Of a number, or of the size of anything else.
    {
        "number": (
            ("minimum", operator.ge),
            ("maximum", operator.le),
            ("exclusiveMinimum", operator.gt),
            ("exclusiveMaximum", operator.lt),
            ("multipleOf", lambda value, step: value % step == 0),
        ),
        "string": (("minLength", operator.ge), ("maxLength", operator.le)),
        "array": (("minItems", operator.ge), ("maxItems", operator.le)),
        "object": (("minProperties", operator.ge), ("maxProperties", operator.le)),
    }
)
# Beside one of these, what is unevaluated depends on other schemas.
_APPLICATORS = frozenset(
    ["$ref", "allOf", "anyOf", "oneOf", "if", "contains", "dependentSchemas", "dependencies"]
)
# This engine takes linear time, and the limit bounds the time to compile.
_PATTERN_OPTIONS = jsonschema_rs.RegexOptions(size_limit=1 << 20, syntax="engine")
_MAX_PATTERN_LENGTH = 4096


class PatternTooLargeError(Exception):
    """A pattern is too large to be checked quickly."""


def read_json(text: str, start: int = 0) -> tuple[Any, int]:
    """The value that begins at `start`, with exact numbers, and its end. Raises ValueError."""

    def refuse(word: str) -> NoReturn:
        raise ValueError(f"{word} is not JSON")

    decoder = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, parse_constant=refuse)
    return decoder.raw_decode(text, start)


class Validator:
    """A draft 2020-12 schema, less the keywords that are named as unenforced."""

    def __init__(self, schema: Any, unenforced: Collection[str]) -> None:
        self.root = schema
        self.unenforced = unenforced

    def validate(self, value: Any) -> ValidationSteps:
        """The steps of validating a value from `read_json`."""
        return self.validate_part(self.root, value)

    def validate_part(self, part: Any, value: Any) -> ValidationSteps:
        """The steps of validating a value against one of the schemas inside the root."""
        return _Validation(self).check(part, value)


class _Application(NamedTuple):
    """A keyword's demand that a value, or a part of one, satisfy a subschema."""

    keyword: str
    schema: Any
    value: Any


class _Validation:
    """The validation of one value."""

    def __init__(self, validator: Validator) -> None:
        self._validator = validator
        self._verdicts: dict[tuple[str, int], str | None] = {}  # By reference and value.

    def check(self, given: Any, value: Any) -> ValidationSteps:
        yield
        if not isinstance(given, dict):
            return "false" if given is False else None
        enforced: set[str] = given.keys() - self._validator.unenforced
        schema = {keyword: given[keyword] for keyword in enforced}
        broken = self._broken_assertion(schema, value)
        if not broken:
            broken = yield from self._check_alternatives(schema, value)
        if broken:
            return broken
        for keyword, subschema, part in self._subschemas(given, value):
            if keyword in schema:
                broken = yield from self.check(subschema, part)
                if broken:
                    return keyword if subschema is False else broken
            yield
        return None

    def _check_alternatives(self, schema: Schema, value: Any) -> ValidationSteps:
        """The steps of checking `const`, `enum`, `$ref`, `anyOf` and `oneOf`."""
        for keyword in schema.keys() & {"const", "enum"}:
            options = schema["enum"] if keyword == "enum" else [schema["const"]]
            if not (yield from _is_among(value, options)):
                return keyword
        if "$ref" in schema:
            broken = yield from self._follow(schema["$ref"], value)
            if broken:
                return broken
        # The branches of a `oneOf` that is enforced cannot overlap.
        for keyword in schema.keys() & {"anyOf", "oneOf"}:
            if not (yield from self._fits_any(schema[keyword], value)):
                return keyword
        return None

    def _broken_assertion(self, schema: Schema, value: Any) -> str | None:
        """The first keyword that the value itself breaks, whatever it holds."""
        is_number = isinstance(value, Decimal)
        kind = "number" if is_number else json_type(value)
        is_integer = is_number and value == value.to_integral_value()
        kinds = declared_types(schema)
        if kinds and kind not in kinds and not (is_integer and "integer" in kinds):
            return "type"
        for keyword, holds in _LIMITS.get(kind, ()):
            size = value if is_number else len(value)
            if keyword in schema and not holds(size, exact(schema[keyword])):
                return keyword
        if kind == "object" and any(key not in value for key in schema.get("required", [])):
            return "required"
        if kind == "string":
            patterns = {"pattern": schema.get("pattern")}
            patterns["format"] = FORMATS.get(schema.get("format", ""))
            for keyword, pattern in patterns.items():
                if pattern and not _matches(pattern, value):
                    return keyword
            if not _has_legal_lengths(schema.get("format"), value):
                return "format"
        return None

    def _follow(self, reference: str, value: Any) -> ValidationSteps:
        key = reference, id(value)
        if key not in self._verdicts:
            target = resolve(reference, self._validator.root)
            self._verdicts[key] = yield from self.check(target, value)
        return self._verdicts[key]

    def _fits_any(self, branches: list[Any], value: Any) -> Generator[None, None, bool]:
        for branch in branches:
            if not (yield from self.check(branch, value)):
                return True
        return False

    def _subschemas(self, schema: Schema, value: Any) -> Iterator[_Application]:
        """Each subschema that applies to the value, or to one of its items or members."""
        for subschema in schema.get("allOf", []):
            yield _Application("allOf", subschema, value)
        if isinstance(value, list):
            prefix = schema.get("prefixItems", [])
            others = _closing(schema, "items", "unevaluatedItems")
            for index, item in enumerate(value):
                if index < len(prefix):
                    yield _Application("prefixItems", prefix[index], item)
                elif others:
                    yield _Application(others, schema[others], item)
        elif isinstance(value, dict):
            for key, item in value.items():
                yield from self._member_subschemas(schema, key, item)

    def _member_subschemas(self, schema: Schema, key: str, item: Any) -> Iterator[_Application]:
        yield _Application("propertyNames", schema.get("propertyNames"), key)
        is_listed = key in schema.get("properties", {})
        if is_listed:
            yield _Application("properties", schema["properties"][key], item)
        patterns = schema.get("patternProperties", {})
        if patterns and "patternProperties" in self._validator.unenforced:
            return
        for pattern, subschema in patterns.items():
            is_match = _matches(pattern, key)
            is_listed = is_listed or is_match
            # Even a miss is a step, so that many patterns cannot hold the event loop.
            yield _Application("patternProperties", subschema if is_match else True, item)
        others = _closing(schema, "additionalProperties", "unevaluatedProperties")
        if others and not is_listed:
            yield _Application(others, schema[others], item)


def _matches(pattern: str, text: str) -> bool:
    """Whether the text holds a match, as the grammar reads the pattern."""
    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise PatternTooLargeError
    try:
        return _compiled(pattern).is_valid(text)
    except ValueError:
        raise PatternTooLargeError from None


def _has_legal_lengths(format_name: str | None, text: str) -> bool:
    """Whether a host's name or an e-mail address is within the limits of RFC 1035 and RFC 5321.

    A grammar that counted these lengths would make each mask slow.
    """
    if format_name == "email":
        mailbox, _, host = text.rpartition("@")
        return len(text) <= 254 and len(mailbox) <= 64 and _has_legal_lengths("hostname", host)
    if format_name == "hostname":
        return len(text) <= 253 and all(len(label) <= 63 for label in text.split("."))
    return True


@lru_cache(maxsize=128)
def _compiled(pattern: str) -> jsonschema_rs.Draft202012Validator:
    schema = {"pattern": f"^{translate_search_pattern(pattern)}$"}
    return jsonschema_rs.Draft202012Validator(schema, pattern_options=_PATTERN_OPTIONS)


def _closing(schema: Schema, additional: str, unevaluated: str) -> str | None:
    """The keyword that holds for the parts of a value that the schema does not list."""
    if additional in schema:
        return additional
    return unevaluated if unevaluated in schema and _APPLICATORS.isdisjoint(schema) else None


def _is_among(value: Any, options: Iterable[Any]) -> Generator[None, None, bool]:
    if isinstance(value, str):
        return value in options
    for option in options:
        if _is_equal(value, option):
            return True
        yield
    return False


def _is_equal(value: Any, constant: Any) -> bool:
    """Equality as JSON has it: 1 equals 1.0, and does not equal true."""
    if isinstance(value, Decimal):
        return type(constant) in (int, float) and value == exact(constant)
    if type(value) is not type(constant):
        return False
    if isinstance(value, list):
        return len(value) == len(constant) and all(map(_is_equal, value, constant))
    if isinstance(value, dict):
        has_keys = value.keys() == constant.keys()
        return has_keys and all(_is_equal(item, constant[key]) for key, item in value.items())
    return bool(value == constant)
