"""Every format: its example, any cut of the text, and the grammar that goes with it."""

import json
from dataclasses import replace
from itertools import accumulate
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from appliance.frontend.inputs.constraints.reply import reply_grammar
from appliance.frontend.inputs.constraints.tags import schema_grammar
from appliance.frontend.outputs.parsers.formats import (
    REASONING_FORMATS,
    TOOL_FORMATS,
    detect_reasoning,
    detect_tools,
)
from appliance.frontend.outputs.parsers.message import MessageParser, ParserConfig, parse
from appliance.frontend.outputs.parsers.parts import ParsedMessage
from appliance.frontend.outputs.parsers.syntax import markers
from appliance.frontend.outputs.parsers.tool_calls import ToolCallParser
from appliance.frontend.outputs.parsers.tools import Tool, Toolset
from appliance.web.errors import ApiError
from tests.support.grammars import accepts, compiled, walk
from tests.support.schemas import assert_valid


def wide(text):
    return text.replace("|", "\uff5c").replace("~", "\u2581")


MINIMAX = "]<]minimax[>["
CALLS = [
    ("qwen25", '<tool_call>\n{"name":"add","arguments":{"a":1}}\n</tool_call>'),
    ("hermes", '<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>'),
    ("hermes", '<tool_call>{"arguments":{"a":1},"name":"add"}</tool_call>'),
    ("hermes", '<tool_call>{"name":"add","arguments":"{\\"a\\":1}"}</tool_call>'),
    ("llama3", '<|python_tag|>{"name":"add","parameters":{"a":1}}'),
    ("llama3", '{"type": "function", "name":"add","parameters":{"a":1}}'),
    ("mistral", '[TOOL_CALLS] [{"name":"add","arguments":{"a":1}}]'),
    ("mistral", '[TOOL_CALLS]add[ARGS]{"a":1}'),
    ("granite", '<|tool_call|>[{"name": "add", "arguments": {"a":1}}]'),
    ("granite", '<tool_call>[{"arguments": {"a":1}, "name": "add"}]'),
    ("pythonic", "[add(a=1)]"),
    ("deepseekv3", wide('<|tool~calls~begin|><|tool~call~begin|>function<|tool~sep|>add\n```json\n'
        '{"a":1}\n```<|tool~call~end|><|tool~calls~end|>')),
    ("deepseekv31", wide('<|tool~calls~begin|><|tool~call~begin|>add<|tool~sep|>{"a":1}'
        "<|tool~call~end|><|tool~calls~end|>")),
    ("kimi_k2", "<|tool_calls_section_begin|><|tool_call_begin|>functions.add:0"
        '<|tool_call_argument_begin|>{"a":1}<|tool_call_end|><|tool_calls_section_end|>'),
    ("qwen3_coder",
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"),
    ("glm45", "<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>1</arg_value>\n</tool_call>"),
    ("step3", wide('<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>'
        '<steptml:invoke name="add"><steptml:parameter name="a">1</steptml:parameter>'
        "</steptml:invoke><|tool_call_end|><|tool_calls_end|>")),
    ("gpt-oss", "<|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json"
        '<|message|>{"a":1}<|call|>'),
    ("gpt-oss", ' to=functions.add<|channel|>commentary json<|message|>{"a":1}'),
    ("deepseekv32", wide('<|DSML|function_calls><|DSML|invoke name="add"><|DSML|parameter name="a" '
        'string="false">1</|DSML|parameter></|DSML|invoke></|DSML|function_calls>')),
    ("minimax-m2", '<minimax:tool_call><invoke name="add"><parameter name="a">1</parameter>'
        "</invoke></minimax:tool_call>"),
    ("gemma4", "<|tool_call>call:add{a:1}<tool_call|>"),
    ("deepseekv4", wide('<|DSML|tool_calls>\n<|DSML|invoke name="add">\n<|DSML|parameter name="a" '
        'string="false">1</|DSML|parameter>\n</|DSML|invoke>\n</|DSML|tool_calls>')),
    ("mistral", '[TOOL_CALLS]add[CALL_ID]a1B2c3D4e[ARGS]{"a": 1}'),
    ("lfm2", "<|tool_call_start|>[add(a=1)]<|tool_call_end|>"),
    ("minimax-m3", '~<tool_call>\n~<invoke name="add">~<a>1~</a>~</invoke>\n~</tool_call>'
        .replace("~", MINIMAX)),
    ("kimi_k3", '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="add" index="1"'
        '<|sep|><|open|>argument key="a" type="number"<|sep|>1<|close|>argument<|sep|><|close|>call'
        "<|sep|><|close|>tools<|sep|>"),
    ("muse_glimmer", ' to=add<|message|><atem:function_calls>\n<atem:invoke name="add">\n'
        '<atem:parameter name="a">1</atem:parameter>\n</atem:invoke>\n</atem:function_calls>'),
]  # fmt: skip
REASONING = [
    ("deepseek-r1", "two and two</think>Four"),
    ("qwen3-thinking", "<think>\ntwo and two\n</think>\n\nFour"),
    ("qwen3", "<think>two and two</think>Four"),
    ("kimi", "◁think▷two and two◁/think▷Four"),
    ("kimi_k2", "<think>two and two</think>Four"),
    ("mistral", "[THINK]two and two[/THINK]Four"),
    ("gemma4", "<|channel>thought\ntwo and two<channel|>Four"),
    ("gpt-oss", "<|channel|>analysis<|message|>two and two<|end|><|start|>assistant"
        "<|channel|>final<|message|>Four<|return|>"),
    ("muse_glimmer", " to=self<|message|>two and two<|eom|><|start|>assistant to=user<|message|>"
        "Four<|eot|>"),
    ("minimax-m3", "<mm:think>two and two</mm:think>Four"),
    ("kimi_k3", "<|open|>think<|sep|>two and two<|close|>think<|sep|><|open|>response<|sep|>Four"
        "<|close|>response<|sep|><|close|>message<|sep|>"),
]  # fmt: skip
FORMATS = sorted({name for name, _ in CALLS} - {"qwen25"})
NOTE = {
    "type": "object",
    "properties": {
        "tag": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 6}, {"type": "null"}]},
        "text": {"type": "string"},
        "mood": {"$ref": "#/$defs/mood"},
        "rows": {"type": "array", "items": {"type": "integer"}, "maxItems": 2},
        "meta": {"type": "object", "properties": {"on": {"type": "boolean"}}},
        "day": {"type": "string", "format": "date"},
    },
    "required": ["text", "rows"],
    "$defs": {"mood": {"enum": ["1", "glad"]}},
}
SCHEMAS = {
    "add": {"properties": {"a": {"type": "integer"}}},
    "add_note": NOTE,
    "now": {"properties": {}},
}
TOOLS = {name: Tool(name, schema, is_strict=True) for name, schema in SCHEMAS.items()}


