"""Whatever a schema allows, its grammar can write: key order and unlisted keys aside."""

import itertools
import json
import math
import random
import re
from decimal import Decimal

import jsonschema
import numpy as np
import pytest
import xgrammar

from appliance.frontend.inputs.constraints.reply import reply_grammar
from appliance.frontend.inputs.constraints.tags import schema_grammar
from appliance.frontend.outputs.parsers.formats import TOOL_FORMATS
from appliance.frontend.outputs.parsers.message import ParserConfig, parse
from appliance.frontend.outputs.parsers.tools import Tool, Toolset
from appliance.grammar.compiler import compile_tag
from appliance.protocol.plan import cdiv
from tests.support.grammars import accepts, compiled, walk
from tests.support.instances import described_value, random_number, spell
from tests.support.schemas import assert_valid


def grammar_of(schema):
    return compiled(schema_grammar("", schema, is_strict=True))


def test_valid_instances_are_accepted():
    for seed in range(200):
        value, schema = described_value(random.Random(seed))
        jsonschema.Draft202012Validator(schema).validate(value)
        grammar = grammar_of(schema)
        for indent in None, 1:
            assert accepts(grammar, spell(value, indent)), (seed, schema, value)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"minimum": 1e-9, "maximum": 1e-7}, "1e-8 1e-09 2.5E-8 0.0000001", "0 1e-6 1.1e-7 9e-10"),
        ({"minimum": 0, "maximum": 1}, "0 1.0 0.123456789012 1e-05", "1.0000001 -0.1 7e-1 1e1"),
        ({"minimum": 0, "maximum": 1}, f"0.{'9' * 17} 0.{'0' * 40}1", f"0.{'9' * 18}"),
        ({"exclusiveMinimum": 0, "maximum": 0.05}, f"0.05 0.{'0' * 323}5", f"0.06 0.{'0' * 323}1"),
        ({"exclusiveMinimum": 0}, "0.00000001 3e-4 5e-324 1e308", "0 0.0 -0 1e-400"),
        ({"exclusiveMaximum": 1}, "0.9999999999999999 -1e+30", "1 0.99999999999999999"),
        ({"minimum": 6e23, "maximum": 7e23}, "6.022e23 602200000000000000000000", "6.022 8e23"),
        ({"type": "integer", "minimum": 1}, f"1 {10**30}", "0 01 1.5"),
        ({"type": "integer", "minimum": 1e23, "maximum": 1e23}, f"{10**23}", f"{10**23 - 1}"),
    ],
)
def test_ways_to_write_bounded_numbers(schema, good, bad):
    grammar = grammar_of({"type": "number"} | schema)
    assert [text for text in f"{good} {bad}".split() if accepts(grammar, text)] == good.split()


def test_a_number_is_accepted_exactly_if_it_is_within_its_bounds():
    for seed in range(120):
        rng = random.Random(seed)
        low, high = sorted([random_number(rng), random_number(rng)])
        bounds = {
            rng.choice(["minimum", "exclusiveMinimum", "x-none"]): low,
            rng.choice(["maximum", "exclusiveMaximum", "x-none"]): high,
        }
        if low == high:
            bounds = {"minimum": low, "maximum": high}
        schema = {"type": "number"} | bounds
        grammar, validator = grammar_of(schema), jsonschema.Draft202012Validator(schema)
        near = [math.nextafter(b, side) for b in (low, high) for side in (-math.inf, math.inf)]
        others = [0, low / 2 + high / 2, *(random_number(rng) for _ in range(10))]
        for number in [low, high, *near, *others]:
            assert accepts(grammar, f"{Decimal(repr(number or 0)):f}") == validator.is_valid(number)
            assert validator.is_valid(number) or not accepts(grammar, repr(number))
        for walk_seed in range(5):
            assert validator.is_valid(float(walk(grammar, walk_seed))), schema


