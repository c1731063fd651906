"""The grammar of a whole reply: a thought, and then an answer or tool calls."""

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
from appliance.frontend.outputs.parsers.formats import HARMONY, ReasoningFormat
from appliance.frontend.outputs.parsers.message import ParserConfig
from appliance.frontend.outputs.reply_check import ReplyCheck, Structures
from appliance.web.errors import invalid


def reply_grammar(
    answer: OutputGrammar | None, parser_config: ParserConfig, thinking_budget: int | None
) -> OutputGrammar | None:
    """None if the reply needs no grammar."""
    reasoning_format = HARMONY if parser_config.has_channels else parser_config.reasoning_format
    may_reason = reasoning_format is not None and parser_config.start != "after"
    toolset, heading = (
        parser_config.toolset,
        reasoning_format.answer if reasoning_format and may_reason else "",
    )
    if toolset and toolset.is_required and answer and answer.field != "response_format":
        raise invalid(answer.field, "it cannot hold together with a tool_choice that forces a call")
    binds_calls = toolset and (
        answer
        or toolset.is_required
        or not toolset.is_parallel
        or any(tool.is_strict for tool in toolset.tools.values())
    )
    if not (answer or binds_calls or (may_reason and thinking_budget is not None)):
        return None
    opening = reasoning_format.opening if reasoning_format and may_reason else ""
    grammar = answer or OutputGrammar("thinking_budget", tags.free_text(opening), is_free=True)
    tag, check = sequence(heading, grammar.tag), grammar.check
    if grammar.tag["type"] == "triggered_tags":
        check = ReplyCheck(structures=Structures(grammar.tag, grammar.unenforced))
    if toolset and parser_config.tool_format and (binds_calls or heading):
        calls = tool_calls_grammar(toolset, parser_config.tool_format)
        if toolset.is_required:
            grammar, tag, check = calls, calls.tag, calls.check
        else:
            if binds_calls and calls.check:
                check = replace(check or calls.check, tools=calls.check.tools)
            if not (answer or heading):
                tag = _text_and_calls(parser_config, calls.tag, opening)
            field = f"{answer.field} or tools" if answer else "tools"
            grammar = replace(
                grammar, field=field, unenforced=grammar.unenforced | calls.unenforced
            )
            tag = either(calls.tag, tag)
    if reasoning_format and may_reason:
        tag = sequence(
            _reasoning(reasoning_format, parser_config.start == "inside", thinking_budget), tag
        )
    return replace(grammar, tag=tag, check=check and check.parsed_with(parser_config))


def _text_and_calls(parser_config: ParserConfig, calls: Tag, thought_opening: str) -> Tag:
    assert parser_config.tool_format
    syntaxes = parser_config.tool_format.syntaxes
    text = tags.free_text(thought_opening, *(s.trigger for s in syntaxes if not s.is_bare))
    if bare := [(s.opening + s.head(""))[0] for s in syntaxes if s.is_bare]:
        # Here only the first character tells a call from text.
        return sequence(tags.pattern(rf"[^\s<{re.escape(''.join(bare))}]"), text)
    return sequence(text, optional(calls))


def _reasoning(reasoning_format: ReasoningFormat, is_open: bool, budget: int | None) -> Tag:
    text = tags.free_text(reasoning_format.ended_by) | (
        {} if budget is None else {"max_tokens": budget}
    )
    begin = "" if is_open else reasoning_format.opening
    reasoning = {"type": "tag", "begin": begin, "content": text, "end": reasoning_format.closing}
    whole = sequence(reasoning, "" if reasoning_format.answer else tags.pattern(r"\n{0,2}"))
    return whole if is_open else optional(whole)
