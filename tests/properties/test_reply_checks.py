"""The last guard: a finished reply is checked against the keywords that are enforced."""

import asyncio
import json
import random

import jsonschema
import pytest

from appliance.frontend.inputs.constraints.fields import ResponseFormat
from appliance.frontend.inputs.constraints.reply import reply_grammar
from appliance.frontend.inputs.constraints.tags import schema_grammar
from appliance.frontend.outputs.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from appliance.frontend.outputs.parsers.message import ParserConfig, parse
from appliance.frontend.outputs.parsers.tools import Tool, Toolset
from tests.support.instances import described_value, spell

SMALL = {"properties": {"a": {"type": "integer", "maximum": 5}}, "required": ["a"]}


def violation(grammar, text, parser_config=None, is_complete=True):
    check = reply_grammar(grammar, parser_config or ParserConfig(), None).check
    return asyncio.run(check.find_violation(text, is_complete))


def altered(rng, value):
    """The value with one change, which may or may not keep it valid."""
    if value and isinstance(value, dict) and rng.random() < 0.8:
        key = rng.choice([*value])
        others = {name: item for name, item in value.items() if name != key}
        return rng.choice([others, value | {key: altered(rng, value[key])}, value | {"other": 1}])
    if isinstance(value, list) and rng.random() < 0.8:
        return rng.choice([value[1:], [*value, None], [altered(rng, item) for item in value]])
    if isinstance(value, str):
        return rng.choice([value + "x", value[1:], 1])
    if type(value) in (int, float):
        return rng.choice([value + 1, value - 1, value / 2, True])
    return rng.choice([1, "a", None, [], {}])


def test_the_check_agrees_with_jsonschema():
    verdicts = []
    for seed in range(400):
        rng = random.Random(seed)
        value, schema = described_value(rng)
        grammar, validator = (
            schema_grammar("", schema, is_strict=True),
            jsonschema.Draft202012Validator(schema),
        )
        for instance in value, altered(rng, value), altered(rng, value):
            verdicts.append(validator.is_valid(instance))
            assert (violation(grammar, spell(instance)) is None) == verdicts[-1], (schema, instance)
    assert verdicts.count(False) > 200


@pytest.mark.parametrize("text", ['{"adam_eps":   }', "", "{} {}", '{"a": NaN}'])
def test_what_is_not_json(text):
    assert violation(schema_grammar("", {"type": "object"}), text) == "it is not JSON"


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"items": {}, "uniqueItems": True}, [1, 1]),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1),
        ({"pattern": "^(?!a)"}, "a"),
        ({"type": "integer", "multipleOf": 1 / 3}, 1),
        ({"pattern": "a", "maxLength": 1}, "ab"),
        ({"patternProperties": {"a": {}, "(?=b)": {}}, "additionalProperties": False}, {"b": 1}),
        ({"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False}, {"a": 1}),
        ({"$id": "https://schemas.example/a", "$schema": "https://schemas.example/b"}, 1),
        ({"type": "number", "exclusiveMinimum": True, "minimum": 0.1}, 0.10000000000000002),
    ],
)
def test_the_check_skips_what_the_grammar_does_not_enforce(schema, value):
    assert violation(schema_grammar("", schema), json.dumps(value)) is None