def random_pattern(rng, depth=3):
    if not depth or rng.random() < 0.2:
        return rng.choice(["a", "b", '"', "[ab]", "[^a]", "."])
    one, other = random_pattern(rng, depth - 1), random_pattern(rng, depth - 1)
    count = rng.choice(["?", "*", "+", "{2}", "{1,3}", "{0,2}", "{2,}"])
    return rng.choice([one + other, f"({one}|{other})", f"({one}|)", *[f"({one}){count}"] * 2])


def test_a_pattern_is_a_search():
    texts = ["".join(text) for size in range(5) for text in itertools.product('ab"', repeat=size)]
    for seed in range(150):
        rng = random.Random(seed)
        source = "|".join(
            rng.choice(["", "^", "^"]) + random_pattern(rng) + rng.choice(["", "$", "$"])
            for _ in range(rng.choice([1, 1, 2]))
        )
        grammar = grammar_of({"type": "string", "pattern": source})
        for text in texts:
            assert accepts(grammar, spell(text)) == bool(re.search(source, text)), (source, text)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"maxLength": 500}, ['say "hi"\nC:\\b', "\n" * 500], ["\n" * 501]),
        ({"minLength": 5}, ['"\\\n\t\x01'], ['"\\\n\t']),
        ({"pattern": "https://"}, ["see https://example.org\n"], ["http://example.org"]),
        ({"pattern": "(?i)^yes|no$"}, ["YES!", "oh No"], ["oh yes"]),
        ({"pattern": r"^[\w\s]{1,300}$"}, ["a\nb" * 100], ["a\nb" * 100 + "c", "é", '"']),
        ({"pattern": r"^id:.{3,40}$"}, ['id:"\\"'], ["id:a\nb", "id:ab"]),
        ({"pattern": r"^\d{130,260}x$"}, ["1" * 130 + "x", "1" * 260 + "x"], ["1" * 261 + "x"]),
        ({"pattern": r"^\d{2,140}x$"}, [f"{'1' * n}x" for n in range(2, 141)], ["1" * 141 + "x"]),
        ({"properties": {"a": {"type": "object", "properties": {}}}}, [{"a": {"b": 1}}], []),
        ({"prefixItems": [{"const": 1}, {"const": 2}]}, [[], [1], [1, 2, "c"]], [[2]]),
        ({"properties": {"a": {}}, "minProperties": 1}, [{"a": 1}], [{}]),
        (
            {"properties": {"no": False, "größe": {"const": 1}}, "additionalProperties": True},
            [{"größe": 1, "n": 1, "not": 2, "grüße": 3, "": 4}],
            [{"no": 1}, {"n": 1, "größe": 2}],
        ),
        ({"format": "duration"}, ["P1Y2M3DT4H5M6S", "PT90M"], ["P", "P1S"]),
        ({"format": "ipv6"}, ["::", "FE80::", "2001:db8:1:2:3::8", "::ffff:1.2.3.4"], ["1::2::3"]),
        ({"format": "uri"}, ["ftp://me:pw@a_b/", "http://[::1]:80", "file:///a", "urn:a:b"], ["a"]),
        ({"format": "uuid"}, ["123E4567-E89B-12D3-A456-426614174000"], []),
        ({"format": "email"}, ["o'neil@xn--bcher-kva.example"], []),
        ({"format": "date-time"}, ["0001-01-01T00:00:00.123456789Z"], []),
    ],
)
def test_values_that_are_easily_lost(schema, good, bad):
    grammar = grammar_of(schema)
    assert [value for value in good + bad if accepts(grammar, spell(value))] == good


def test_keys_that_match_one_of_several_patterns_can_be_written():
    schema = {"patternProperties": {"^a": {"const": 1}, "^b": {}}, "additionalProperties": False}
    grammar = compiled(schema_grammar("", schema))
    assert accepts(grammar, '{"ax": 1, "b": []}') and not accepts(grammar, '{"c": 1}')