def parser_config(calls=None, reasoning_name=None, **choice):
    known = REASONING_FORMATS.get(reasoning_name)
    return ParserConfig(
        reasoning_format=known,
        start="inside" if known and known.starts_inside else "before",
        tool_format=TOOL_FORMATS.get(calls),
        toolset=Toolset(TOOLS, **choice) if calls else None,
    )


def calls_of(message):
    return [(name, json.loads(arguments)) for name, arguments in message.calls]


def parse_in_pieces(text, config, sizes):
    """The message, whether it called tools, and its number of reasoning characters."""
    parser = MessageParser(config)
    for end in accumulate(sizes):
        parser.advance(text[:end], is_final=False)
    parser.advance(text, is_final=True)
    spanned = "".join(text[span.start : span.stop] for span in parser.text_spans)
    assert spanned.startswith(ParsedMessage.from_parts(parser.parts).text)
    return (
        ParsedMessage.from_parts(parser.parts),
        parser.called_tools,
        parser.num_reasoning_tokens(range(len(text))),
    )


def test_every_format_has_an_example():
    assert {*map(id, TOOL_FORMATS.values())} == {id(TOOL_FORMATS[name]) for name, _ in CALLS}
    assert {*REASONING_FORMATS.values()} == {REASONING_FORMATS[name] for name, _ in REASONING}


