"""For each JSON type, the keywords that xgrammar enforces, and in what form.

Each function takes the keywords that it has dealt with out of `left`.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from appliance.frontend.constraints.patterns import NotRegularError, containing, respell, width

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

# xgrammar's own dates include the 31st of February, and its times a leap second at any hour.
_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"(([1-9]\d\d\d|0[1-9]\d\d)-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(\.\d{{1,6}})?(Z|[+-]{_CLOCK})"
_LABEL = r"[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*"  # Counting its length would make each mask slow.
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_GROUP = r"[0-9a-f]{1,4}"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_URI_TEXT = r"[\w.~!$&'()*+,;=:@/?-]*(%[0-9A-Fa-f]{2}[\w.~!$&'()*+,;=:@/?-]*)*"
_FORMATS = MappingProxyType(
    {
        "date": _DATE,
        "time": _TIME,
        "date-time": f"{_DATE}T{_TIME}",
        "duration": r"P(\d{1,9}W|\d{1,9}[YMD]|(\d{1,9}D)?T(\d{1,9}H(\d{1,2}M(\d{1,2}S)?)?"
        r"|\d{1,9}M(\d{1,2}S)?|\d{1,9}S))",
        "email": rf"[\w+-]+(\.[\w+-]+)*@{_LABEL}(\.{_LABEL})+",
        "hostname": _HOST,
        "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
        "ipv6": rf"{_GROUP}((:{_GROUP}){{7}}|(:{_GROUP}){{0,3}}:(:{_GROUP}){{1,3}})|::1",
        "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
        "uuid4": r"[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}",
        "uri": rf"[a-z][a-z0-9+.-]*:(//({_HOST}(:\d{{1,5}})?)?([/?]{_URI_TEXT})?|\w{_URI_TEXT})"
        rf"(#{_URI_TEXT})?",
    }
)
_LARGEST = 2**63 - 1
_LARGEST_FLOAT = 1e15


def for_string(left: Schema, _: Narrow) -> Schema | None:
    """A pattern stays as it is, until `tags.json_value` respells it."""
    whole = None
    with suppress(NotRegularError):
        if "pattern" in left:
            whole = _whole(left["pattern"])
            del left["pattern"]
    if whole is None and left.get("format") in _FORMATS:
        whole = _FORMATS[left.pop("format")]
    if whole is not None:
        least, most = width(whole)
        for name, holds in ("minLength", least.__ge__), ("maxLength", most.__le__):
            if name in left and holds(int(left[name])):
                del left[name]
        return {"pattern": whole}
    return _counts(left, "minLength", "maxLength")


def _whole(pattern: str) -> str:
    """xgrammar matches whole strings. One anchor, or one character, clearly asks for less."""
    respell(pattern)
    has_start, has_end = pattern.startswith("^"), pattern.endswith("$")
    whole = containing(pattern) or (
        ".*" * (has_end > has_start) + pattern + ".*" * (has_start > has_end)
    )
    try:
        respell(whole)
    except ValueError:  # It has flags, or anchors in a group.
        return pattern
    return whole


def for_integer(left: Schema, _: Narrow) -> Schema | None:
    lows = [math.ceil(left.pop("minimum"))] if "minimum" in left else []
    lows += [math.floor(left.pop("exclusiveMinimum")) + 1] if "exclusiveMinimum" in left else []
    highs = [math.floor(left.pop("maximum"))] if "maximum" in left else []
    highs += [math.ceil(left.pop("exclusiveMaximum")) - 1] if "exclusiveMaximum" in left else []
    low, high = max([*lows, -_LARGEST]), min([*highs, _LARGEST])
    step = left.get("multipleOf", 1)
    if low > high:
        return None
    if step != int(step) or step == 1:
        if (1 / step).is_integer():
            left.pop("multipleOf", None)
    elif (
        len(multiples := range(-(-low // int(step)) * int(step), high + 1, int(step))[:1025]) < 1025
    ):
        del left["multipleOf"]
        return {"enum": [*multiples]} if multiples else None
    elif not lows and not highs and step <= 1024:
        return {"multipleOf": int(left.pop("multipleOf"))}
    return {"minimum": low, "maximum": high} if lows or highs else {}


def for_number(left: Schema, _: Narrow) -> Schema | None:
    names = "minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"
    if (step := left.get("multipleOf")) and step == int(step):
        return (whole := for_integer(left, _)) and whole | {"type": "integer"}
    bounds = {name: left.pop(name) for name in names if name in left}
    low = max([-math.inf, *(bounds[name] for name in names[:2] if name in bounds)])
    high = min([math.inf, *(bounds[name] for name in names[2:] if name in bounds)])
    if low > high or (low == high and low in map(bounds.get, names[1::2])):
        return None
    if low > _LARGEST_FLOAT or high < -_LARGEST_FLOAT:
        left |= bounds
        return {}
    return {name: min(max(b, -_LARGEST_FLOAT), _LARGEST_FLOAT) for name, b in bounds.items()}


def for_array(left: Schema, narrow: Narrow) -> Schema | None:
    firsts: list[Schema] = []
    given = left.pop("prefixItems", [])
    while given[len(firsts) :] and (item := narrow(given[len(firsts)])) is not None:
        firsts.append(item)
    is_open = not given or left.get("minItems", 0) > len(given)
    rest = narrow(left.pop("items", left.pop("unevaluatedItems", is_open)))
    if rest is None or len(firsts) < len(given):
        rest, left["maxItems"] = None, min(left.get("maxItems", len(firsts)), len(firsts))
    if (counts := _counts(left, "minItems", "maxItems")) is None:
        return None
    if not left.get("uniqueItems") or counts.get("maxItems", 2) < 2:
        left.pop("uniqueItems", None)
    firsts = firsts[: counts.get("maxItems")]
    return counts | {"items": False if rest is None else rest} | _some(prefixItems=firsts)


def for_object(left: Schema, narrow: Narrow) -> Schema | None:
    """Keys that are not listed are written only where the schema asks for them."""
    is_map = "properties" not in left and not left.get("required")
    listed, required = left.pop("properties", {}), left.pop("required", [])
    others = left.pop("additionalProperties", left.pop("unevaluatedProperties", None))
    properties = {}
    for key in [*listed, *(key for key in required if key not in listed)]:
        if (value := narrow(listed.get(key, others is None or others))) is not None:
            properties[key] = value
        elif key in required:
            return None
        else:
            others = False
    if not all(
        key.isascii() for key in properties
    ):  # xgrammar would let an unlisted one repeat it.
        others = False
    rest = narrow(not listed and (is_map or bool(required)) if others is None else others)
    keyed: Schema = {}
    if is_map and len(left.get("patternProperties", {})) == 1 and "propertyNames" not in left:
        ((pattern, value),) = left["patternProperties"].items()
        if (form := for_string({"pattern": pattern}, narrow)) and (
            rest := narrow(value)
        ) is not None:
            keyed["propertyNames"] = {"type": "string", **form}
            del left["patternProperties"]
    elif is_map and rest is not None and isinstance(names := left.get("propertyNames"), dict):
        keyed = _some(propertyNames=narrow({"type": "string"} | names))
        rest = rest if keyed else None
        del left["propertyNames"]
    if left.get("propertyNames") in (True, {"type": "string"}):
        del left["propertyNames"]
    least, most = left.get("minProperties", 0), left.pop("maxProperties", None)
    if most is not None and most < max(least, len(required)):
        return None
    if rest is None and least > len(properties):
        return None
    counts = {} if most is None else {"maxProperties": min(int(most), 2**30)}
    if least <= len(required):
        left.pop("minProperties", None)
    elif least == 1 or rest is None:  # Otherwise a key could be repeated to reach it.
        counts["minProperties"] = int(left.pop("minProperties"))
    own = _some(properties=properties, required=required)
    return own | keyed | counts | {"additionalProperties": False if rest is None else rest or True}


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
