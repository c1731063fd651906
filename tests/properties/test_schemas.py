"""Whatever a grammar allows is valid, and what it cannot enforce is named."""

import json
import re
from copy import deepcopy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.frontend.inputs.constraints.schemas import SchemaError, narrow_schema
from appliance.frontend.inputs.constraints.tags import OutputGrammar, pattern, schema_grammar
from tests.support.grammars import accepts, compiled, walk
from tests.support.schemas import FORMATS, assert_valid, varied_schema


def test_random_walks_validate_and_no_schema_is_edited():
    for seed in range(300):
        schema = varied_schema(seed)
        copy = deepcopy(schema)
        grammar = compiled(schema_grammar("schema", copy, is_strict=True))
        assert copy == schema
        for attempt in range(4):
            assert_valid(walk(grammar, 4 * seed + attempt, limit=20_000), schema)


ATOMS = [*'ab."é-', r"\d", r"\.", r"\\", r"\n", r"\s", r"\S", r"\w", "[^a]", "[東-杲]", r'["\\]']
COUNTS = st.sampled_from(["?", "*", "+", "{2}", "{1,3}", "{,2}", "{2,}", "+?"])
PATTERNS = st.recursive(
    st.sampled_from(ATOMS),
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}|{})".format, inner, inner | st.just(""))
        | st.builds("({}){}".format, inner, COUNTS)
    ),
    max_leaves=6,
)


@settings(max_examples=200)
@given(source=PATTERNS | st.just(r"a(\.\d+)?Z"))
def test_patterns_mean_what_they_mean_in_python(source):
    plain = compiled(OutputGrammar("", pattern(source)))
    quoted = compiled(
        schema_grammar("", {"type": "string", "pattern": f"^({source})$"}, is_strict=True)
    )
    for seed in range(5):
        if (text := walk(plain, seed, limit=16)) is not None:
            assert re.fullmatch(source, text)
        if (text := walk(quoted, seed, limit=16)) is not None:
            assert re.fullmatch(source, json.loads(text))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "maxLength": 3}, "é東🙂", "abcd"),
        ({"pattern": "^https://"}, "https://a.b/c", "http://a"),
        ({"pattern": r"^(?<host>[\w-.]+)$"}, "a-b.c", "a b"),
        ({"format": "date"}, "2024-02-29", "2023-02-29"),
        ({"format": "email"}, "a.b+c@mail.example.org", "a@b"),
        ({"format": "uri"}, "https://example.org/a%20b?x=1#top", "example"),
        ({"format": "uri", "minLength": 1}, "http://localhost:30000?a=%2f", "a b"),
        ({"format": "uri"}, "mailto:a@b.c", "//a"),
        ({"type": "string", "minLength": 1}, '"a"\nC:\\b', ""),
        ({"pattern": r"\S"}, " two words\n", " "),
        ({"pattern": "^[a-z]{2,3}$", "maxLength": 3, "minLength": 2}, "abc", "abcd"),
        ({"enum": ["a", "bcd"], "minLength": 2}, "bcd", "a"),
        ({"items": [{"type": "null"}, {"type": "boolean"}]}, [None, True], [True]),
        ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, 1, 0),
        (
            {"properties": {"items": {"const": {"items": []}}}},
            {"items": {"items": []}},
            {"items": {}},
        ),
        (
            {"properties": {"größe": {"const": 1}}, "additionalProperties": True},
            {"größe": 1},
            {"größe": 2},
        ),
        ({"type": "object"}, {"any": [1, {"thing": None}]}, []),
        ({"properties": {"a": {}}, "additionalProperties": True}, {"a": [1], "b": 2}, 5),
        ({"properties": {"a": False, "b": True}}, {"b": 1}, {"a": 1}),
        ({"type": "integer", "multipleOf": 5}, 125, 126),
        ({"type": "number", "multipleOf": 5}, 10, 2.5),
        ({"type": "number", "minimum": 0, "maximum": 1e308}, 1234.5, -1),
        ({"type": "integer", "minimum": -(2**70), "maximum": 2**70}, -(2**53), 1.5),
        ({"items": {"$ref": "#"}, "maxItems": 1}, [[[]]], [[], []]),
        (True, [None], None),
    ],
)
def test_a_schema_is_not_narrowed_too_far(schema, good, bad):
    grammar = compiled(schema_grammar("", schema, is_strict=True))
    spaced = "const" not in str(schema)  # xgrammar writes a constant in one way.
    for style in [{}, {"indent": 2}] if spaced else [{"separators": (",", ":")}]:
        assert accepts(grammar, json.dumps(good, ensure_ascii=False, **style))
    assert schema is True or not accepts(grammar, json.dumps(bad, ensure_ascii=False))


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name):
    schema = {"type": "string", "format": name}
    grammar = compiled(schema_grammar("", schema, is_strict=True))
    for seed in range(40):
        assert_valid(walk(grammar, seed, limit=20_000), schema)


@pytest.mark.parametrize(
    ("schema", "keywords"),
    [
        ({"type": "array", "uniqueItems": True, "contains": {}}, "contains uniqueItems"),
        ({"properties": {"a": {"not": {"type": "null"}}}}, "not"),
        ({"if": {"type": "string"}, "then": {"maxLength": 1}}, "if"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"oneOf": [{"properties": {"k": {"const": k}}} for k in "ab"]}, "oneOf"),
        ({"type": "number", "multipleOf": 0.3}, "multipleOf"),
        ({"type": "integer", "minimum": 0, "multipleOf": 3}, "multipleOf"),
        ({"pattern": "a+", "maxLength": 3, "format": "date"}, "format maxLength"),
        ({"pattern": r"^(?!no)\p{L}+$"}, "pattern"),
        ({"pattern": r"(a)\1"}, "pattern"),
        ({"format": "phone"}, "format"),
        ({"enum": ["a", "bcd"], "pattern": "b"}, "pattern"),
        (
            {"allOf": [{"unevaluatedProperties": False}, {"properties": {"a": {}}}]},
            "unevaluatedProperties",
        ),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        ({"properties": {"a": {}}, "dependentRequired": {"a": ["b"]}}, "dependentRequired"),
        ({"properties": {"a": {}}, "patternProperties": {"a": False}}, "patternProperties"),
        (
            {"allOf": [{"additionalProperties": False}, {"properties": {"a": {}}}]},
            "additionalProperties",
        ),
        ({"$ref": "#/$defs/a", "pattern": "b", "$defs": {"a": {"pattern": "a"}}}, "pattern"),
    ],
)
def test_what_cannot_be_enforced_is_named(schema, keywords):
    grammar = schema_grammar("", schema)
    assert sorted(grammar.unenforced) == keywords.split()
    json.loads(walk(compiled(grammar), 0, limit=20_000))


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"k": 7}}, "/properties/k"),
        ({"type": "strng"}, "/type"),
        ({"pattern": "[z-a"}, "cannot read the pattern"),
        ({"$ref": "https://schemas.example/a.json"}, "points to nothing"),
        ({"$ref": "#/elsewhere", "elsewhere": {"type": 5}}, "not valid JSON Schema"),
        ({"enum": [2**64 - 1]}, "64 bits"),
        ({"$ref": "#"}, "nested too deeply"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "no value"),
        ({"required": ["a"], "additionalProperties": False}, "no value"),
        ({"maximum": float("inf")}, "not valid"),
        ({"properties": dict.fromkeys(map(str, range(30_000)), True)}, "unfolds"),
    ],
)
def test_bad_schemas(schema, words):
    with pytest.raises(SchemaError, match=words):
        narrow_schema(schema)