@pytest.mark.parametrize(("name", "text"), CALLS)
def test_a_call(name, text):
    for sizes in [], [1] * len(text):
        message, called, _ = parse_in_pieces(text, parser_config(name), sizes)
        assert (calls_of(message), message.text, called) == ([("add", {"a": 1})], "", True)
    unknown = text.replace("add", "sub")
    body = unknown.rpartition("<|message|>")[2].removesuffix("<|call|>")
    assert parse(unknown, parser_config(name)) == ParsedMessage(text=body)


@pytest.mark.parametrize(("name", "text"), REASONING)
def test_reasoning(name, text):
    for sizes in [], [1] * len(text):
        assert parse_in_pieces(text, parser_config(reasoning_name=name), sizes)[0] == ParsedMessage(
            "two and two", "Four"
        )
    unclosed = text[: text.index("two and") + 7]
    assert parse_in_pieces(unclosed, parser_config(reasoning_name=name), []) == (
        ParsedMessage("two and"),
        False,
        len(unclosed),
    )
    plain = (
        ParsedMessage("Four")
        if REASONING_FORMATS[name].starts_inside
        else ParsedMessage(text=" Four\n")
    )
    assert parse(" Four\n", parser_config(reasoning_name=name)) == plain


@pytest.mark.parametrize(
    ("calls", "reasoning_name"),
    [(name, None) for name in FORMATS]
    + [(name if name in TOOL_FORMATS else "hermes", name) for name, _ in REASONING],
)
@settings(max_examples=40)
@given(data=st.data(), sizes=st.lists(st.integers(1, 9), max_size=80))
def test_any_cut_gives_what_the_whole_gives(calls, reasoning_name, data, sizes):
    config = parser_config(calls, reasoning_name)
    examples = [text for name, text in CALLS + REASONING if name in (calls, reasoning_name)]
    words = [*markers(config.tool_format).split(), *'{}[]()",:=\\ \n', "add", "now", "é", "1", "<"]
    cuts = st.builds(
        lambda t, a, b: t[a:][:b], st.sampled_from(examples), *[st.integers(0, 99)] * 2
    )
    pieces = st.sampled_from(examples) | cuts | st.sampled_from(words)
    text = "".join(data.draw(st.lists(pieces, max_size=6)))
    whole = parse_in_pieces(text, config, [])
    assert (
        parse_in_pieces(text, config, sizes)
        == whole
        == parse_in_pieces(text, config, [1] * len(text))
    )
    if not (whole[0].calls or config.reasoning):
        assert whole[0].text == text


@pytest.mark.parametrize("name", FORMATS)
def test_parallel_calls_keep_their_values_and_their_types(name):
    note = {
        "text": ' 12 "q" \\ <b>\n東 ',
        "tag": None,
        "mood": "1",
        "rows": [1],
        "meta": {"on": True},
    }
    calls = [("add_note", note), ("now", {}), ("add_note", {"text": "5", "tag": "null ish"})]
    for syntax in TOOL_FORMATS[name].syntaxes:
        wanted = calls[:1] if TOOL_FORMATS[name].is_single else calls
        before = "" if syntax.is_bare or name in ("gpt-oss", "muse_glimmer") else "Let me see."
        message = parse(f"{before}\n{syntax.format_calls(wanted)}\n", parser_config(name))
        assert (calls_of(message), message.text) == (wanted, before)


@pytest.mark.parametrize("name", sorted({*FORMATS} - {"pythonic", "lfm2", "gemma4"}))
def test_arguments_are_sent_as_they_come(name):
    text = TOOL_FORMATS[name].syntaxes[0].format_calls([("add_note", {"text": "first second"})])
    parser = MessageParser(parser_config(name))
    cut = text[: text.index("second")]
    parser.advance(cut, is_final=False)
    assert ParsedMessage.from_parts(parser.parts).calls == [("add_note", '{"text": "first ')]
    parser.advance(cut, is_final=True)
    assert not parser.called_tools


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", "Write <tool_call> and then JSON, then </tool_call>."),
        ("hermes", '<tool_call>{"name": "add", "arguments": 5}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add", "arguments": {a: 1}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "add'),
        ("llama3", '{"name": "add", "age": 5}'),
        ("llama3", 'Like so: {"name": "add", "parameters": {"a": 1}}'),
        ("glm45", "<tool_call>add these up"),
        ("pythonic", "[1, 2, 3] is a list"),
        ("pythonic", "[add(1)]"),
        ("pythonic", "[add(a=x)]"),
        ("pythonic", "[add(a=__import__('os').getpid())]"),
        ("pythonic", "[add(a=1+1)]"),
        ("pythonic", "[add(a=" + "[" * 5000),
        ("mistral", "[TOOL_CALLS] [1]"),
    ],
    ids=lambda value: value[:40],
)
def test_what_only_looks_like_a_call_is_text(name, text):
    assert parse(text, parser_config(name)) == ParsedMessage(text=text)


