"""Random JSON values, each with a schema that it satisfies, made without any grammar."""

import json
import math
import re

CHARACTERS = 'ab Z7"\\/\n\t\x01é東🙂<'
KEYS = ["name", "n", "a b", 'q"', "größe", "type", "$ref", ""]


def spell(value, indent=None):
    return json.dumps(value, ensure_ascii=False, indent=indent)


def random_number(rng):
    digits = rng.choice([0, 1, 5, 99, rng.randrange(10**4), rng.randrange(10**17)])
    exponent = rng.choice([0, 0, -1, -2, 1, rng.randint(-25, 20), rng.randint(-60, 60)])
    return float(f"{rng.choice('+-')}{digits}e{exponent}")


def described_value(rng, depth=2):
    """A value, and a schema that can be enforced in full and whose bounds it often touches."""
    kinds = [_string, _number, _integer, _constant]
    if depth:
        kinds += [_array, _record, _map]
    value, schema = rng.choice(kinds)(rng, depth - 1)
    if depth and rng.random() < 0.2:
        return value, {"anyOf": [described_value(rng, 0)[1], schema]}
    if rng.random() < 0.1:
        return value, {"allOf": [schema, {}]}
    return value, schema


def _some(rng, **keywords):
    """A random subset of the keywords."""
    return {name: value for name, value in keywords.items() if rng.random() < 0.6}


def _sizes(rng, unit, size):
    shortest = rng.choice([size, size // 2])
    longest = size + rng.choice([0, 0, 1, 200])
    return _some(rng, **{f"min{unit}": shortest, f"max{unit}": longest})


def _string(rng, _):
    text = "".join(rng.choices(CHARACTERS, k=rng.choice([0, 1, 2, 5, 30])))
    if rng.random() < 0.6:
        return text, {"type": "string"} | _sizes(rng, "Length", len(text))
    start, end = sorted(rng.randint(0, len(text)) for _ in range(2))
    patterns = [re.escape(text[start:end]), f"^{re.escape(text[:end])}", f"^[^x]{{{start},40}}$"]
    return text, {"type": "string", "pattern": rng.choice(patterns)}


def _number(rng, _):
    value = rng.choice([0.5, -12.25, 0.1234567891, 1e-3, 123456.7]) * rng.randint(-9, 9)
    if not abs(value) > 1e-4:  # Python would write an exponent, which needs such bounds.
        value = rng.choice([2.5e-8, 6.02e23])
        return value, {"type": "number", "minimum": value / 7, "maximum": value * rng.randint(1, 9)}
    bounds = _some(rng, minimum=value - rng.choice([0, 1e-9, 50]), maximum=value)
    return value, {"type": "number"} | bounds | _some(rng, exclusiveMaximum=value + math.ulp(value))


def _integer(rng, _):
    value = 3 * rng.choice([0, 1, -7, 333, 10**20, -(10**9)])
    low = value - rng.choice([0, 1, 1000])
    high = value + rng.choice([1, 1000])
    choices = [_some(rng, minimum=low, exclusiveMaximum=high), {"multipleOf": 3}]
    return value, {"type": "integer"} | rng.choice(choices)


def _constant(rng, _):
    value = rng.choice([None, True, 2.5, "a\n", [1, "b"], {"k": [], "l": {}}])
    return value, rng.choice([{"const": value}, {"enum": ["other", value]}, {}])


def _array(rng, depth):
    pairs = [described_value(rng, depth) for _ in range(rng.randrange(4))]
    values = [value for value, _ in pairs]
    schemas = [schema for _, schema in pairs]
    choices = [
        {"items": {"anyOf": [*schemas, {"type": "null"}]}},
        {"prefixItems": [*schemas, {"type": "null"}], "items": False},
        {"prefixItems": schemas[:1] or [{}]},
    ]
    return values, {"type": "array"} | rng.choice(choices) | _sizes(rng, "Items", len(values))


def _record(rng, depth):
    pairs = {key: described_value(rng, depth) for key in rng.sample(KEYS, rng.randint(1, 4))}
    value = {key: item for key, (item, _) in pairs.items() if rng.random() < 0.7}
    schema = {
        "type": "object",
        "properties": {key: schema for key, (_, schema) in pairs.items()},
        "required": [key for key in value if rng.random() < 0.5],
    }
    if rng.random() < 0.3:
        value["names"], schema["additionalProperties"] = described_value(rng, 0)
        return value, schema | _some(rng, minProperties=1, maxProperties=len(value))
    return value, schema | _sizes(rng, "Properties", len(value))


def _map(rng, depth):
    item, schema = described_value(rng, depth)
    choices = [
        {"properties": {}},
        {"properties": {}, "additionalProperties": schema},
        {"patternProperties": {"_": schema}},
        {"propertyNames": {"maxLength": 4}},
    ]
    return {"a_\n": item, "_": item}, {"type": "object"} | rng.choice(choices)
