"""The route that only the console needs: a proxy for chat."""

import asyncio
from contextlib import AsyncExitStack, suppress
from typing import Annotated, Any

import aiohttp
from fastapi import Body, Request, Response
from starlette.types import Receive, Send
from starlette.types import Scope as AsgiScope

from admin.context import Admin
from appliance.access.keys import Scope
from appliance.web.auth import session_headers
from appliance.web.errors import unavailable
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of, needs, new_router

router = new_router("/admin/v1")
_KEY_HEADERS = "authorization", "x-api-key"
_FORWARDED_HEADERS = b"content-type", b"retry-after"
_TIMEOUT = aiohttp.ClientTimeout(connect=10)


@router.post("/chat/completions", openapi_extra=needs(Scope.INFERENCE))
async def chat(body: Annotated[dict[str, Any], Body()], request: Request, admin: Admin) -> Response:
    """Proxies a chat completion to the data port, with the caller's own key or session.

    It serves a browser that may not call that port.
    """
    if caller_of(request).is_session:
        headers = session_headers(request, admin.key_ring)
    else:
        headers = {name: request.headers[name] for name in _KEY_HEADERS if name in request.headers}
    headers |= exchange_of(request.scope).onward_headers()
    return _ProxiedResponse(f"{admin.config.data_url}/v1/chat/completions", body, headers)


class _ProxiedResponse(Response):
    """A response that streams the data port's.

    When the caller disconnects, so does the proxy, which aborts the request.
    """

    def __init__(self, url: str, body: dict[str, Any], headers: dict[str, str]) -> None:
        super().__init__()
        self._url = url
        self._body = body
        self._request_headers = headers

    async def __call__(self, scope: AsgiScope, receive: Receive, send: Send) -> None:
        proxying = asyncio.create_task(self._proxy(send))
        disconnect = asyncio.ensure_future(receive())  # The body has been read already.
        try:
            await asyncio.wait([proxying, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if proxying.done():
                proxying.result()
        finally:
            proxying.cancel()
            disconnect.cancel()

    async def _proxy(self, send: Send) -> None:
        async with AsyncExitStack() as stack:
            http = await stack.enter_async_context(aiohttp.ClientSession(timeout=_TIMEOUT))
            try:
                call = http.post(self._url, json=self._body, headers=self._request_headers)
                reply = await stack.enter_async_context(call)
            except (aiohttp.ClientError, TimeoutError):
                raise unavailable("the data port is not answering: try again") from None
            headers = [item for item in reply.raw_headers if item[0].lower() in _FORWARDED_HEADERS]
            await send({"type": "http.response.start", "status": reply.status, "headers": headers})
            with suppress(aiohttp.ClientError):  # Its reader finds the stream cut short.
                async for data in reply.content.iter_any():
                    await send({"type": "http.response.body", "body": data, "more_body": True})
                await send({"type": "http.response.body"})
