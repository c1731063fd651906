"""/v1/responses"""

import dataclasses
import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated, Any, Literal

from fastapi import Depends, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from msgspec.json import decode

from appliance.access.keys import Scope
from appliance.frontend.admin_proxy import checked_id
from appliance.frontend.api.openai.chat import prepare_chat, prompt_tokens
from appliance.frontend.api.openai.chat_request import ChatRequest
from appliance.frontend.api.responses.background import BackgroundRun
from appliance.frontend.api.responses.events import ResponseEvents
from appliance.frontend.api.responses.items import Item, with_ids
from appliance.frontend.api.responses.records import ResponseRecord
from appliance.frontend.api.responses.request import ResponsesRequest
from appliance.frontend.context import Frontend
from appliance.frontend.inputs.field_names import rename_error_fields
from appliance.frontend.inputs.thread_pools import JSON_BYTES
from appliance.frontend.outputs.response import GenerationResponse
from appliance.web.errors import ApiError, invalid
from appliance.web.routing import caller_of, needs, new_router

router = new_router("/v1/responses")
_INFERENCE = needs(Scope.INFERENCE)
_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
_ITEM_BYTES = 512  # What storing an item costs, besides its content.


async def _record(response_id: str, request: Request, frontend: Frontend) -> ResponseRecord:
    return ResponseRecord(frontend.responses, request, checked_id("response", response_id))


async def _until_sent() -> AsyncIterator[AsyncExitStack]:
    async with AsyncExitStack() as stack:
        yield stack


Stored = Annotated[ResponseRecord, Depends(_record)]
UntilSent = Annotated[AsyncExitStack, Depends(_until_sent)]


@router.post("", openapi_extra=_INFERENCE)
async def create_response(
    body: ResponsesRequest, request: Request, frontend: Frontend, until_sent: UntilSent
) -> Response:
    if body.background and not body.store:
        raise invalid("background", "it needs `store: true`")
    items, name = await _items(body, request, frontend), f"resp_{secrets.token_hex(16)}"
    record = ResponseRecord(frontend.responses, request, name)
    if body.store:
        size = len(await request.body()) + _ITEM_BYTES * len(body.input)
        await until_sent.enter_async_context(frontend.responses.reserve(request, size))
        record.set_input(items)
    with rename_error_fields(_NAMES):
        chat = await _as_chat(body, items, request, frontend)
        call = await prepare_chat(
            chat, request, frontend, name, has_history=len(items) > len(body.input)
        )
    if body.stream or body.background:
        call = dataclasses.replace(call, stream_interval=frontend.config.requests.stream_interval)

    async def save(response: dict[str, Any]) -> bool:
        if body.background:
            return await run.save_last(response)
        is_kept = body.store and not call.jobs[0].is_prefill_only  # Nobody learns that half's id.
        return is_kept and await record.finish(response)

    model = body.model if "model" in body.model_fields_set else call.jobs[0].model
    events = ResponseEvents(body.echo() | {"id": name, "model": model}, save)
    response = GenerationResponse(frontend.service, call, events)
    if not body.background:
        return response
    run, queued = BackgroundRun(events, record), events.response("queued")
    await run.start(response, request.scope)
    frontend.runs.add(name, run)
    return await _followed(frontend, name, 0) if body.stream else JSONResponse(queued)


@router.post("/input_tokens", openapi_extra=_INFERENCE)
async def count_input_tokens(
    body: ResponsesRequest, request: Request, frontend: Frontend
) -> dict[str, Any]:
    frontend.models.choose(caller_of(request), body.model)
    items = await _items(body, request, frontend)
    with rename_error_fields(_NAMES):
        chat = await _as_chat(body, items, request, frontend)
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
    return await _followed(frontend, response["id"], starting_after + 1)


@router.delete("/{response_id}", openapi_extra=_INFERENCE)
async def delete_response(response_id: str, record: Stored, frontend: Frontend) -> dict[str, Any]:
    await record.delete()
    await frontend.runs.cancel(response_id, forget=True)
    await frontend.responses.discard_spooled(
        response_id
    )  # A run that was stopped has saved its end.
    return {"id": response_id, "object": "response.deleted", "deleted": True}


@router.post("/{response_id}/cancel", openapi_extra=_INFERENCE)
async def cancel_response(record: Stored, frontend: Frontend) -> dict[str, Any]:
    response, _ = await record.load()
    if not response["background"]:
        raise invalid("response_id", "only a response in the background can be cancelled")
    await record.cancel()
    await frontend.runs.cancel(response["id"])
    return (await record.load())[0]


@router.get("/{response_id}/input_items", openapi_extra=_INFERENCE)
async def input_items(
    record: Stored,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> dict[str, Any]:
    items = (await record.load(with_items=True))[1][:: 1 if order == "asc" else -1]
    names = [None, *(item["id"] for item in items)]
    if after not in names:
        raise invalid("after", "no input item has this id")
    rest = items[len(names) - 1 - names[::-1].index(after) :]
    data, ends = rest[:limit], [item["id"] for item in rest[:limit]] or [None]
    more = len(rest) > limit
    return {
        "object": "list",
        "data": data,
        "first_id": ends[0],
        "last_id": ends[-1],
        "has_more": more,
    }


async def _poll(record: ResponseRecord, frontend: Frontend) -> dict[str, Any]:
    """A response that runs here can be read without admin, and has not failed."""
    try:
        response, _ = await record.load()
    except ApiError as error:
        running = error.status >= 500 and await frontend.runs.progress(record.name, record.tenant)
        if not running:
            raise
        return dict(decode(running))
    if response["status"] == "failed" and response["usage"] is None:  # It was judged by silence.
        running = await frontend.runs.progress(record.name, record.tenant)
        return dict(decode(running)) if running else (await record.load())[0]
    return response


async def _as_chat(
    body: ResponsesRequest, items: list[Item], request: Request, frontend: Frontend
) -> ChatRequest:
    has_history = len(items) > len(body.input)
    return await frontend.body_reader.validate(
        request, ChatRequest, lambda: body.as_chat(items), is_slow=has_history
    )


async def _items(body: ResponsesRequest, request: Request, frontend: Frontend) -> list[Item]:
    history = await _history(body.previous_response_id, request, frontend)

    def work() -> list[Item]:
        return with_ids([*history, *(given.item() for given in body.input)])

    size = len(await request.body()) // JSON_BYTES
    return await frontend.preprocessing.run(request, size, work, is_slow=bool(history))


async def _history(name: str | None, request: Request, frontend: Frontend) -> list[Item]:
    if name is None:
        return []
    try:
        earlier, items = await (await _record(name, request, frontend)).load(with_items=True)
    except ApiError as error:
        error.param = "previous_response_id"
        error.message = f"{error.param}: {error.message}"
        raise
    if earlier["status"] in ("queued", "in_progress"):
        raise invalid("previous_response_id", "that response has not finished")
    return [*items, *earlier["output"]]


async def _followed(frontend: Frontend, name: str, start: int) -> Response:
    if not (events := await frontend.runs.follow(name, start)):
        raise invalid("stream", "only a recent response that ran here in the background has events")
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")