def test_odd_but_clear_calls():
    python = r"[add_note(text='it\'s\x41', tag=None, rows=(1, -2,), meta={'on': False}), now()]"
    note = {"text": "it'sA", "tag": None, "rows": [1, -2], "meta": {"on": False}}
    assert calls_of(parse(python, parser_config("pythonic"))) == [("add_note", note), ("now", {})]
    for rest in "}", ', "arguments": null}', ', "arguments": {}':
        message = parse(f'<tool_call>{{"name": "now"{rest}</tool_call>', parser_config("hermes"))
        assert message == ParsedMessage(calls=[("now", "{}")])
    call, config = dict(CALLS)["kimi_k2"], parser_config("kimi_k2", "kimi_k2")
    assert parse(f"<think>hm{call}", config) == ParsedMessage("hm", "", [("add", '{"a":1}')])
    inside = parse(f"<think>{CALLS[1][1]}</think>No.", parser_config("hermes", "qwen3"))
    assert inside == ParsedMessage(CALLS[1][1], "No.")


@pytest.mark.parametrize("name", FORMATS)
def test_what_the_grammar_allows_parses_and_validates(name):
    config = parser_config(name, "qwen3", is_required=True)
    grammar, seen = compiled(reply_grammar(None, config, 3)), set()
    phrases = [*markers(config.tool_format).split(), "_note"]
    for text in filter(None, (walk(grammar, seed, phrases, 3000) for seed in range(40))):
        message, called, _ = parse_in_pieces(text, config, [])
        assert (called, message.text) == (True, ""), text
        for tool, arguments in message.calls:
            seen.add(tool)
            assert_valid(arguments, SCHEMAS[tool])
    assert seen == TOOLS.keys()


@pytest.mark.parametrize("name", FORMATS)
def test_auto_leaves_text_free_and_holds_calls_to_their_schemas(name):
    config, syntax = parser_config(name, is_parallel=False), TOOL_FORMATS[name].syntaxes[0]
    heading = config.reasoning.answer_header if config.reasoning else ""
    grammar, good = compiled(reply_grammar(None, config, None)), ("add", {"a": 1})
    assert accepts(grammar, f"{heading}Some <b>text</b>.")
    assert accepts(grammar, syntax.format_calls([good]))
    for calls in [("add", {"a": "x"})], [("sub", {})], [good, good]:
        assert not accepts(grammar, syntax.format_calls(calls))
    grammar = compiled(
        reply_grammar(schema_grammar("response_format", {"type": "null"}), config, None)
    )
    assert accepts(grammar, f"{heading}null") and accepts(grammar, syntax.format_calls([good]))
    assert not accepts(grammar, f"{heading}Some text.")


def test_a_tag_format_refuses_what_it_cannot_enforce_only_under_strict():
    def grammar_for(is_strict):
        tool = Tool("f", {"properties": {"a": {"type": "string", "minLength": 99}}}, is_strict)
        toolset = Toolset({"f": tool}, is_required=True)
        return reply_grammar(
            None, ParserConfig(tool_format=TOOL_FORMATS["glm"], toolset=toolset), None
        )

    assert grammar_for(is_strict=False).unenforced == {"minLength"}
    with pytest.raises(ApiError, match="minLength cannot be enforced"):
        grammar_for(is_strict=True)


@pytest.mark.parametrize("name", sorted({*FORMATS} - {"pythonic", "llama3"}))
def test_a_template_that_writes_a_format_is_known_by_it(name):
    written = TOOL_FORMATS[name].syntaxes[0].format_calls([("f", {"a": 1})])
    assert TOOL_FORMATS[detect_tools(written)] is TOOL_FORMATS[name]


