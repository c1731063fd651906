"""Narrows a schema's keywords, for each JSON type, to the forms that a grammar enforces.

Each `narrow_*` function removes the keywords that it enforces from `remaining`, so what is left
there is unenforced. It returns None if no value satisfies them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType
from typing import Any

from appliance.frontend.inputs.constraints.string_formats import FORMATS
from appliance.grammar.patterns import NotRegularError, search_lengths, translate_search_pattern
from appliance.protocol.plan import cdiv

Schema = dict[str, Any]
Narrow = Callable[[Any], Schema | None]  # Narrows a subschema. None: no value satisfies it.

KEYWORDS_BY_TYPE: Mapping[str, tuple[str, ...]] = MappingProxyType(
    {
        kind: tuple(names.split())
        for kind, names in {
            "object": "properties required additionalProperties patternProperties propertyNames "
            "minProperties maxProperties dependentRequired dependentSchemas dependencies "
            "unevaluatedProperties",
            "array": "items prefixItems minItems maxItems uniqueItems contains unevaluatedItems",
            "string": "pattern minLength maxLength format",
            "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
        }.items()
    }
)


_MAX_MULTIPLES = 1024  # That an `enum` lists, and the largest `multipleOf` that a grammar tracks.
_MAX_COUNT = 2**24  # Of characters or items. More than a context holds, and so as good as no limit.


def exact(number: float) -> Decimal:
    """A number as its schema writes it, rather than as the nearest binary fraction."""
    return Decimal(repr(number))


def narrow_string(remaining: Schema, _: Narrow) -> Schema | None:
    """Narrows a string to one pattern, or else to its lengths."""
    pattern = None
    with suppress(NotRegularError):
        if "pattern" in remaining:
            translate_search_pattern(remaining["pattern"])
            pattern = remaining.pop("pattern")
    if pattern is None and remaining.get("format") in FORMATS:
        pattern = FORMATS[remaining.pop("format")]
    if pattern is None:
        return _take_counts(remaining, "minLength", "maxLength")
    if remaining.keys() & {"minLength", "maxLength"}:  # The pattern may imply them.
        min_length, max_length = search_lengths(pattern)
        if remaining.get("minLength", 0) <= min_length:
            remaining.pop("minLength", None)
        if max_length is not None and remaining.get("maxLength", max_length) >= max_length:
            remaining.pop("maxLength", None)
    return {"pattern": pattern}


def narrow_integer(remaining: Schema, _: Narrow) -> Schema | None:
    """Narrows an integer to inclusive bounds, to a list of multiples, or to a small step."""
    bounds = _take_integer_bounds(remaining)
    if bounds is None:
        return None
    exact_step = Fraction(exact(remaining.get("multipleOf", 1)))
    if 1 % exact_step == 0:  # Every integer is a multiple.
        remaining.pop("multipleOf", None)
        return bounds
    step = int(exact_step)
    if step != exact_step:
        return bounds
    if not bounds and step <= _MAX_MULTIPLES:
        del remaining["multipleOf"]
        return {"multipleOf": step}
    if "minimum" in bounds and "maximum" in bounds:
        first = cdiv(bounds["minimum"], step) * step
        multiples = range(first, bounds["maximum"] + 1, step)[: _MAX_MULTIPLES + 1]
        if len(multiples) <= _MAX_MULTIPLES:
            del remaining["multipleOf"]
            return {"enum": [*multiples]} if multiples else None
    return bounds


def _take_integer_bounds(remaining: Schema) -> Schema | None:
    lows = []
    highs = []
    if "minimum" in remaining:
        lows.append(math.ceil(exact(remaining.pop("minimum"))))
    if "exclusiveMinimum" in remaining:
        lows.append(math.floor(exact(remaining.pop("exclusiveMinimum"))) + 1)
    if "maximum" in remaining:
        highs.append(math.floor(exact(remaining.pop("maximum"))))
    if "exclusiveMaximum" in remaining:
        highs.append(math.ceil(exact(remaining.pop("exclusiveMaximum"))) - 1)
    return _tightest_bounds(lows, highs)


def narrow_number(remaining: Schema, narrow: Narrow) -> Schema | None:
    """Narrows a number to inclusive bounds, or to an integer if its `multipleOf` is one.

    An exclusive bound becomes the next float, so that no value rounds to the bound itself.
    """
    step = remaining.get("multipleOf")
    if step and step == int(step):
        integer = narrow_integer(remaining, narrow)
        return None if integer is None else integer | {"type": "integer"}
    lows = [remaining.pop("minimum")] if "minimum" in remaining else []
    highs = [remaining.pop("maximum")] if "maximum" in remaining else []
    if "exclusiveMinimum" in remaining:
        lows.append(math.nextafter(remaining.pop("exclusiveMinimum"), math.inf))
    if "exclusiveMaximum" in remaining:
        highs.append(math.nextafter(remaining.pop("exclusiveMaximum"), -math.inf))
    if math.inf in lows or -math.inf in highs:
        return None
    return _tightest_bounds(lows, highs)


def _tightest_bounds(lows: Sequence[float], highs: Sequence[float]) -> Schema | None:
    """The `minimum` and the `maximum`. None if no number lies between them."""
    bounds = {"minimum": max(lows, key=exact)} if lows else {}
    if highs:
        bounds["maximum"] = min(highs, key=exact)
    is_empty = lows and highs and exact(bounds["minimum"]) > exact(bounds["maximum"])
    return None if is_empty else bounds


def narrow_array(remaining: Schema, narrow: Narrow) -> Schema | None:
    """Narrows an array, which must end before the first item that no value satisfies."""
    given_prefix = remaining.pop("prefixItems", [])
    prefix: list[Schema] = []
    for given in given_prefix:
        item = narrow(given)
        if item is None:
            break
        prefix.append(item)
    rest = narrow(remaining.pop("items", remaining.pop("unevaluatedItems", True)))
    if rest is None or len(prefix) < len(given_prefix):
        rest = None
        remaining["maxItems"] = min(remaining.get("maxItems", len(prefix)), len(prefix))
    counts = _take_counts(remaining, "minItems", "maxItems")
    if counts is None:
        return None
    if not remaining.get("uniqueItems") or counts.get("maxItems", 2) < 2:
        remaining.pop("uniqueItems", None)
    prefix = prefix[: counts.get("maxItems")]
    return counts | {"items": False if rest is None else rest} | _non_empty(prefixItems=prefix)


def narrow_object(remaining: Schema, narrow: Narrow) -> Schema | None:
    """Narrows an object. Beside listed keys, others are written only if the schema asks for them.

    A listed key that no value satisfies stays in `properties`, as False.
    """
    listed = remaining.pop("properties", {})
    required = remaining.pop("required", [])
    others = remaining.pop("additionalProperties", remaining.pop("unevaluatedProperties", None))
    unlisted = True if others is None or remaining.get("patternProperties") else others
    properties: dict[str, Schema | bool] = {}
    for key in [*listed, *(key for key in required if key not in listed)]:
        value = narrow(listed.get(key, unlisted))
        if value is None and key in required:
            return None
        properties[key] = False if value is None else value
    num_writable = len([value for value in properties.values() if value is not False])
    if others is None:
        lists_nothing = all(value is False for value in listed.values())
        others = lists_nothing or remaining.get("minProperties", 0) > num_writable
    key_schema = None
    if properties:
        other_values = narrow(others)
    else:
        key_schema, other_values = _narrow_map(remaining, others, narrow)
    if remaining.get("propertyNames") in (True, {"type": "string"}):
        del remaining["propertyNames"]
    counts = _take_member_counts(
        remaining, len(required), num_writable, has_others=other_values is not None
    )
    if counts is None:
        return None
    narrowed = _non_empty(properties=properties, required=required, propertyNames=key_schema)
    additional = False if other_values is None else (other_values or True)
    return narrowed | counts | {"additionalProperties": additional}


def _take_member_counts(
    remaining: Schema, num_required: int, num_writable: int, has_others: bool
) -> Schema | None:
    """The `minProperties` and `maxProperties` that a grammar must count, and can."""
    min_count = remaining.get("minProperties", 0)
    max_count = remaining.pop("maxProperties", None)
    if max_count is not None and max_count < max(min_count, num_required):
        return None
    if not has_others and min_count > num_writable:
        return None
    counts = {}
    if max_count is not None and (has_others or max_count < num_writable):
        counts["maxProperties"] = min(int(max_count), 2**30)
    if min_count <= num_required:
        remaining.pop("minProperties", None)
    elif min_count == 1 or not has_others:  # Otherwise a key could be repeated to reach it.
        counts["minProperties"] = int(remaining.pop("minProperties"))
    return counts


def _narrow_map(
    remaining: Schema, others: Any, narrow: Narrow
) -> tuple[Schema | None, Schema | None]:
    """The schemas of the keys and of the values of an object that lists no key.

    With None for its values, the object must be empty.
    """
    patterns = remaining.get("patternProperties")
    if not patterns:
        remaining.pop("patternProperties", None)
        key_schema = narrow({"allOf": [remaining.pop("propertyNames", True), {"type": "string"}]})
        if key_schema is None:
            return None, None
        return key_schema, narrow(others)
    keys = [narrow_string({"pattern": pattern}, narrow) for pattern in patterns]
    if len(keys) == 1 and keys[0] and "propertyNames" not in remaining:
        (given,) = patterns.values()
        values = narrow(given)
        if values is not None:
            del remaining["patternProperties"]
            return {"type": "string", **keys[0]}, values
    # No grammar tells which patterns a key matches, so it may have the value of any.
    values = narrow({"anyOf": [*patterns.values(), others]})
    if others is not False:
        return None, values
    return {"anyOf": [{"type": "string", **(key or {})} for key in keys]}, values


def _take_counts(remaining: Schema, min_keyword: str, max_keyword: str) -> Schema | None:
    keywords = [keyword for keyword in (min_keyword, max_keyword) if keyword in remaining]
    counts = {keyword: int(remaining.pop(keyword)) for keyword in keywords}
    if counts.get(max_keyword, 0) > _MAX_COUNT:
        del counts[max_keyword]
    return counts if counts.get(min_keyword, 0) <= counts.get(max_keyword, _MAX_COUNT) else None


def _non_empty(**values: Any) -> Schema:
    return {name: value for name, value in values.items() if value}


NARROWERS_BY_TYPE: Mapping[str, Callable[[Schema, Narrow], Schema | None]] = MappingProxyType(
    {
        "object": narrow_object,
        "array": narrow_array,
        "string": narrow_string,
        "integer": narrow_integer,
        "number": narrow_number,
    }
)


def implied_types(schema: Schema) -> list[str]:
    """The types whose keywords a schema uses."""
    return [kind for kind, keywords in KEYWORDS_BY_TYPE.items() if schema.keys() & keywords]
