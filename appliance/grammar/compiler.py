"""Compiles a structural tag, whose schemas and raw strings are first written as EBNF."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from appliance.grammar.counted import CountedCharacters
from appliance.grammar.json_schema import schema_ebnf
from appliance.grammar.lark import START, lark_rules
from appliance.grammar.patterns import (
    regex_expression,
    translate_search_pattern,
    translate_terminal,
)
from appliance.protocol.plan import cdiv

_Tag = dict[str, Any]


def compile_tag(xgrammar: Any, compiler: Any, tag: str) -> str:
    """The serialized grammar of a structural tag. Raises ValueError, or as xgrammar does."""
    root = json.loads(tag)
    nodes = list(_walk(root["format"]))
    counted = None if any(map(_prevents_counting, nodes)) else CountedCharacters()
    for node in nodes:
        ebnf = _as_ebnf(node, counted)
        if ebnf is not None:
            node.clear()
            node.update(type="grammar", grammar=ebnf)
    grammar = xgrammar.Grammar.from_structural_tag(json.dumps(root, ensure_ascii=False))
    compiled = compiler.compile_grammar(grammar)
    first_mask = np.full((1, cdiv(compiled.tokenizer_info.vocab_size, 32)), -1, np.int32)
    xgrammar.GrammarMatcher(compiled).fill_next_token_bitmask(first_mask)
    if not first_mask.any():
        raise ValueError("no output can satisfy it")
    serialized: str = compiled.serialize_json()
    return counted.add_escapes(serialized) if counted else serialized


def _walk(node: _Tag) -> Iterator[_Tag]:
    yield node
    children = [node["content"]] if "content" in node else []
    for child in [*children, *node.get("elements", []), *node.get("tags", [])]:
        yield from _walk(child)


def _prevents_counting(node: _Tag) -> bool:
    """Whether the node has something beside which xgrammar unrolls every counted class."""
    ebnf = node.get("grammar", "")
    return "max_chars" in node or "max_chars" in ebnf or "lazy" in ebnf


def _as_ebnf(node: _Tag, counted: CountedCharacters | None) -> str | None:
    """The EBNF that replaces a node, or None for a node that xgrammar takes as it is."""
    if node["type"] == "json_schema":
        return schema_ebnf(node["json_schema"], counted)
    if node["type"] == "raw_string":
        pattern = translate_search_pattern(node["pattern"], end_marker=node["end"], unrolls=True)
        return f"root ::= {regex_expression(pattern)}"
    if node["type"] == "raw_lark":
        rules = lark_rules(node["lark"], partial(translate_terminal, end_marker=node["end"]))
        return "\n".join(f"{name} ::= {body}" for name, body in ({"root": START} | rules).items())
    return None