@pytest.mark.parametrize("has_budget", [False, True])
def test_masks_count_an_escape_as_one_character_however_tokens_cut_it(has_budget):
    pieces = ["a", "é", "\\", "n", '"', "u00", "e9", ","]
    words = ["".join(word) for size in (1, 2, 3) for word in itertools.product(pieces, repeat=size)]
    vocabulary = xgrammar.TokenizerInfo([*words, "[", "]", ""], stop_token_ids=[len(words) + 2])
    schema = {"items": {"type": "string", "minLength": 2, "maxLength": 5}, "minItems": 9}
    elements = [schema_grammar("", schema).tag]
    if has_budget:
        elements.append({"type": "any_text", "max_chars": 1})
    tag = {"type": "structural_tag", "format": {"type": "sequence", "elements": elements}}
    compiler = xgrammar.GrammarCompiler(vocabulary, max_threads=1, cache_enabled=False)
    serialized = compile_tag(xgrammar, compiler, json.dumps(tag))
    grammar = xgrammar.CompiledGrammar.deserialize_json(serialized, vocabulary)
    matcher, rng, text = xgrammar.GrammarMatcher(grammar), random.Random(0), '["'
    assert matcher.accept_string(text)
    mask = np.zeros((1, cdiv(vocabulary.vocab_size, 32)), np.int32)
    while text.count('","') < 12 or not text.endswith('","'):
        matcher.fill_next_token_bitmask(mask)
        allowed = np.unpackbits(mask.view(np.uint8), bitorder="little")
        for token, word in enumerate(words):
            if is_accepted := matcher.accept_token(token):
                matcher.rollback(1)
            # A token that opens a string may not also begin its first escape.
            assert allowed[token] == is_accepted or (is_accepted and '"' in word), (text, word)
        token = rng.choice(allowed[: len(words)].nonzero()[0])
        assert matcher.accept_token(token)
        text += words[token]
    assert "\\n" in text
    assert_valid(text[:-2] + "]", schema)


def tool_grammar(name, parameters):
    toolset = Toolset({"f": Tool("f", parameters, is_strict=True)}, is_required=True)
    parser_config = ParserConfig(tool_format=TOOL_FORMATS[name], toolset=toolset)
    return compiled(reply_grammar(None, parser_config, None)), parser_config


@pytest.mark.parametrize(
    "name", ["hermes", "qwen3_coder", "deepseekv32", "kimi_k3", "gemma4", "pythonic"]
)
def test_arguments_in_each_style(name):
    syntax = TOOL_FORMATS[name].syntaxes[0]
    listed = {
        "url": {"type": "string", "pattern": "https://"},
        "html": {"type": "string", "minLength": 1},
        "options": {"type": "object", "properties": {}},
        "rate": {"type": "number", "minimum": 1e-9, "maximum": 1e-7},
        "anything": {},
    }
    good = {"url": "<a>https://b</a>", "html": "<p>", "options": {"a": 1}, "rate": 1e-8}
    for parameters, valid, invalid in [
        ({"properties": listed}, [good, {"anything": [1]}], [{"url": "a"}, {"html": ""}]),
        ({"type": "object", "properties": {}}, [{}], [{"a": 1}]),
        ({"additionalProperties": {"type": "string"}}, [{}, {"a": "1", "b": "c"}], []),
    ]:
        grammar, parser_config = tool_grammar(name, parameters)
        for arguments in valid:
            text = syntax.format_calls([("f", arguments)])
            assert accepts(grammar, text), text
            assert json.loads(parse(text, parser_config).calls[0][1]) == arguments
        for arguments in invalid:
            assert not accepts(grammar, syntax.format_calls([("f", arguments)]))


def test_the_text_around_a_raw_match_cannot_run_past_its_marker():
    grammar, _ = tool_grammar("glm", {"properties": {"a": {"type": "string", "pattern": "x"}}})
    syntax = TOOL_FORMATS["glm"].syntaxes[0]
    assert accepts(grammar, syntax.format_calls([("f", {"a": "<</arg_value x"})]))
    assert not accepts(grammar, syntax.format_calls([("f", {"a": "<</arg_value>x"})]))
