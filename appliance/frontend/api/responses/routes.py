"""/v1/responses: creating, reading, cancelling and deleting responses."""

import dataclasses
import secrets
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Depends, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from msgspec.json import decode

from appliance.access.keys import Scope
from appliance.frontend.admin_proxy import checked_id
from appliance.frontend.api.openai.chat import prepare_chat, prompt_tokens
from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.api.openai.paging import list_page
from appliance.frontend.api.responses.background import BackgroundRun
from appliance.frontend.api.responses.events import ResponseRenderer
from appliance.frontend.api.responses.items import REFERENCE, Item, with_ids
from appliance.frontend.api.responses.records import ResponseRecord
from appliance.frontend.api.responses.references import load_referenced
from appliance.frontend.api.responses.request import ResponsesRequest
from appliance.frontend.api.responses.store import ITEM_BYTES
from appliance.frontend.api.responses.tools import OfferedTool, offered_tools
from appliance.frontend.context import Frontend, NamedFrontend
from appliance.frontend.inputs.field_names import rename_error_fields
from appliance.frontend.inputs.thread_pools import JSON_BYTES_PER_COST
from appliance.frontend.outputs.response import GenerationResponse
from appliance.web.errors import ApiError, invalid
from appliance.web.routing import caller_of, needs, new_router

router = new_router("/v1/responses")
_INFERENCE = needs(Scope.INFERENCE)
_FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
}


class _Conversation(NamedTuple):
    """The items of any earlier responses and then the body's, and all tools that they offer."""

    items: list[Item]
    tools: list[OfferedTool]
    has_history: bool  # Whether it is larger than the request's body.


async def _record(response_id: str, request: Request, frontend: Frontend) -> ResponseRecord:
    return ResponseRecord(frontend.responses, request, checked_id("response", response_id))


Stored = Annotated[ResponseRecord, Depends(_record)]


@router.post("", openapi_extra=_INFERENCE)
async def create_response(
    body: ResponsesRequest, request: Request, frontend: NamedFrontend
) -> Response:
    if body.background and not body.store:
        raise invalid("background", "it needs `store: true`")
    conversation = await _conversation(body, request, frontend)
    response_id = f"resp_{secrets.token_hex(16)}"
    record = ResponseRecord(frontend.responses, request, response_id)
    if body.store:
        num_bytes = len(await request.body()) + ITEM_BYTES * len(body.input)
        await frontend.responses.reserve(request, num_bytes)
        record.set_input(conversation.items)
    with rename_error_fields(_FIELD_NAMES):
        chat = await _as_chat(body, conversation, request, frontend)
        call = await prepare_chat(chat, request, frontend, response_id, conversation.has_history)
    if body.stream or body.background:
        call = dataclasses.replace(call, stream_interval=frontend.config.requests.stream_interval)

    async def save(response: dict[str, Any]) -> bool:
        if body.background:
            return await run.save_final(response)
        if not body.store or call.jobs[0].is_prefill_only:  # Nobody learns a prefill worker's id.
            return False
        return await record.finish(response)

    model = body.model if "model" in body.model_fields_set else call.jobs[0].model
    fields = body.echoed_fields() | {"id": response_id, "model": model}
    logprobs = chat.reply_logprobs(frontend.prompts)
    renderer = ResponseRenderer(fields, conversation.tools, logprobs, save)
    response = GenerationResponse(frontend.service, call, renderer)
    if not body.background:
        return response
    queued = renderer.response("queued")
    run = BackgroundRun(renderer, record)
    await run.start(response, request.scope)
    frontend.background_runs.add(response_id, run)
    return await _event_stream(frontend, response_id, 0) if body.stream else JSONResponse(queued)


@router.post("/input_tokens", openapi_extra=_INFERENCE)
async def count_input_tokens(
    body: ResponsesRequest, request: Request, frontend: NamedFrontend
) -> dict[str, Any]:
    frontend.models.choose(caller_of(request), body.model)
    conversation = await _conversation(body, request, frontend)
    with rename_error_fields(_FIELD_NAMES):
        chat = await _as_chat(body, conversation, request, frontend)
        prompt = await prompt_tokens(chat, frontend, request)
    return {"object": "response.input_tokens", "input_tokens": len(prompt)}


