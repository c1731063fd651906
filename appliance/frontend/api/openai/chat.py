"""/v1/chat/completions, and the preparation of a chat request for any API."""

from fastapi import Request, Response

from appliance.access.keys import Scope
from appliance.frontend.api.openai.chat_renderer import ChatRenderer
from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.api.openai.chat_storage import (
    StoringChatRenderer,
    new_completion_id,
    reserve_input,
)
from appliance.frontend.api.openai.common import Envelope
from appliance.frontend.api.openai.truncation import tokens_for_reply, truncate_history
from appliance.frontend.context import FrontendContext, NamedFrontend
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.inputs.job import Job
from appliance.frontend.inputs.media.processors.base import ProcessedMedia
from appliance.frontend.inputs.sessions import SessionTurn
from appliance.frontend.model_selection import SelectedModel
from appliance.frontend.outputs.response import GenerationResponse
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of, needs, new_router

router = new_router()


@router.post("/v1/chat/completions", openapi_extra=needs(Scope.INFERENCE))
async def chat_completions(
    body: ChatRequest, request: Request, frontend: NamedFrontend
) -> Response:
    if body.store:
        return await _stored_completion(body, request, frontend)
    call = await prepare_chat(body, request, frontend, f"chatcmpl-{exchange_of(request.scope).id}")
    envelope = Envelope(body, call.jobs[0].model, call.name)
    renderer = ChatRenderer(body, envelope, frontend.prompts)
    return GenerationResponse(frontend.service, call, renderer)


async def _stored_completion(
    body: ChatRequest, request: Request, frontend: FrontendContext
) -> Response:
    stored_input = await reserve_input(body, request, frontend)
    completion_id = new_completion_id()
    call = await prepare_chat(body, request, frontend, completion_id)
    envelope = Envelope(body, call.jobs[0].model, completion_id)
    if call.jobs[0].is_prefill_only:  # The decode worker stores it.
        renderer = ChatRenderer(body, envelope, frontend.prompts)
    else:
        renderer = StoringChatRenderer(body, envelope, stored_input, request, frontend)
    return GenerationResponse(frontend.service, call, renderer)


async def prepare_chat(
    body: ChatRequest,
    request: Request,
    frontend: FrontendContext,
    default_name: str,
    has_history: bool = False,
) -> ApiCall:
    """Loads a chat's media, renders and tokenizes it, and returns the call that is ready to run.

    With `has_history`, the conversation is longer than the request's body.
    """
    caller = caller_of(request)
    exchange = exchange_of(request.scope)
    model = frontend.models.choose(caller, body.model, body.lora_path)
    turn = await frontend.sessions.next_turn(caller.tenant, body.session_params)
    media = await frontend.media.load(caller.tenant, body.media_inputs)
    jobs, num_dropped = await frontend.preprocessing.run(
        request,
        len(await request.body()),
        lambda: _build_jobs(body, model, turn, media, frontend),
        is_slow=body.is_slow_to_prepare or bool(body.tools) or has_history or bool(media),
    )
    if num_dropped:
        exchange.reply_headers["x-truncated-messages"] = str(num_dropped)
    return ApiCall(
        caller=caller,
        exchange=exchange,
        jobs=frontend.job_router.route(jobs, body, exchange),
        stream_interval=frontend.config.requests.stream_interval if body.stream else None,
        name=body.rid or default_name,
    )


async def prompt_tokens(
    body: ChatRequest, frontend: FrontendContext, request: Request
) -> list[int]:
    """The token ids of a chat's prompt, even if they would not fit the context."""
    media = await frontend.media.load(caller_of(request).tenant, body.media_inputs)

    def tokenize() -> list[int]:
        prompt = body.to_prompt(frontend.prompts, must_fit=False)
        return frontend.prompts.expand_media(prompt, media).tokens

    return await frontend.preprocessing.run(request, 0, tokenize, is_slow=True)


def _build_jobs(
    body: ChatRequest,
    model: SelectedModel,
    turn: SessionTurn | None,
    media: list[ProcessedMedia],
    frontend: FrontendContext,
) -> tuple[list[Job], int]:
    """The request's one job, and how many messages were dropped to make it fit."""
    toolset = body.toolset()
    max_length = frontend.service.info.max_request_tokens
    auto_truncate = frontend.config.requests.auto_truncate
    num_dropped = 0
    if body.truncate_prompt_tokens is not None:
        if media:
            raise invalid("truncate_prompt_tokens", 'it could cut media: use `truncation: "auto"`')
        prompt = body.to_prompt(frontend.prompts, must_fit=False)
        prompt = prompt._replace(value=body.truncated(prompt.value, max_length))
    elif (auto_truncate or body.truncation == "auto") and body.input_ids is None:
        budget = max_length - tokens_for_reply(body.output_limit.value, max_length)
        if turn:
            budget -= len(turn.history)
        prompt, media, num_dropped = truncate_history(body, media, budget, frontend.prompts)
    else:
        prompt = body.to_prompt(frontend.prompts)
    parser_config = frontend.prompts.chat_builder("messages").parser_config(
        prompt.value,
        continued_text=body.continued_text,
        toolset=toolset,
        separates_reasoning=body.separate_reasoning or not body.shows_reasoning,
        is_constrained=body.is_fully_constrained,
    )
    spec = body.job_spec(
        model,
        prompt,
        turn,
        logprob_options=body.reply_logprobs(frontend.prompts).options(echoes_prompt=False),
        parser_config=parser_config,
        media=media,
        may_truncate=False,
        may_shorten_output=True,  # Agents send a fixed limit, whatever the context is.
    )
    return frontend.jobs.build([spec], max_length), num_dropped
