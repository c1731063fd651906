"""Finds the format of a chat template's tool calls, by reading back a call that it has written."""

from contextlib import suppress

from pydantic_core import from_json

from appliance.frontend.inputs.template_traits import Message, Render
from appliance.frontend.outputs.parsers.formats import TOOL_FORMATS
from appliance.frontend.outputs.parsers.message import ParserConfig, parse
from appliance.frontend.outputs.parsers.tools import Tool, Toolset

_QUESTION = "Zq7question"
_RESULT = "Zq7result"
_ARGUMENTS = {"city": "Oslo"}
_TOOL = Tool("zq7_tool", {"type": "object", "properties": {"city": {"type": "string"}}})
_MAX_LEAD = 300  # The characters of a call before its tool's name.


def written_call(render: Render, *, with_tools: bool) -> str:
    """The template's text around a trial call. It is empty if the call does not show."""
    function = {"name": _TOOL.name, "arguments": _ARGUMENTS}
    call = {"id": "a" * 9, "type": "function", "function": function}
    messages: list[Message] = [
        {"role": "user", "content": _QUESTION},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": _RESULT, "tool_call_id": call["id"]},
    ]
    offered = {"name": _TOOL.name, "description": "Looks", "parameters": _TOOL.parameters}
    variables = {"tools": [{"type": "function", "function": offered}]} if with_tools else {}
    text = render(messages, variables).rpartition(_QUESTION)[2].partition(_RESULT)[0]
    return text if _TOOL.name in text and _ARGUMENTS["city"] in text else ""


def format_that_reads(written: str, likeliest: str | None) -> str | None:
    """The name of a format whose parser finds the trial call in `written_call`'s text."""
    names = {tool_format: name for name, tool_format in reversed([*TOOL_FORMATS.items()])}
    candidates = [*filter(None, [likeliest]), *reversed(names.values())]
    return next((name for name in candidates if _reads(name, written)), None)


def _reads(name: str, written: str) -> bool:
    """Some formats count only at a reply's start, and where that is we do not know."""
    config = ParserConfig(tool_format=TOOL_FORMATS[name], toolset=Toolset({_TOOL.name: _TOOL}))
    name_start = written.index(_TOOL.name)
    for start in range(max(name_start - _MAX_LEAD, 0), name_start):
        if written[start] in "<[{] ":
            with suppress(ValueError):
                calls = parse(written[start:], config).calls
                if [from_json(arguments) for _, arguments in calls] == [_ARGUMENTS]:
                    return True
    return False