def test_elements_nest_and_take_their_types_from_the_schema():
    point = {"properties": {"x": {"type": "number"}, "item": {"type": "string"}}}
    properties = {
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}},
        "one": {"$ref": "#/$defs/point"},
        "pair": {"type": "array", "prefixItems": [{"type": "string"}, {"type": "integer"}]},
        "grid": {"type": "array", "items": {"type": "array", "items": {"type": "string"}}},
        "any": {},
    }
    schema = {"properties": properties, "$defs": {"point": point | {"type": "object"}}}
    tool_format = TOOL_FORMATS["minimax-m3"]
    toolset = Toolset({"f": Tool("f", schema, is_strict=True)}, is_required=True)
    config = ParserConfig(tool_format=tool_format, toolset=toolset)
    plain = {"points": [{"x": 1.5, "item": "7"}, {}], "one": {"item": ""}, "grid": [[], ["1", " "]]}
    for arguments in plain, {"pair": ["1", 2], "any": {"a": [1, "b"]}}:
        text = tool_format.syntaxes[0].format_calls([("f", arguments)])
        assert calls_of(parse_in_pieces(text, config, [1] * len(text))[0]) == [("f", arguments)]
    grammar = compiled(reply_grammar(None, config, None))
    assert accepts(grammar, tool_format.syntaxes[0].format_calls([("f", plain)]))
    wrong = {"points": [{"x": "a"}]}
    assert not accepts(grammar, tool_format.syntaxes[0].format_calls([("f", wrong)]))


def forced(name, properties, **more):
    schema = {"type": "object", "properties": properties, "required": [*properties]} | more
    toolset = Toolset({"f": Tool("f", schema)}, is_required=True)
    return ParserConfig(tool_format=TOOL_FORMATS[name], toolset=toolset)


STRINGS = {"type": "array", "items": {"type": "string"}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"type": "object", "properties": {"b": {"enum": ["1", "null", 2]}}}, {"b": "1"}),
        ({"anyOf": [{"type": "string"}, STRINGS | {"minItems": 1}]}, ""),
        ({"anyOf": [STRINGS, {"type": "null"}]}, ["x"]),
        ({"anyOf": [STRINGS, {"type": "null"}]}, []),
    ],
)
def test_an_element_is_read_as_the_alternative_that_its_schema_allows(schema, value):
    config = forced("minimax-m3", {"a": schema})
    text = config.tool_format.syntaxes[0].format_calls([("f", {"a": value})])
    assert accepts(compiled(reply_grammar(None, config, None)), text)
    assert calls_of(parse(text, config)) == [("f", {"a": value})]


def test_the_grammar_of_recursive_elements_stays_near_that_of_tags():
    properties = {f"k{index}": {"$ref": "#/$defs/node"} for index in range(32)}
    definitions = {"$defs": {"node": {"type": "object", "properties": properties}}}
    elements, tags = (
        len(json.dumps(reply_grammar(None, forced(name, properties, **definitions), None).tag))
        for name in ("minimax-m3", "qwen3_coder")
    )
    assert elements < 6 * tags


@pytest.mark.parametrize("name", ["muse_glimmer", "deepseekv4", "kimi_k3", "qwen3_coder"])
def test_a_string_in_a_json_value_may_hold_the_values_end_tag(name):
    config = forced(name, {"a": STRINGS, "b": {"type": "string"}})
    syntax = config.tool_format.syntaxes[0]
    arguments = {"a": [f"x{syntax.arguments.after.strip()}", "y"], "b": 'z", '}
    text = syntax.format_calls([("f", arguments)])
    assert calls_of(parse_in_pieces(text, config, [1] * len(text))[0]) == [("f", arguments)]


RAW_FORMATS = ["muse_glimmer", "qwen3_coder", "glm45", "minimax-m3"]


