"""Listing, reading, exporting, labelling and deleting stored chat completions."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Annotated, Any, Literal

from fastapi import Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from msgspec.json import decode, encode
from pydantic import TypeAdapter, ValidationError

from appliance.access.keys import Scope
from appliance.frontend.admin_proxy import checked_id
from appliance.frontend.api.openai.paging import list_page
from appliance.frontend.context import Frontend
from appliance.frontend.inputs.body import Body
from appliance.frontend.inputs.thread_pools import JSON_BYTES_PER_COST
from appliance.protocol.responses import COMPLETION, CompletionQuery
from appliance.web.errors import invalid
from appliance.web.exchange import exchange_of
from appliance.web.fields import Metadata, Text
from appliance.web.routing import needs, new_router

router = new_router("/v1/chat/completions")
_INFERENCE = needs(Scope.INFERENCE)
_ADMIN_PATH = "/stored/responses/completions"
_METADATA: TypeAdapter[dict[str, str]] = TypeAdapter(Metadata)
_Order = Literal["asc", "desc"]
_Limit = Annotated[int, Query(ge=1, le=100)]


class CompletionUpdate(Body):
    """The metadata that replaces a completion's own. Null removes it all."""

    nullable = ("metadata",)

    metadata: Metadata | None


async def _checked_id(completion_id: str) -> str:
    return checked_id(COMPLETION, completion_id)


async def _query(
    request: Request, model: Text | None = None, after: Text | None = None, order: _Order = "asc"
) -> CompletionQuery:
    pairs: dict[str, str] = {}
    for name, value in request.query_params.multi_items():
        if name.startswith("metadata[") and name.endswith("]"):
            if pairs.setdefault(name.removeprefix("metadata[")[:-1], value) != value:
                raise invalid("metadata", "a key is given twice, with different values")
        elif name.startswith("metadata"):
            raise invalid("metadata", "write each filter as metadata[KEY]=VALUE")
        elif name not in ("model", "after", "order", "limit"):
            exchange_of(request.scope).ignored.add(name)
    try:
        metadata = _METADATA.validate_python(pairs)
    except ValidationError as error:
        raise invalid("metadata", error.errors()[0]["msg"]) from None
    return CompletionQuery(model=model, metadata=metadata, after=after, order=order)


async def _until_sent() -> AsyncIterator[AsyncExitStack]:
    """An exit stack that is closed once the response has been sent."""
    async with AsyncExitStack() as stack:
        yield stack


CompletionId = Annotated[str, Depends(_checked_id)]
Filters = Annotated[CompletionQuery, Depends(_query)]
UntilSent = Annotated[AsyncExitStack, Depends(_until_sent)]


@router.get("", openapi_extra=_INFERENCE)
async def list_completions(
    query: Filters, request: Request, frontend: Frontend, limit: _Limit = 20
) -> Response:
    """Lists the tenant's stored completions. The query also takes `metadata[KEY]=VALUE`."""
    options = {"data": encode(query), "params": {"limit": limit}}
    async with frontend.admin.open(request, "POST", f"{_ADMIN_PATH}/list", **options) as reply:
        return Response(await reply.read(), media_type="application/json")


@router.get("/export", openapi_extra=_INFERENCE)
async def export_completions(
    query: Filters, request: Request, frontend: Frontend, until_sent: UntilSent
) -> Response:
    """Streams the tenant's stored completions with their messages, as JSON Lines.

    The query also takes `metadata[KEY]=VALUE`.
    """
    if "limit" in request.query_params:
        raise invalid("limit", "an export has all that match: narrow it by `model` or `metadata`")
    opening = frontend.admin.open(request, "POST", f"{_ADMIN_PATH}/export", data=encode(query))
    reply = await until_sent.enter_async_context(opening)
    headers = {"content-disposition": 'attachment; filename="completions.jsonl"'}
    lines = reply.content.iter_chunked(1 << 16)
    return StreamingResponse(lines, headers=headers, media_type="application/jsonl")


@router.get("/{completion_id}", openapi_extra=_INFERENCE)
async def get_completion(name: CompletionId, request: Request, frontend: Frontend) -> Response:
    state = await frontend.responses.load(request, COMPLETION, name, with_items=False)
    return Response(bytes(state.response), media_type="application/json")


@router.post("/{completion_id}", openapi_extra=_INFERENCE)
async def update_completion(
    name: CompletionId, body: CompletionUpdate, request: Request, frontend: Frontend
) -> Response:
    metadata = body.metadata or {}
    state = await frontend.responses.load(request, COMPLETION, name, with_items=False)

    def update() -> tuple[bytes, int]:
        completion = decode(state.response)
        growth = len(encode(metadata)) - len(encode(completion["metadata"]))
        return encode(completion | {"metadata": metadata}), growth

    cost = len(state.response) // JSON_BYTES_PER_COST
    updated, num_new_bytes = await frontend.preprocessing.run(request, cost, update)
    if num_new_bytes > 0:
        await frontend.responses.reserve(request, num_new_bytes)
    await frontend.admin.call(request, f"{_ADMIN_PATH}/{name}/metadata", metadata, "PUT")
    return Response(updated, media_type="application/json")


@router.delete("/{completion_id}", openapi_extra=_INFERENCE)
async def delete_completion(
    name: CompletionId, request: Request, frontend: Frontend
) -> dict[str, Any]:
    await frontend.responses.delete(request, COMPLETION, name)
    return {"id": name, "object": "chat.completion.deleted", "deleted": True}


@router.get("/{completion_id}/messages", openapi_extra=_INFERENCE)
async def list_messages(
    name: CompletionId,
    request: Request,
    frontend: Frontend,
    after: str | None = None,
    limit: _Limit = 20,
    order: _Order = "asc",
) -> Response:
    """Lists the messages of a stored completion's request."""
    state = await frontend.responses.load(request, COMPLETION, name, with_items=True)

    def render() -> bytes:
        sent = enumerate(decode(state.items))
        messages = [_listed(message, f"{name}-{index}") for index, message in sent]
        return encode(list_page(messages, after, limit, order))

    cost = len(state.items) // JSON_BYTES_PER_COST
    page = await frontend.preprocessing.run(request, cost, render)
    return Response(page, media_type="application/json")


def _listed(message: dict[str, Any], message_id: str) -> dict[str, Any]:
    """A message as OpenAI lists it: `content` is text, and any parts are in `content_parts`."""
    content = message.get("content")
    parts = content if isinstance(content, list) else None
    if parts is not None:
        content = "\n".join(part["text"] for part in parts if part["type"] == "text")
    return message | {"id": message_id, "content": content, "content_parts": parts}
