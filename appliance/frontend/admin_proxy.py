"""Proxies calls to admin, which applies, stores and audits them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send
from yarl import URL

from appliance.web.auth import proxy_headers
from appliance.web.errors import ApiError, not_found, unavailable
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of

_TIMEOUT_SECONDS = 3600  # A download or a weight update has its own, shorter deadline.
_PASSED_HEADERS = ("content-type", "content-length", "content-disposition")


class AdminProxy:
    """A client of admin's private socket, which calls in the name of a request's key."""

    def __init__(self, socket: Path) -> None:
        self._socket = socket

    async def call(
        self, request: Request, path: str, body: object, method: str = "POST"
    ) -> dict[str, Any]:
        """Sends JSON to a path under /admin/v1, and returns the answer's JSON."""
        async with self.open(request, method, path, json=body) as reply:
            answer: dict[str, Any] = {} if reply.status == 204 else await reply.json()
        return answer

    @asynccontextmanager
    async def open(
        self, request: Request, method: str, path: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Admin's response, not yet read. An error of admin's is raised as our own."""
        url = URL(f"http://admin/admin/v1{path}", encoded=True)
        try:
            async with (
                aiohttp.ClientSession(
                    connector=aiohttp.UnixConnector(str(self._socket)),
                    headers={
                        **proxy_headers(caller_of(request)),
                        **exchange_of(request.scope).onward_headers(),
                    },
                    timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
                ) as http,
                http.request(method, url, **options) as reply,
            ):
                if not reply.ok:
                    details = (await reply.json())["error"]
                    error = ApiError(
                        reply.status, details["message"], details["param"], details["code"]
                    )
                    error.is_audited = True
                    raise error
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error.__cause__, ClientDisconnect):
                raise error.__cause__ from None
            raise unavailable("the admin process is not answering: try again") from None


class ProxiedResponse(Response):
    """Admin's response to the same request. Both bodies are streamed."""

    def __init__(self, proxy: AdminProxy, request: Request, path: str) -> None:
        super().__init__()
        self._proxy = proxy
        self._request = request
        self._path = path

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = self._request
        options: dict[str, Any] = {"params": request.query_params.multi_items()}
        if request.method == "POST":
            content_type = request.headers.get("content-type", "application/json")
            options |= {"data": request.stream(), "headers": {"content-type": content_type}}
        async with self._proxy.open(request, request.method, self._path, **options) as reply:
            headers = {
                name: reply.headers[name] for name in _PASSED_HEADERS if name in reply.headers
            }
            body = reply.content.iter_chunked(1 << 16)
            await StreamingResponse(body, reply.status, headers)(scope, receive, send)


def checked_id(content_type: str, name: str) -> str:
    """A caller's id for a file, a batch or a response, if it is safe in a path. Else 404."""
    if len(name) > 100 or not (name.isascii() and name.replace("_", "").replace("-", "").isalnum()):
        raise not_found(content_type, name)
    return name
