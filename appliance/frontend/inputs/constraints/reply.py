"""The grammar of a whole reply: any reasoning, and then an answer or tool calls."""

import re
from dataclasses import replace

from appliance.frontend.inputs.constraints import tags
from appliance.frontend.inputs.constraints.tags import (
    OutputGrammar,
    Tag,
    either,
    optional,
    sequence,
)
from appliance.frontend.inputs.constraints.tool_calls import tool_calls_grammar
from appliance.frontend.outputs.parsers.message import ParserConfig
from appliance.frontend.outputs.parsers.syntax import ReasoningFormat, ToolFormat
from appliance.frontend.outputs.parsers.tools import Toolset
from appliance.frontend.outputs.reply_check import ReplyCheck, StructureCheck
from appliance.web.errors import invalid


def reply_grammar(
    answer: OutputGrammar | None, config: ParserConfig, reasoning_budget: int | None
) -> OutputGrammar | None:
    """Joins the answer's grammar with those of reasoning and tools. None if nothing needs one."""
    reasoning = config.reasoning
    if config.start == "after":
        reasoning = None
    toolset = config.toolset
    if toolset and toolset.is_required and answer and answer.field != "response_format":
        raise invalid(answer.field, "it cannot hold together with a tool_choice that forces a call")
    constrains_calls = toolset is not None and (answer is not None or _needs_grammar(toolset))
    has_lark = toolset is not None and any(tool.lark for tool in toolset.tools.values())
    has_budget = reasoning is not None and reasoning_budget is not None
    if not (answer or constrains_calls or has_lark or has_budget):
        return None

    opening = reasoning.opening if reasoning else ""
    header = reasoning.answer_header if reasoning else ""
    grammar = answer or OutputGrammar(
        "thinking_budget", tags.free_text(opening), allows_free_text=True
    )
    check = grammar.check
    if grammar.tag["type"] == "triggered_tags":
        check = ReplyCheck(structures=StructureCheck(grammar.tag, grammar.unenforced))
    grammar = replace(grammar, tag=sequence(header, grammar.tag), check=check)

    if toolset and config.tool_format and (constrains_calls or has_lark or header):
        calls = tool_calls_grammar(toolset, config.tool_format, constrains_calls or not has_lark)
        if toolset.is_required:
            grammar = calls
        else:
            if not (answer or header):
                text_and_calls = _text_and_calls(config.tool_format, calls.tag, opening)
                grammar = replace(grammar, tag=text_and_calls)
            field = f"{answer.field} or tools" if answer else "tools"
            grammar = _answer_or_calls(field, grammar, calls, checks_calls=constrains_calls)

    tag = grammar.tag
    if reasoning:
        is_open = config.start == "inside"
        tag = sequence(_reasoning_tag(reasoning, is_open, reasoning_budget), tag)
    check = grammar.check.parsed_with(config) if grammar.check else None
    return replace(grammar, tag=tag, check=check)


def _needs_grammar(toolset: Toolset) -> bool:
    """Whether the request demands something of its calls that only a grammar can promise."""
    has_strict_tool = any(tool.is_strict for tool in toolset.tools.values())
    return toolset.is_required or not toolset.is_parallel or has_strict_tool


def _answer_or_calls(
    field: str, answer: OutputGrammar, calls: OutputGrammar, checks_calls: bool
) -> OutputGrammar:
    check = answer.check
    if checks_calls and calls.check:
        check = replace(check or calls.check, tools=calls.check.tools)
    return replace(
        answer,
        field=field,
        tag=either(calls.tag, answer.tag),
        unenforced=answer.unenforced | calls.unenforced,
        check=check,
    )


def _text_and_calls(tool_format: ToolFormat, calls: Tag, reasoning_opening: str) -> Tag:
    """Free text, which calls may follow if a marker tells them from it."""
    triggers = [syntax.trigger for syntax in tool_format.syntaxes if not syntax.is_bare]
    text = tags.free_text(reasoning_opening, *triggers)
    bare_starts = "".join((s.opening + s.head(""))[0] for s in tool_format.syntaxes if s.is_bare)
    if bare_starts:  # Here only the first character tells a call from text.
        return sequence(tags.pattern(rf"[^\s<{re.escape(bare_starts)}]"), text)
    return sequence(text, optional(calls))


def _reasoning_tag(reasoning: ReasoningFormat, is_open: bool, budget: int | None) -> Tag:
    """Reasoning of at most `budget` tokens, which is optional unless the prompt has opened it."""
    text = tags.free_text(reasoning.ended_by, *reasoning.message_ends)
    if budget is not None:
        text["max_tokens"] = budget
    begin = "" if is_open else reasoning.opening
    enclosed = {"type": "tag", "begin": begin, "content": text, "end": reasoning.closing}
    blank_lines = "" if reasoning.answer_header else tags.pattern(r"\n{0,2}")
    tag = sequence(enclosed, blank_lines)
    if is_open:
        return tag
    return optional(either(tag, sequence(reasoning.closing)) if reasoning.may_skip_opening else tag)
