"""/parse_function_call and /separate_reasoning: the output parsers, on text that a caller sends."""

from collections.abc import Mapping
from typing import TypeVar

from fastapi import Request, Response

from appliance.access.keys import Scope
from appliance.frontend.api.openai.tools import Tools, tools_by_name
from appliance.frontend.api.sglang.tokenize import check_count, json_response
from appliance.frontend.context import Frontend
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import Label
from appliance.frontend.outputs.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from appliance.frontend.outputs.parsers.message import ParserConfig, parse
from appliance.frontend.outputs.parsers.tools import Toolset
from appliance.web.errors import invalid
from appliance.web.routing import needs, new_router

T = TypeVar("T")

router = new_router()
_INFERENCE = needs(Scope.INFERENCE)
_MAX_PARSED = 1 << 20  # Characters.


class ParseCallsRequest(Body):
    """A model's output in which to find tool calls. The parser is by default the server's."""

    text: str
    tools: Tools = []
    tool_call_parser: Label | None = None


class SeparateRequest(Body):
    """A model's output to split into reasoning and answer."""

    text: str
    reasoning_parser: Label | None = None


@router.post("/parse_function_call", openapi_extra=_INFERENCE)
async def parse_function_call(
    body: ParseCallsRequest, request: Request, frontend: Frontend
) -> Response:
    default = frontend.config.text.tool_format if frontend.config.text else None
    tool_format = _format_named("tool_call_parser", body.tool_call_parser or default, TOOL_FORMATS)

    def respond() -> Response:
        tools = tools_by_name(body.tools)
        config = ParserConfig(
            tool_format=tool_format, toolset=Toolset(tools), streams_arguments=False
        )
        message = parse(_bounded(body.text), config)
        names = [*tools]
        calls = [
            {"tool_index": names.index(name), "name": name, "parameters": arguments}
            for name, arguments in message.calls
        ]
        return json_response(normal_text=message.text, calls=calls)

    is_slow = bool(body.tools)
    return await frontend.preprocessing.run(request, len(await request.body()), respond, is_slow)


@router.post("/separate_reasoning", openapi_extra=_INFERENCE)
async def separate_reasoning(
    body: SeparateRequest, request: Request, frontend: Frontend
) -> Response:
    default = frontend.config.text.reasoning_format if frontend.config.text else None
    name = body.reasoning_parser or default
    reasoning_format = _format_named("reasoning_parser", name, REASONING_FORMATS)
    config = ParserConfig(
        reasoning_format=reasoning_format,
        start="inside" if reasoning_format.starts_inside else "before",
    )
    message = await frontend.preprocessing.run(
        request, len(await request.body()), lambda: parse(_bounded(body.text), config)
    )
    return json_response(reasoning_text=message.reasoning, text=message.text)


def _format_named(field: str, name: str | None, formats: Mapping[str, T]) -> T:
    if name is None or name not in formats:
        raise invalid(field, f"choose from {', '.join(sorted(formats))}")
    return formats[name]


def _bounded(text: str) -> str:
    check_count("text", len(text), "characters", _MAX_PARSED)
    return text
