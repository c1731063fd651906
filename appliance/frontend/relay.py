"""Passes control calls to admin, which applies, stores and audits them."""

from pathlib import Path
from typing import Any

import aiohttp
from starlette.requests import Request
from yarl import URL

from appliance.web.errors import ApiError, unavailable
from appliance.web.exchange import exchange_of
from appliance.web.gate import RELAY_HEADER
from appliance.web.routing import caller_of

_TIMEOUT_SECONDS = 3600  # A download or a weight update has its own, shorter deadline.


class AdminRelay:
    def __init__(self, socket: Path) -> None:
        self._socket = socket

    async def call(
        self, request: Request, path: str, body: object, method: str = "POST"
    ) -> dict[str, Any]:
        url = URL(f"http://admin/admin/v1{path}", encoded=True)
        try:
            async with (
                aiohttp.ClientSession(
                    connector=aiohttp.UnixConnector(str(self._socket)),
                    headers={
                        RELAY_HEADER: caller_of(request).id,
                        **exchange_of(request.scope).onward_headers(),
                    },
                    timeout=aiohttp.ClientTimeout(total=_TIMEOUT_SECONDS),
                ) as http,
                http.request(method, url, json=body) as reply,
            ):
                answer: dict[str, Any] = {} if reply.status == 204 else await reply.json()
        except (aiohttp.ClientError, TimeoutError):
            raise unavailable("the admin process is not answering: try again") from None
        if not reply.ok:
            fault = answer["error"]
            error = ApiError(reply.status, fault["message"], fault["param"], fault["code"])
            error.is_audited = True
            raise error
        return answer