@router.get("/{response_id}", openapi_extra=_INFERENCE)
async def get_response(
    record: Stored,
    frontend: Frontend,
    stream: bool = False,
    starting_after: Annotated[int, Query(ge=-1, lt=2**31)] = -1,
) -> Response:
    response = await _poll(record, frontend)
    if not stream:
        return JSONResponse(response)
    return await _event_stream(frontend, response["id"], starting_after + 1)


@router.delete("/{response_id}", openapi_extra=_INFERENCE)
async def delete_response(response_id: str, record: Stored, frontend: Frontend) -> dict[str, Any]:
    await record.delete()
    await frontend.background_runs.cancel(response_id, forget=True)
    # A run that was stopped just now has saved its end.
    await frontend.responses.discard_spooled(response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


@router.post("/{response_id}/cancel", openapi_extra=_INFERENCE)
async def cancel_response(record: Stored, frontend: Frontend) -> dict[str, Any]:
    response, _ = await record.load()
    if not response["background"]:
        raise invalid("response_id", "only a response in the background can be cancelled")
    await record.cancel()
    await frontend.background_runs.cancel(response["id"])
    response, _ = await record.load()
    return response


@router.get("/{response_id}/input_items", openapi_extra=_INFERENCE)
async def input_items(
    record: Stored,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> dict[str, Any]:
    _, items = await record.load(with_items=True)
    return list_page(items, after, limit, order)


async def _poll(record: ResponseRecord, frontend: Frontend) -> dict[str, Any]:
    """The stored response; or a live run's own, if admin is down or takes that run for dead."""
    try:
        response, _ = await record.load()
    except ApiError as error:
        if error.status < 500:
            raise
        running = await frontend.background_runs.progress(record.id, record.tenant)
        if not running:
            raise
        return dict(decode(running))
    if response["status"] == "failed" and response["usage"] is None:  # It has only been silent.
        running = await frontend.background_runs.progress(record.id, record.tenant)
        if running:
            return dict(decode(running))
        response, _ = await record.load()  # It may have ended meanwhile.
    return response


async def _as_chat(
    body: ResponsesRequest, conversation: _Conversation, request: Request, frontend: Frontend
) -> ChatRequest:
    items, tools, has_history = conversation
    return await frontend.body_reader.validate(
        request, ChatRequest, lambda: body.as_chat(items, tools), is_slow=has_history
    )


async def _conversation(
    body: ResponsesRequest, request: Request, frontend: Frontend
) -> _Conversation:
    history = await _history(body.previous_response_id, request, frontend)
    referenced = await load_referenced(body.referenced_ids, frontend.responses, request)
    has_history = bool(history or referenced)

    def collect() -> _Conversation:
        given = (each.item() for each in body.input)
        own = (referenced[item["id"]] if item["type"] == REFERENCE else item for item in given)
        items = with_ids([*history, *own])
        return _Conversation(items, offered_tools(body.tools, items), has_history)

    cost = len(await request.body()) // JSON_BYTES_PER_COST
    return await frontend.preprocessing.run(request, cost, collect, is_slow=has_history)


async def _history(response_id: str | None, request: Request, frontend: Frontend) -> list[Item]:
    if response_id is None:
        return []
    try:
        record = await _record(response_id, request, frontend)
        earlier, items = await record.load(with_items=True)
    except ApiError as error:
        error.param = "previous_response_id"
        error.message = f"{error.param}: {error.message}"
        raise
    if earlier["status"] in ("queued", "in_progress"):
        raise invalid("previous_response_id", "that response has not finished")
    return [*items, *earlier["output"]]


async def _event_stream(frontend: Frontend, response_id: str, start: int) -> Response:
    events = await frontend.background_runs.follow(response_id, start)
    if not events:
        raise invalid("stream", "only a recent response that ran here in the background has events")
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")
