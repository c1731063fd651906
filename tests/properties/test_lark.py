"""The Lark grammars of custom tools, on the real matcher, in each way of writing a string."""

import json
import re

import pytest

from appliance.frontend.api.openai.custom_tools import Custom
from appliance.frontend.inputs.constraints.reply import reply_grammar
from appliance.frontend.outputs.parsers.formats import TOOL_FORMATS
from appliance.frontend.outputs.parsers.message import ParserConfig, parse
from appliance.frontend.outputs.parsers.syntax import markers
from appliance.frontend.outputs.parsers.tools import Tool, Toolset
from appliance.web.errors import ApiError
from tests.support.agents import PATCH_GRAMMAR
from tests.support.grammars import accepts, compiled, walk

FORMATS = sorted({id(known): name for name, known in TOOL_FORMATS.items()}.values())
PATCH = (
    '*** Begin Patch\n*** Add File: a b.py\n+print("é\\n", a[i]<b)\t\r\n+\n'
    "*** Update File: c\n@@ def f():\n-</p>\n+東\n*** End Patch\n"
)
PATCH_PATTERN = re.compile(
    r"\*\*\* Begin Patch\n(\*\*\* (Add File: .+\n(\+.*\n)+|Delete File: .+\n"
    r"|Update File: .+\n(@@( .+)?\n|[-+ ].*\n)+))+\*\*\* End Patch\n?"
)


def config_for(definition, name="hermes", *others, **choice):
    grammar = {"syntax": "lark", "definition": definition}
    tool = Custom(name="f", format={"type": "grammar", "grammar": grammar}).as_tool()
    toolset = Toolset({each.name: each for each in [tool, *others]}, **choice)
    return ParserConfig(tool_format=TOOL_FORMATS[name], toolset=toolset)


def call_text(config, text):
    return config.tool_format.syntaxes[0].format_calls([("f", {"input": text})])


@pytest.mark.parametrize("name", FORMATS)
def test_a_patch_is_allowed_and_only_a_patch(name):
    config = config_for(PATCH_GRAMMAR, name)
    grammar = compiled(reply_grammar(None, config, None))
    assert accepts(grammar, call_text(config, PATCH))
    ((_, arguments),) = parse(call_text(config, PATCH), config).calls
    assert json.loads(arguments) == {"input": PATCH}
    for wrong in "", PATCH[:-3], PATCH.replace("+東", "東"), PATCH + "x":
        assert not accepts(grammar, call_text(config, wrong))


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "minimax-m3", "kimi_k3", "gemma4"])
def test_what_the_grammar_allows_is_read_as_a_patch(name):
    config = config_for(PATCH_GRAMMAR, name, is_required=True, is_parallel=False)
    grammar = compiled(reply_grammar(None, config, None))
    phrases = [*markers(config.tool_format).split(), *["\n", "\\n", "*** End Patch"] * 3]
    texts = [*filter(None, (walk(grammar, seed, phrases, 3000) for seed in range(20)))]
    assert len(texts) > 10
    for text in texts:
        ((_, arguments),) = parse(text, config).calls
        assert PATCH_PATTERN.fullmatch(json.loads(arguments)["input"]), text


@pytest.mark.parametrize("name", ["hermes", "qwen3_coder"])
@pytest.mark.parametrize(
    ("definition", "allowed", "refused"),
    [
        ('?start: "a"i ["b"] // Or:\n\n  # more\n  | "\\"\\\\" -> x', ["A", "ab", '"\\'], ["b"]),
        ('start: "a"~2..3 "b"~1 "c"{,1} "d"{2,}', ["aabdd", "aaabcddd"], ["abdd", "aabccdd"]),
        ('start: _X\n_X.2: ("0".."3" | /x\\/y/i)+', ["03X/y"], ["4", ""]),
        ('start: "(" start* ")" | ""', ["", "(()())"], ["(()"]),
        ("start: /[\\s\\S]+/", ["\xa0\n\x00\U0001f600</p>"], [""]),
        (
            'start: N ("+" N)* | PAIR\nPAIR: "<" ">"\n%import common.SIGNED_NUMBER -> N\n'
            "%import common (WS, CNAME)\n%ignore WS",
            [" 1 +\n-2.5e3 ", "<> "],
            ["1 2", "1 . 5", "< >"],
        ),
        ("start: ESCAPED_STRING\n%import common.ESCAPED_STRING", ['"a\\"b"'], ['"a"b"']),
    ],
)
def test_larks_syntax(name, definition, allowed, refused):
    config = config_for(definition, name)
    output_grammar = reply_grammar(None, config, None)
    assert not output_grammar.unenforced
    grammar = compiled(output_grammar)
    assert [t for t in allowed + refused if accepts(grammar, call_text(config, t))] == allowed


@pytest.mark.parametrize(
    "definition",
    [
        "start: /(?=a)b/",
        r"start: /\p{L}/",
        'start: x\nx[lazy]: "a"',
        'start: %json {"type": "object"}',
        "start: <|end|>",
        'start: A\nA: /[a-z]+/ & ~"if"',
        'start: list{"a"}\nlist{x}: x+',
        "start: NAME\n%import python.NAME",
        "start: " + "(" * 5000,
    ],
    ids=lambda definition: definition[:30],
)
def test_a_grammar_that_cannot_be_enforced_is_named_and_allows_any_text(definition):
    config = config_for(definition)
    grammar = reply_grammar(None, config, None)
    assert grammar.unenforced == {"lark"}
    assert accepts(compiled(grammar), call_text(config, "?"))


@pytest.mark.parametrize(
    "definition",
    ['a: "x"', "start: a", 'start: ("a"', 'start: "a', "start: /[z-a/", 'start: "a"\nstart: "b"'],
)
def test_an_invalid_grammar_is_refused(definition):
    with pytest.raises(ApiError, match="not a valid Lark grammar"):
        reply_grammar(None, config_for(definition), None)


@pytest.mark.parametrize("name", FORMATS)
def test_a_lark_grammar_leaves_text_and_other_tools_free(name):
    schema = {"properties": {"a": {"type": "integer"}, "b": {"$ref": "#/nothing"}}}
    config = config_for(PATCH_GRAMMAR, name, Tool("g", schema))
    grammar = compiled(reply_grammar(None, config, None))
    heading = config.reasoning.answer_header if config.reasoning else ""
    assert accepts(grammar, f"{heading}Some text.")
    assert accepts(
        grammar, config.tool_format.syntaxes[0].format_calls([("g", {"b": "x", "a": 1})])
    )