@pytest.mark.parametrize(
    ("name", "longest", "too_long"),
    [
        ("hostname", "a" * 63, "a" * 64),
        ("hostname", "a." * 126 + "a", "a." * 126 + "ab"),
        ("email", "a" * 64 + "@b.example", "a" * 65 + "@b.example"),
        ("email", f"a@{'b' * 63}.example", f"a@{'b' * 64}.example"),
        ("email", "aaa@" + "b." * 124 + "cc", "aaaa@" + "b." * 124 + "cc"),
    ],
    ids=["label", "host", "mailbox", "domain label", "address"],
)
def test_a_name_that_is_too_long_breaks_its_format(name, longest, too_long):
    grammar = schema_grammar("", {"type": "string", "format": name}, is_strict=True)
    assert violation(grammar, json.dumps(longest)) is None
    assert violation(grammar, json.dumps(too_long)) == "it breaks its schema's format"


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45"])
@pytest.mark.parametrize(
    ("argument", "values"),
    [
        ({"type": ["string", "integer"], "maximum": 5}, [5, "6"]),
        ({"enum": ["1", 2, "true", False]}, ["1", 2, "true", False]),
        ({"anyOf": [{"type": "string"}, {"$ref": "#/$defs/small"}]}, [{"a": 5}, '{"a": 6}']),
    ],
)
def test_raw_text_takes_the_type_under_which_it_is_valid(name, argument, values):
    small = SMALL | {"type": "object"}
    schema = {"properties": {"x": argument}, "$defs": {"small": small}}
    toolset = Toolset({"f": Tool("f", schema, is_strict=True)})
    parser_config = ParserConfig(tool_format=TOOL_FORMATS[name], toolset=toolset)
    for value in values:
        text = TOOL_FORMATS[name].syntaxes[0].format_calls([("f", {"x": value})])
        ((_, arguments),) = parse(text, parser_config).calls
        assert json.loads(arguments) == {"x": value}
        assert violation(None, text, parser_config) is None


def test_reasoning_is_not_part_of_the_answer():
    parser_config = ParserConfig(
        reasoning_format=REASONING_FORMATS["qwen3"], start="inside", separates_reasoning=False
    )
    grammar = schema_grammar("", SMALL)
    assert violation(grammar, "hm " * 999 + '</think>\n{"a": 5}', parser_config) is None
    assert "maximum" in violation(grammar, '{"a": 5}</think>{"a": 6}', parser_config)


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "gemma4", "gpt-oss"])
def test_calls(name):
    toolset = Toolset({"f": Tool("f", SMALL, is_strict=True)})
    parser_config = ParserConfig(tool_format=TOOL_FORMATS[name], toolset=toolset)
    good, bad = (TOOL_FORMATS[name].syntaxes[0].format_calls([("f", {"a": a})]) for a in (5, 6))
    for answer in None, schema_grammar("response_format", {"type": "null"}):
        assert violation(answer, good, parser_config) is None
        assert violation(answer, bad, parser_config) == "the call of f breaks its schema's maximum"
    assert violation(None, "No call.", parser_config) is None
    forced = ParserConfig(
        tool_format=TOOL_FORMATS[name], toolset=Toolset(toolset.tools, is_required=True)
    )
    assert "lacks the call" in violation(None, "No call.", forced)


def test_structures():
    structures = [{"begin": "<f>", "schema": s, "end": "</f>"} for s in (SMALL, {"type": "string"})]
    form = {"type": "structural_tag", "structures": structures, "triggers": ["<f"]}
    grammar = ResponseFormat.model_validate(form).output_grammar("response_format")
    assert violation(grammar, 'One <f>{"a": 5}</f>, and <f>"<f>6"</f>.') is None
    assert violation(grammar, 'One <f>{"a": 5}</f>, and <f>{"a": 6}</f>.')
    assert violation(grammar, 'Cut by a stop: <f>{"a', is_complete=False) is None


def test_exponential_schemas_and_patterns_are_still_judged():
    twice = [{"items": {"$ref": "#"}, "type": "array"}, {"items": {"$ref": "#"}, "type": "array"}]
    assert violation(schema_grammar("", {"anyOf": twice}), "[" * 60 + "1" + "]" * 60)
    assert violation(schema_grammar("", {"pattern": "^(a+)+$"}), json.dumps("a" * 5000 + "!"))


def test_a_long_check_yields_to_the_event_loop():
    grammar = schema_grammar("", {"items": {"type": "integer"}})

    async def count_yields():
        check = asyncio.create_task(
            grammar.check.find_violation(json.dumps([*range(9999), "a"]), is_complete=True)
        )
        num_yields = 0
        while not check.done():
            num_yields += 1
            await asyncio.sleep(0)
        return num_yields, check.result()

    num_yields, found = asyncio.run(count_yields())
    assert num_yields > 3 and "type" in found
