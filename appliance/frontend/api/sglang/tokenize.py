"""/tokenize and /detokenize."""

from typing import Any

from fastapi import Request, Response
from msgspec.json import encode

from appliance.access.keys import Scope
from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.context import NamedFrontend
from appliance.frontend.inputs import limits
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.fields import IdPrompts, Label, TextPrompts
from appliance.frontend.inputs.prompts import PromptProcessor
from appliance.web.errors import invalid
from appliance.web.routing import caller_of, needs, new_router

router = new_router()
_INFERENCE = needs(Scope.INFERENCE)


class TokenizeRequest(ChatRequest):
    """What to tokenize: `prompt`, or the fields of a chat request."""

    synonyms = (*ChatRequest.synonyms, ("prompt", "content"))

    prompt: TextPrompts = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    """A list of token ids to decode, or a list of those."""

    model: Label = "default"
    tokens: IdPrompts
    skip_special_tokens: bool = True


@router.post("/tokenize", openapi_extra=_INFERENCE)
@router.post("/v1/tokenize", openapi_extra=_INFERENCE)
async def tokenize(body: TokenizeRequest, request: Request, frontend: NamedFrontend) -> Response:
    frontend.models.check_known(caller_of(request), body.model)
    media = await frontend.media.load(caller_of(request).tenant, body.media_inputs)

    def respond() -> Response:
        if body.prompt is None:
            body.toolset()  # Raises if the tools are invalid.
            prompt = body.to_prompt(frontend.prompts, must_fit=False)
            lists = [frontend.prompts.expand_media(prompt, media).tokens]
        else:
            lists = _encode_texts(body, frontend.prompts)
        limit = frontend.config.model.context_length
        if body.truncate_prompt_tokens is not None:
            bos_id = None if body.prompt is None else frontend.prompts.bos_id
            max_length = frontend.service.info.max_request_tokens
            lists = [body.truncated(ids, max_length, bos_id) for ids in lists]
        columns: dict[str, list[Any]] = {"tokens": lists, "count": [*map(len, lists)]}
        if body.return_token_strs:
            columns["token_strs"] = [*map(frontend.prompts.encoder("prompt").pieces_of, lists)]
        is_batch = isinstance(body.prompt, list)
        fields = {name: column if is_batch else column[0] for name, column in columns.items()}
        return json_response(**{"token_strs": None} | fields, max_model_len=limit)

    is_slow = bool(media or body.tools)
    return await frontend.preprocessing.run(request, len(await request.body()), respond, is_slow)


@router.post("/detokenize", openapi_extra=_INFERENCE)
@router.post("/v1/detokenize", openapi_extra=_INFERENCE)
async def detokenize(
    body: DetokenizeRequest, request: Request, frontend: NamedFrontend
) -> Response:
    frontend.models.check_known(caller_of(request), body.model)

    def respond() -> Response:
        given = body.tokens
        is_batch = isinstance(given, list) and bool(given) and isinstance(given[0], list)
        lists = given if is_batch else [given]
        check_count("tokens", len(lists), "lists", limits.MAX_PROMPTS)
        if not all(isinstance(ids, list) for ids in lists):
            raise invalid("tokens", "give a list of token ids, or a list of those")
        encoder = frontend.prompts.encoder("tokens")
        check_count("tokens", sum(map(len, lists)), "ids", encoder.max_tokens)
        for ids in lists:
            frontend.prompts.check_ids("tokens", ids)
        texts = encoder.decode(lists, body.skip_special_tokens)
        text = texts if is_batch else texts[0]
        return json_response(text=text, prompt=text)  # SGLang's name, and vLLM's.

    return await frontend.preprocessing.run(request, len(await request.body()), respond)


def _encode_texts(body: TokenizeRequest, prompts: PromptProcessor) -> list[list[int]]:
    texts = body.prompt if isinstance(body.prompt, list) else [body.prompt]
    check_count("prompt", len(texts), "texts", limits.MAX_PROMPTS)
    if not all(isinstance(text, str) for text in texts):
        raise invalid("prompt", "give a string, or a list of those")
    encoder = prompts.encoder("prompt")
    encoder.check_characters("prompt", sum(map(len, texts)))
    return encoder.encode(texts, body.add_special_tokens)


def check_count(field: str, count: int, what: str, limit: int) -> None:
    if count > limit:
        raise invalid(field, f"{count:,} {what}, but the limit is {limit:,}")


def json_response(**fields: Any) -> Response:
    """A response that is encoded at once, and so in the thread that makes it."""
    return Response(encode(fields), media_type="application/json")
