"""/parse_function_call and /separate_reasoning: the output parsers, on text that a caller sends."""

from collections.abc import Mapping
from typing import TypeVar

from fastapi import Request, Response

from appliance.access.keys import Scope
from appliance.frontend.api.openai.tools import Tools, by_name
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
    text: str
    tools: Tools = []
    tool_call_parser: Label | None = None


class SeparateRequest(Body):
    text: str
    reasoning_parser: Label | None = None


@router.post("/parse_function_call", openapi_extra=_INFERENCE)
async def parse_function_call(
    body: ParseCallsRequest, request: Request, frontend: Frontend
) -> Response:
    own = frontend.config.text.tool_format if frontend.config.text else None
    calls = _known("tool_call_parser", body.tool_call_parser or own, TOOL_FORMATS)

    def work() -> Response:
        tools = by_name(body.tools)
        parser_config = ParserConfig(
            tool_format=calls, toolset=Toolset(tools), streams_arguments=False
        )
        message, names = parse(_bounded(body.text), parser_config), [*tools]
        listed = [
            {"tool_index": names.index(name), "name": name, "parameters": arguments}
            for name, arguments in message.calls
        ]
        return json_response(normal_text=message.text, calls=listed)

    is_slow = bool(body.tools)
    return await frontend.preprocessing.run(request, len(await request.body()), work, is_slow)


@router.post("/separate_reasoning", openapi_extra=_INFERENCE)
async def separate_reasoning(
    body: SeparateRequest, request: Request, frontend: Frontend
) -> Response:
    own = frontend.config.text.reasoning_format if frontend.config.text else None
    reasoning_format = _known("reasoning_parser", body.reasoning_parser or own, REASONING_FORMATS)
    parser_config = ParserConfig(
        reasoning_format, "inside" if reasoning_format.starts_inside else "before"
    )
    message = await frontend.preprocessing.run(
        request, len(await request.body()), lambda: parse(_bounded(body.text), parser_config)
    )
    return json_response(reasoning_text=message.reasoning, text=message.text)


def _known(field: str, name: str | None, formats: Mapping[str, T]) -> T:
    if name is None or name not in formats:
        raise invalid(field, f"choose from {', '.join(sorted(formats))}")
    return formats[name]


def _bounded(text: str) -> str:
    check_count("text", len(text), "characters", _MAX_PARSED)
    return text
