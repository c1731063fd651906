"""Routes that work on text alone: the tokenizer and the parsers."""

from typing import Any

from fastapi import Request, Response
from msgspec.json import encode

from appliance.access.keys import Scope
from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.context import Frontend
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import IdPrompts, TextPrompts
from appliance.web.errors import invalid
from appliance.web.routing import caller_of, needs, new_router

router = new_router()
_INFERENCE = needs(Scope.INFERENCE)


class TokenizeRequest(ChatRequest):
    """`prompt`, or the fields of a chat request."""

    synonyms = (*ChatRequest.synonyms, ("prompt", "content"))

    prompt: TextPrompts = None
    add_special_tokens: bool = True


class DetokenizeRequest(Body):
    tokens: IdPrompts
    skip_special_tokens: bool = True


@router.post("/tokenize", openapi_extra=_INFERENCE)
@router.post("/v1/tokenize", openapi_extra=_INFERENCE)
async def tokenize(body: TokenizeRequest, request: Request, frontend: Frontend) -> Response:
    media = await frontend.media.load(caller_of(request).tenant, body.media_inputs)

    def work() -> Response:
        given, limit = body.prompt, frontend.config.model.context_length
        if given is None:
            body.toolset()
            tokens = [
                frontend.jobs.fill(body.to_prompt(frontend.jobs, must_fit=False), media).tokens
            ]
        else:
            texts = given if isinstance(given, list) else [given]
            check_count("prompt", len(texts), "texts", limits.MAX_PROMPTS)
            if not set(map(type, texts)) <= {str}:
                raise invalid("prompt", "give a string, or a list of those")
            encoder = frontend.jobs.encoder("prompt")
            encoder.check_characters("prompt", sum(map(len, texts)))
            tokens = encoder.encode(texts, body.add_special_tokens)
        if isinstance(given, list):
            return json_response(tokens=tokens, count=[*map(len, tokens)], max_model_len=limit)
        return json_response(tokens=tokens[0], count=len(tokens[0]), max_model_len=limit)

    is_slow = bool(media or body.tools)
    return await frontend.preprocessing.run(request, len(await request.body()), work, is_slow)


@router.post("/detokenize", openapi_extra=_INFERENCE)
@router.post("/v1/detokenize", openapi_extra=_INFERENCE)
async def detokenize(body: DetokenizeRequest, request: Request, frontend: Frontend) -> Response:
    def work() -> Response:
        given = body.tokens
        is_batch = isinstance(given, list) and bool(given) and isinstance(given[0], list)
        lists = given if is_batch else [given]
        check_count("tokens", len(lists), "lists", limits.MAX_PROMPTS)
        if not all(isinstance(ids, list) for ids in lists):
            raise invalid("tokens", "give a list of token ids, or a list of those")
        encoder = frontend.jobs.encoder("tokens")
        check_count("tokens", sum(map(len, lists)), "ids", encoder.max_tokens)
        for ids in lists:
            frontend.jobs.check_ids("tokens", ids)
        texts = encoder.decode(lists, body.skip_special_tokens)
        return json_response(text=texts if is_batch else texts[0])

    return await frontend.preprocessing.run(request, len(await request.body()), work)


def check_count(field: str, count: int, what: str, limit: int) -> None:
    if count > limit:
        raise invalid(field, f"{count:,} {what}, but the limit is {limit:,}")


def json_response(**fields: Any) -> Response:
    return Response(encode(fields), media_type="application/json")