def closed(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def round_trip(config, text):
    whole = parse(text, config)
    assert parse_in_pieces(text, config, [1] * len(text))[0] == whole
    ((_, arguments),) = calls_of(whole)
    return arguments


@pytest.mark.parametrize("name", RAW_FORMATS)
@pytest.mark.parametrize(
    "schema", [{}, {"items": {"type": "string"}}, {"type": ["string", "array"]}], ids=str
)
def test_an_end_tag_in_json_is_told_from_one_after_text(name, schema):
    config = forced(name, {"a": schema, "b": {"type": "string"}})
    syntax = config.tool_format.syntaxes[0]
    end = f"{MINIMAX}</a>" if name == "minimax-m3" else syntax.arguments.after.strip()
    value = [f"x{end}", "y"]
    text = syntax.format_calls([("f", {"a": json.dumps(value), "b": "z"})])
    assert round_trip(config, text) == {"a": value, "b": "z"}
    if "items" not in schema:
        for arguments in {"a": 'say "x', "b": 'y", z'}, {"a": '["x', "b": "y"}:
            assert round_trip(config, syntax.format_calls([("f", arguments)])) == arguments


@pytest.mark.parametrize("name", RAW_FORMATS)
@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": "^[0-9]+$"}, "12"),
        ({"properties": {"item": {"type": "string"}}}, {"item": "1"}),
    ],
)
def test_a_schema_without_a_type_has_that_of_its_keywords(name, schema, value):
    config = forced(name, {"a": schema})
    text = config.tool_format.syntaxes[0].format_calls([("f", {"a": value})])
    assert round_trip(config, text) == {"a": value}


@pytest.mark.parametrize("name", RAW_FORMATS)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_value_has_the_type_of_the_alternative_that_its_neighbours_choose(name, is_nested):
    cases = [
        (STRINGS, []),
        ({"type": "object"}, {}),
        ({"type": "string"}, ""),
        ({"type": "string"}, "5"),
        ({"type": "integer"}, 5),
        (closed(x={"type": "string"}), {"x": "5"}),
        (closed(x={"type": "integer"}), {"x": 5}),
    ]
    branches = [closed(v=schema, k={"const": f"k{i}"}) for i, (schema, _) in enumerate(cases)]
    choice = {"anyOf": branches}
    config = forced(name, {"a": choice}) if is_nested else forced(name, {}, **choice)
    for index, (_, value) in enumerate(cases):
        members = {"v": value, "k": f"k{index}"}
        arguments = {"a": members} if is_nested else members
        text = config.tool_format.syntaxes[0].format_calls([("f", arguments)])
        assert round_trip(config, text) == arguments


def test_nested_alternatives_are_read_a_bounded_number_of_times():
    node = {"$ref": "#/$defs/node"}
    branches = [closed(a=node, k={"const": k}) for k in "xyz"]
    config = forced("minimax-m3", {"a": node}, **{"$defs": {"node": {"anyOf": branches}}})
    arguments = {"b": "end"}
    for _ in range(30):
        arguments = {"a": arguments}
    text = config.tool_format.syntaxes[0].format_calls([("f", arguments)])
    assert calls_of(parse(text, config)) == [("f", arguments)]


def test_a_message_that_was_read_as_a_failed_call_is_not_read_as_one_again():
    config = replace(forced("muse_glimmer", {"a": {"type": "string"}}), streams_arguments=False)
    unclosed = (
        ' to=f<|message|><atem:function_calls><atem:invoke name="f"><atem:parameter name="a">x'
        "<|eom|>"
    )
    real = ToolCallParser.call
    with patch.object(ToolCallParser, "call", autospec=True, side_effect=real) as tries:
        message = parse(unclosed * 50, config)
    assert (message.calls, message.text.count("x"), tries.call_count) == ([], 50, 1)


def test_a_reply_that_skips_its_reasoning_may_only_close_it():
    config = parser_config("minimax-m3", "minimax-m3")
    assert parse("</mm:think>Four", config) == ParsedMessage(text="Four")
    grammar = reply_grammar(schema_grammar("response_format", {"type": "null"}), config, None)
    assert accepts(compiled(grammar), "</mm:think>null")


def test_other_templates():
    assert detect_tools("""{{ '{"name": "' + call.name + '", "parameters": ' }}""") == "llama3"
    assert detect_tools("in the format of [func_name1(params_name1=") == "pythonic"
    assert (detect_tools("{{ m.content }}"), detect_reasoning("{{ m.content }}")) == (None, None)
    for name, text in REASONING[2:]:
        section = "<|tool_calls_section_begin|>" if name == "kimi_k2" else ""
        assert detect_reasoning(text + section) == name
