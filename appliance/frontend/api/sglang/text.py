"""Routes that work on text alone: the tokenizer and the parsers."""

from collections.abc import Mapping
from typing import Any, TypeVar

from fastapi import Request, Response
from msgspec.json import encode

from appliance.access.keys import Scope
from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.api.openai.tools import Tools, by_name
from appliance.frontend.context import Frontend
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import IdPrompts, Label, TextPrompts
from appliance.frontend.outputs.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from appliance.frontend.outputs.parsers.message import Reading, parse
from appliance.frontend.outputs.parsers.tools import Toolset
from appliance.web.errors import invalid
from appliance.web.routing import caller_of, needs, new_router

T = TypeVar("T")
router = new_router()
_INFERENCE = needs(Scope.INFERENCE)
_MAX_PARSED = 1 << 20  # Characters.


class TokenizeRequest(ChatRequest):
    """`prompt`, or the fields of a chat request."""

    synonyms = (*ChatRequest.synonyms, ("prompt", "content"))

    prompt: TextPrompts = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: IdPrompts
    skip_special_tokens: bool = True


class ParseCallsRequest(Body):
    text: str
    tools: Tools = []
    tool_call_parser: Label | None = None


class SeparateRequest(Body):
    text: str
    reasoning_parser: Label | None = None


@router.post("/tokenize", openapi_extra=_INFERENCE)
@router.post("/v1/tokenize", openapi_extra=_INFERENCE)
async def tokenize(body: TokenizeRequest, request: Request, frontend: Frontend) -> Response:
    media = await frontend.media.load(caller_of(request).tenant, body.attachments)

    def work() -> Response:
        given, limit = body.prompt, frontend.config.model.context_length
        if given is None:
            body.toolset()
            tokens = [
                frontend.jobs.fill(body.to_prompt(frontend.jobs, must_fit=False), media).tokens
            ]
        else:
            texts = given if isinstance(given, list) else [given]
            _check_count("prompt", len(texts), "texts", limits.MAX_PROMPTS)
            if not set(map(type, texts)) <= {str}:
                raise invalid("prompt", "give a string, or a list of those")
            encoder = frontend.jobs.encoder("prompt")
            encoder.check_characters("prompt", sum(map(len, texts)))
            tokens = encoder.encode(texts, body.add_special_tokens)
        if isinstance(given, list):
            return _json(tokens=tokens, count=[*map(len, tokens)], max_model_len=limit)
        return _json(tokens=tokens[0], count=len(tokens[0]), max_model_len=limit)

    is_slow = bool(media or body.tools)
    return await frontend.preparation.run(request, len(await request.body()), work, is_slow)


@router.post("/detokenize", openapi_extra=_INFERENCE)
@router.post("/v1/detokenize", openapi_extra=_INFERENCE)
async def detokenize(body: DetokenizeRequest, request: Request, frontend: Frontend) -> Response:
    def work() -> Response:
        given = body.tokens
        is_batch = isinstance(given, list) and bool(given) and isinstance(given[0], list)
        lists = given if is_batch else [given]
        _check_count("tokens", len(lists), "lists", limits.MAX_PROMPTS)
        if not all(isinstance(ids, list) for ids in lists):
            raise invalid("tokens", "give a list of token ids, or a list of those")
        encoder = frontend.jobs.encoder("tokens")
        _check_count("tokens", sum(map(len, lists)), "ids", encoder.max_tokens)
        for ids in lists:
            frontend.jobs.check_ids("tokens", ids)
        texts = encoder.decode(lists, body.skip_special_tokens)
        return _json(text=texts if is_batch else texts[0])

    return await frontend.preparation.run(request, len(await request.body()), work)


@router.post("/parse_function_call", openapi_extra=_INFERENCE)
async def parse_function_call(
    body: ParseCallsRequest, request: Request, frontend: Frontend
) -> Response:
    own = frontend.config.text.tool_format if frontend.config.text else None
    calls = _known("tool_call_parser", body.tool_call_parser or own, TOOL_FORMATS)

    def work() -> Response:
        tools = by_name(body.tools)
        reading = Reading(calls=calls, toolset=Toolset(tools), streams_arguments=False)
        message, names = parse(_bounded(body.text), reading), [*tools]
        listed = [
            {"tool_index": names.index(name), "name": name, "parameters": arguments}
            for name, arguments in message.calls
        ]
        return _json(normal_text=message.text, calls=listed)

    is_slow = bool(body.tools)
    return await frontend.preparation.run(request, len(await request.body()), work, is_slow)


@router.post("/separate_reasoning", openapi_extra=_INFERENCE)
async def separate_reasoning(
    body: SeparateRequest, request: Request, frontend: Frontend
) -> Response:
    own = frontend.config.text.reasoning_format if frontend.config.text else None
    thoughts = _known("reasoning_parser", body.reasoning_parser or own, REASONING_FORMATS)
    reading = Reading(thoughts, "inside" if thoughts.starts_inside else "before")
    message = await frontend.preparation.run(
        request, len(await request.body()), lambda: parse(_bounded(body.text), reading)
    )
    return _json(reasoning_text=message.thought, text=message.text)


def _known(field: str, name: str | None, formats: Mapping[str, T]) -> T:
    if name is None or name not in formats:
        raise invalid(field, f"choose from {', '.join(sorted(formats))}")
    return formats[name]


def _bounded(text: str) -> str:
    _check_count("text", len(text), "characters", _MAX_PARSED)
    return text


def _check_count(field: str, count: int, what: str, limit: int) -> None:
    if count > limit:
        raise invalid(field, f"{count:,} {what}, but the limit is {limit:,}")


def _json(**fields: Any) -> Response:
    return Response(encode(fields), media_type="application/json")
