"""Passes control calls to admin, which applies, stores and audits them."""

from pathlib import Path
from typing import Any

import aiohttp
from starlette.requests import Request

from appliance.web.errors import ApiError, unavailable
from appliance.web.exchange import exchange_of
from appliance.web.gate import RELAY_HEADER
from appliance.web.routing import caller_of

_TIMEOUT_SECONDS = 300


class AdminRelay:
    def __init__(self, socket: Path) -> None:
        self._socket = socket

    async def call(self, request: Request, path: str, body: dict[str, Any]) -> dict[str, Any]:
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
                http.post(f"http://admin/admin/v1{path}", json=body) as reply,
            ):
                answer: dict[str, Any] = await reply.json()
        except (aiohttp.ClientError, TimeoutError):
            raise unavailable("the admin process is not answering: try again") from None
        if not reply.ok:
            fault = answer["error"]
            error = ApiError(reply.status, fault["message"], fault["param"], fault["code"])
            error.is_audited = True
            raise error
        return answer
