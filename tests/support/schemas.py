"""Varied JSON Schemas, made from a seed, and an independent validation of replies."""

import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import jsonschema_rs

from tests.support.server import events

FORMATS = [
    "date",
    "time",
    "date-time",
    "duration",
    "email",
    "hostname",
    "ipv4",
    "ipv6",
    "uuid",
    "uri",
]
NAMES = {  # A grammar holds their form, and only the last guard their length.
    "hostname": lambda text: all(part.replace("-", "").isalnum() for part in text.split(".")),
    "email": lambda text: all(re.split("[.@]", text)) and text.count("@") == 1,
}
PATTERNS = [
    r"^[A-Z]{2}-\d{3}$",
    r"^(red|green|blue)$",
    r"^[a-f0-9]{4}$",
    r"^\+?\d{1,3}( \d{2,4}){1,2}$",
    r"^[^,\s]{1,5},\w{1,3}$",
    r'^"\\.{2}$',
    r"^é[東京]{1,2}\.$",
    r"^(?:ab)+c?$",
]
KEYS = ["name", "id", "strict", "type", "a b", 'q"', "größe", "$ref", "items", "x"]
VALUES = ["yes", 'a "b"\n', "", "東京", 0, -7, 2.5, True, None, [1, "a"], {"k": None}]


def _leaf(rng):
    low = rng.choice([-1000, -3, 0, 1, 17, 10**9])
    high = low + rng.choice([2, 9, 100, 12345])
    return rng.choice(
        [
            {"type": "boolean"},
            {"type": "null"},
            {"type": "string", "minLength": rng.randrange(3), "maxLength": rng.randrange(3, 12)},
            {"type": "string", "pattern": rng.choice(PATTERNS)},
            {"type": "string", "format": rng.choice(FORMATS)},
            {"type": ["string", "null"], "maxLength": 4},
            {"type": "integer", "minimum": low, "maximum": high},
            {"type": "integer", "exclusiveMinimum": low - 0.5, "exclusiveMaximum": high},
            {"type": "integer", "minimum": low, "maximum": low + 700, "multipleOf": 7},
            {"type": "number", "minimum": low / 8, "maximum": high / 8},
            {"type": "number", "exclusiveMinimum": low / 1000, "exclusiveMaximum": high / 1000},
            {"minimum": low, "maximum": high},
            {"enum": rng.sample(VALUES, 3)},
            {"type": "string", "enum": ["yes", 5, *rng.sample(VALUES, 2)]},
            {"const": rng.choice(VALUES)},
            {"allOf": [{"type": "integer", "minimum": low}, {"maximum": high}]},
            {"oneOf": [{"type": "boolean"}, {"type": "string", "maxLength": 3}]},
        ]
    )


def _node(rng, depth):
    if not depth or rng.random() < 0.3:
        return _leaf(rng)

    def inner():
        return _node(rng, depth - 1)

    def record(**fixed):
        properties = fixed | {key: inner() for key in rng.sample(KEYS, rng.randint(1, 3))}
        required = [key for key in properties if key in fixed or rng.random() < 0.7]
        return {"type": "object", "properties": properties, "required": required}

    return rng.choice(
        [
            record,
            lambda: record() | {"additionalProperties": False, "title": "Closed"},
            lambda: record() | {"minProperties": 1, "maxProperties": 3},
            lambda: {
                "type": "array",
                "items": inner(),
                "minItems": rng.randrange(3),
                "maxItems": 3,
            },
            lambda: {"type": "array", "prefixItems": [inner(), inner()], "items": False},
            lambda: {"anyOf": [inner(), inner()]},
            lambda: {"oneOf": [record(kind={"const": kind}) for kind in ("cat", "dog")]},
            lambda: {"allOf": [record(), {"properties": {"z": inner()}, "required": ["z"]}]},
            lambda: {
                "properties": {"a": inner(), "b": inner()},
                "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
            },
            lambda: {"required": ["k"], "additionalProperties": inner(), "maxProperties": 1},
            lambda: {
                "type": "object",
                "propertyNames": {"enum": ["a", "b"]},
                "additionalProperties": inner(),
                "maxProperties": 2,
            },
            lambda: {"patternProperties": {"^n[0-9]$": inner()}, "maxProperties": 2},
            lambda: {"$ref": "#/$defs/shared", "description": "A sibling that only annotates."},
            lambda: {"$ref": "#/definitions/tree", "required": ["leaf"]},
        ]
    )()


def varied_schema(seed):
    """A schema that a grammar can enforce in full, and whose values are short."""
    rng = random.Random(seed)
    branch = {"anyOf": [{"$ref": "#/definitions/tree"}, {"type": "null"}, {"type": "boolean"}]}
    tree = {"type": "object", "properties": {"leaf": _leaf(rng), "next": branch}}
    return _node(rng, 2) | {"$defs": {"shared": _leaf(rng)}, "definitions": {"tree": tree}}


def assert_valid(text, schema):
    value = json.loads(text)
    jsonschema.Draft202012Validator(schema).validate(value)
    jsonschema_rs.Draft202012Validator(schema, validate_formats=True, formats=NAMES).validate(value)
    return value


def has_overlong_name(value):
    """Whether some string in it, read as an e-mail address or a host's name, is too long."""
    if isinstance(value, dict | list):
        return any(map(has_overlong_name, value.values() if isinstance(value, dict) else value))
    if not isinstance(value, str):
        return False
    mailbox, _, host = value.rpartition("@")
    return len(value) > 253 or len(mailbox) > 64 or max(map(len, host.split("."))) > 63


def assert_refused_for_a_name(server, body, schema):
    """The one thing that the grammar leaves to the last guard is the length of a name."""
    response = server.http.post("/v1/chat/completions", json=body | {"stream": True}, timeout=500)
    *chunks, last = events(response)
    assert "invalid reply" in last["error"]["message"]
    assert re.search('"format": "(email|hostname)"', json.dumps(schema))
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    assert has_overlong_name(assert_valid(text, schema))


def replies_validate(server, count, max_tokens):
    """Asks for one reply to each of so many schemas. Returns how many ended in `stop`."""

    def stops(seed):
        schema = varied_schema(seed)
        form = {
            "type": "json_schema",
            "json_schema": {"name": "s", "schema": schema, "strict": True},
        }
        fields = {"temperature": 1, "seed": seed, "max_tokens": max_tokens, "response_format": form}
        body = fields | {"messages": "Some JSON."}
        # On a CPU, a long reply in this batch takes minutes.
        response = server.http.post("/v1/chat/completions", json=body, timeout=500)
        if response.status_code == 500:
            assert_refused_for_a_name(server, body, schema)
            return False
        assert response.status_code == 200, response.text
        (choice,) = response.json()["choices"]
        if choice["finish_reason"] == "stop":
            assert_valid(choice["message"]["content"], schema)
        return choice["finish_reason"] == "stop"

    with ThreadPoolExecutor(32) as pool:
        return sum(pool.map(stops, range(count)))
