import asyncio
from contextlib import AsyncExitStack, suppress
from typing import Annotated, Any

import aiohttp
from fastapi import Body, Request, Response
from pydantic import BaseModel
from starlette.types import Receive, Send
from starlette.types import Scope as AsgiScope

from admin.context import Admin
from appliance.access.keys import Scope
from appliance.web.errors import unavailable
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of, needs, new_router

router = new_router("/admin/v1")
_KEYS = "authorization", "x-api-key"
_PASSED = b"content-type", b"retry-after"
_TIMEOUT = aiohttp.ClientTimeout(connect=10)


class Caller(BaseModel):
    id: str
    name: str
    tenant: str
    scopes: list[Scope]


@router.get("/me", openapi_extra=needs(*Scope))
async def get_caller(request: Request) -> Caller:
    key = caller_of(request)
    return Caller(id=key.id, name=key.name, tenant=key.tenant, scopes=sorted(key.scopes))


@router.post("/chat/completions", openapi_extra=needs(Scope.INFERENCE))
async def chat(body: Annotated[dict[str, Any], Body()], request: Request, admin: Admin) -> Response:
    """The data port's, with the caller's own key, for a browser that may not call that port."""
    headers = {name: request.headers[name] for name in _KEYS if name in request.headers}
    headers |= exchange_of(request.scope).onward_headers()
    return _Relayed(f"{admin.config.data_url}/v1/chat/completions", body, headers)


class _Relayed(Response):
    """When the caller leaves, so do we, which ends the request."""

    def __init__(self, url: str, body: dict[str, Any], headers: dict[str, str]) -> None:
        super().__init__()
        self._url = url
        self._body = body
        self._sent = headers

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        relaying = asyncio.create_task(self._relay(send))
        leaving = asyncio.ensure_future(receive())  # The body has been read, so this is its end.
        try:
            await asyncio.wait([relaying, leaving], return_when=asyncio.FIRST_COMPLETED)
            if relaying.done():
                relaying.result()
        finally:
            relaying.cancel()
            leaving.cancel()

    async def _relay(self, send: Send) -> None:
        async with AsyncExitStack() as stack:
            http = await stack.enter_async_context(aiohttp.ClientSession(timeout=_TIMEOUT))
            try:
                call = http.post(self._url, json=self._body, headers=self._sent)
                reply = await stack.enter_async_context(call)
            except (aiohttp.ClientError, TimeoutError):
                raise unavailable("the data port is not answering: try again") from None
            headers = [item for item in reply.raw_headers if item[0].lower() in _PASSED]
            await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            with suppress(aiohttp.ClientError):  # Its reader finds the stream cut short.
                async for data in reply.content.iter_any():
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                await send({"type": "http.response.body"})
