"""For each JSON type, the keywords that a grammar enforces, and in what form.

Each function takes the keywords that it has dealt with out of `left`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType
from typing import Any

from appliance.grammar.patterns import NotRegularError, search_lengths, translate_search_pattern

Schema = dict[str, Any]
Narrow = Callable[[Any], Schema | None]  # None: no value satisfies it.

BY_TYPE: Mapping[str, tuple[str, ...]] = MappingProxyType(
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

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,9}})?(Z|[+-]{_CLOCK})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*"  # Counting its length would make each mask slow.
_MAILBOX = r"[\w!#$%&'*+/=?^`{|}~-]+"
_HEX = "[0-9a-fA-F]"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(\.{_OCTET}){{3}}"


def _ipv6() -> str:
    """Eight groups, or fewer around a `::`. An IPv4 address may follow `::` or `::ffff:`."""
    group = f"{_HEX}{{1,4}}"
    forms = [f"({group}:){{7}}{group}", f"({group}:){{7}}:", f"::([fF]{{4}}:)?{_IPV4}"]
    for before in range(7):
        start = f"({group}:){{{before}}}" if before else ":"
        forms.append(f"{start}:({group}(:{group}){{0,{6 - before}}})?")
    return "|".join(forms)


def _uri_text(others: str) -> str:
    return rf"([\w.~!$&'()*+,;={others}-]|%{_HEX}{_HEX})"


_AUTHORITY = rf"({_uri_text(':')}*@)?({_uri_text('')}*|\[({_ipv6()})\])(:\d+)?"
_URI_PATH = rf"(//{_AUTHORITY}(/{_uri_text(':@/')}*)?|/?({_uri_text(':@')}{_uri_text(':@/')}*)?)"
FORMATS: Mapping[str, str] = MappingProxyType(
    {
        name: f"^({pattern})$"
        for name, pattern in {
            "date": _DATE,
            "time": _TIME,
            "date-time": f"{_DATE}T{_TIME}",
            "duration": rf"P(\d+W|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS})",
            "email": rf"{_MAILBOX}(\.{_MAILBOX})*@{_LABEL}(\.{_LABEL})+",
            "hostname": rf"{_LABEL}(\.{_LABEL})*",
            "ipv4": _IPV4,
            "ipv6": _ipv6(),
            "uuid": rf"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
            "uuid4": rf"{_HEX}{{8}}-{_HEX}{{4}}-4{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}",
            "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_URI_PATH}"
            rf"(\?{_uri_text(':@/?')}*)?(#{_uri_text(':@/?')}*)?",
        }.items()
    }
)
_MAX_MULTIPLES = 1024


def for_string(left: Schema, _: Narrow) -> Schema | None:
    pattern = None
    with suppress(NotRegularError):
        if "pattern" in left:
            translate_search_pattern(left["pattern"])
            pattern = left.pop("pattern")
    if pattern is None and left.get("format") in FORMATS:
        pattern = FORMATS[left.pop("format")]
    if pattern is None:
        return _counts(left, "minLength", "maxLength")
    if left.keys() & {"minLength", "maxLength"}:
        least, most = search_lengths(pattern)
        if left.get("minLength", 0) <= least:
            left.pop("minLength", None)
        if most is not None and left.get("maxLength", most) >= most:
            left.pop("maxLength", None)
    return {"pattern": pattern}


def exact(number: float) -> Decimal:
    """A number as its schema spells it, rather than as the nearest binary fraction."""
    return Decimal(repr(number))


def for_integer(left: Schema, _: Narrow) -> Schema | None:
    lows, highs = [], []
    if "minimum" in left:
        lows.append(math.ceil(exact(left.pop("minimum"))))
    if "exclusiveMinimum" in left:
        lows.append(math.floor(exact(left.pop("exclusiveMinimum"))) + 1)
    if "maximum" in left:
        highs.append(math.floor(exact(left.pop("maximum"))))
    if "exclusiveMaximum" in left:
        highs.append(math.ceil(exact(left.pop("exclusiveMaximum"))) - 1)
    if (bounds := _bounds(lows, highs)) is None:
        return None
    step = Fraction(exact(left.get("multipleOf", 1)))
    if step != int(step) or step == 1:
        if 1 % step == 0:
            left.pop("multipleOf", None)
    elif lows and highs:
        first = max(lows) + -max(lows) % int(step)
        multiples = range(first, min(highs) + 1, int(step))[: _MAX_MULTIPLES + 1]
        if len(multiples) <= _MAX_MULTIPLES:
            del left["multipleOf"]
            return {"enum": [*multiples]} if multiples else None
    elif not bounds and step <= _MAX_MULTIPLES:
        return {"multipleOf": int(left.pop("multipleOf"))}
    return bounds


def for_number(left: Schema, _: Narrow) -> Schema | None:
    """An exclusive bound becomes the next float, so that no value rounds to the bound itself."""
    if (step := left.get("multipleOf")) and step == int(step):
        whole = for_integer(left, _)
        return None if whole is None else whole | {"type": "integer"}
    lows = [left.pop("minimum")] if "minimum" in left else []
    highs = [left.pop("maximum")] if "maximum" in left else []
    if "exclusiveMinimum" in left:
        lows.append(math.nextafter(left.pop("exclusiveMinimum"), math.inf))
    if "exclusiveMaximum" in left:
        highs.append(math.nextafter(left.pop("exclusiveMaximum"), -math.inf))
    return None if math.inf in lows or -math.inf in highs else _bounds(lows, highs)


def _bounds(lows: Sequence[float], highs: Sequence[float]) -> Schema | None:
    """The tightest of each. None if no number lies between them."""
    bounds = {"minimum": max(lows, key=exact)} if lows else {}
    if highs:
        bounds["maximum"] = min(highs, key=exact)
    is_empty = lows and highs and exact(bounds["minimum"]) > exact(bounds["maximum"])
    return None if is_empty else bounds


def for_array(left: Schema, narrow: Narrow) -> Schema | None:
    firsts: list[Schema] = []
    given = left.pop("prefixItems", [])
    while given[len(firsts) :] and (item := narrow(given[len(firsts)])) is not None:
        firsts.append(item)
    rest = narrow(left.pop("items", left.pop("unevaluatedItems", True)))
    if rest is None or len(firsts) < len(given):
        rest, left["maxItems"] = None, min(left.get("maxItems", len(firsts)), len(firsts))
    if (counts := _counts(left, "minItems", "maxItems")) is None:
        return None
    if not left.get("uniqueItems") or counts.get("maxItems", 2) < 2:
        left.pop("uniqueItems", None)
    firsts = firsts[: counts.get("maxItems")]
    return counts | {"items": False if rest is None else rest} | _some(prefixItems=firsts)


def for_object(left: Schema, narrow: Narrow) -> Schema | None:
    """Beside listed keys, others are written only where the schema asks for them.

    A listed key that no value satisfies stays in `properties`, as False.
    """
    listed, required = left.pop("properties", {}), left.pop("required", [])
    others = left.pop("additionalProperties", left.pop("unevaluatedProperties", None))
    is_free = others is None or bool(left.get("patternProperties"))
    properties: dict[str, Schema | bool] = {}
    for key in [*listed, *(key for key in required if key not in listed)]:
        value = narrow(listed.get(key, True if is_free else others))
        if value is None and key in required:
            return None
        properties[key] = False if value is None else value
    writable = sum(value is not False for value in properties.values())
    least, most = left.get("minProperties", 0), left.pop("maxProperties", None)
    if others is None:
        others = not any(value is not False for value in listed.values()) or least > writable
    names = None
    if properties:
        rest = narrow(others)
    else:
        names, rest = _map_members(left, others, narrow)
    if left.get("propertyNames") in (True, {"type": "string"}):
        del left["propertyNames"]
    if most is not None and most < max(least, len(required)):
        return None
    if rest is None and least > writable:
        return None
    counts = {}
    if most is not None and (rest is not None or most < writable):
        counts["maxProperties"] = min(int(most), 2**30)
    if least <= len(required):
        left.pop("minProperties", None)
    elif least == 1 or rest is None:  # Otherwise a key could be repeated to reach it.
        counts["minProperties"] = int(left.pop("minProperties"))
    own = _some(properties=properties, required=required, propertyNames=names)
    return own | counts | {"additionalProperties": False if rest is None else rest or True}


def _map_members(left: Schema, others: Any, narrow: Narrow) -> tuple[Schema | None, Schema | None]:
    """The keys and the values of an object that lists none. Without values, it is empty."""
    patterns = left.get("patternProperties")
    if not patterns:
        left.pop("patternProperties", None)
        names = narrow({"allOf": [left.pop("propertyNames", True), {"type": "string"}]})
        return names, None if names is None else narrow(others)
    keys = [for_string({"pattern": pattern}, narrow) for pattern in patterns]
    if len(keys) == 1 and keys[0] and "propertyNames" not in left:
        (value,) = patterns.values()
        if (rest := narrow(value)) is not None:
            del left["patternProperties"]
            return {"type": "string", **keys[0]}, rest
    # No grammar tells which patterns a key matches, so it may have the value of any.
    names = {"anyOf": [{"type": "string", **(key or {})} for key in keys]}
    return names if others is False else None, narrow({"anyOf": [*patterns.values(), others]})


def _counts(left: Schema, least: str, most: str) -> Schema | None:
    counts = {name: int(left.pop(name)) for name in (least, most) if name in left}
    if counts.get(most, 0) > 2**24:  # More than a context holds.
        del counts[most]
    return counts if counts.get(least, 0) <= counts.get(most, 2**24) else None


def _some(**values: Any) -> Schema:
    return {name: value for name, value in values.items() if value}


FOR_TYPE: Mapping[str, Callable[[Schema, Narrow], Schema | None]] = MappingProxyType(
    {
        "object": for_object,
        "array": for_array,
        "string": for_string,
        "integer": for_integer,
        "number": for_number,
    }
)
