"""The grammar of a whole reply: a thought, and then an answer or tool calls."""

import re
from dataclasses import replace

from appliance.frontend.inputs.constraints import tags
from appliance.frontend.inputs.constraints.calls import calls_rule
from appliance.frontend.inputs.constraints.checks import ReplyCheck, Structures
from appliance.frontend.inputs.constraints.tags import Rule, Tag, either, optional, sequence
from appliance.frontend.outputs.parsers.formats import HARMONY, ReasoningFormat
from appliance.frontend.outputs.parsers.message import Reading
from appliance.web.errors import invalid


def reply_rule(answer: Rule | None, reading: Reading, thinking_budget: int | None) -> Rule | None:
    """None if the reply needs no grammar."""
    thoughts = HARMONY if reading.has_channels else reading.thoughts
    may_think = thoughts is not None and reading.start != "after"
    toolset, heading = reading.toolset, thoughts.answer if thoughts and may_think else ""
    if toolset and toolset.is_required and answer and answer.field != "response_format":
        raise invalid(answer.field, "it cannot hold together with a tool_choice that forces a call")
    binds_calls = toolset and (
        answer
        or toolset.is_required
        or not toolset.is_parallel
        or any(tool.is_strict for tool in toolset.tools.values())
    )
    if not (answer or binds_calls or (may_think and thinking_budget is not None)):
        return None
    opening = thoughts.opening if thoughts and may_think else ""
    rule = answer or Rule("thinking_budget", tags.free_text(opening), is_free=True)
    tag, check = sequence(heading, rule.tag), rule.check
    if rule.tag["type"] == "triggered_tags":
        check = ReplyCheck(structures=Structures(rule.tag, rule.unenforced))
    if toolset and reading.calls and (binds_calls or heading):
        calls = calls_rule(toolset, reading.calls)
        if toolset.is_required:
            rule, tag, check = calls, calls.tag, calls.check
        else:
            if binds_calls and calls.check:
                check = replace(check or calls.check, tools=calls.check.tools)
            if not (answer or heading):
                tag = _text_and_calls(reading, calls.tag, opening)
            field = f"{answer.field} or tools" if answer else "tools"
            rule = replace(rule, field=field, unenforced=rule.unenforced | calls.unenforced)
            tag = either(calls.tag, tag)
    if thoughts and may_think:
        tag = sequence(_thought(thoughts, reading.start == "inside", thinking_budget), tag)
    return replace(rule, tag=tag, check=check and check.reading_as(reading))


def _text_and_calls(reading: Reading, calls: Tag, thought_opening: str) -> Tag:
    assert reading.calls
    spellings = reading.calls.spellings
    text = tags.free_text(thought_opening, *(s.trigger for s in spellings if not s.is_bare))
    if bare := [(s.opening + s.head(""))[0] for s in spellings if s.is_bare]:
        # Here only the first character tells a call from text.
        return sequence(tags.pattern(rf"[^\s<{re.escape(''.join(bare))}]"), text)
    return sequence(text, optional(calls))


def _thought(thoughts: ReasoningFormat, is_open: bool, budget: int | None) -> Tag:
    text = tags.free_text(thoughts.ended_by) | ({} if budget is None else {"max_tokens": budget})
    begin = "" if is_open else thoughts.opening
    thought = {"type": "tag", "begin": begin, "content": text, "end": thoughts.closing}
    whole = sequence(thought, "" if thoughts.answer else tags.pattern(r"\n{0,2}"))
    return whole if is_open else optional(whole)
