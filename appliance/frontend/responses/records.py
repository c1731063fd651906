"""One response's record, which admin keeps."""

import asyncio
import logging
from typing import Any

from fastapi import Request
from msgspec.json import decode, encode

from appliance.frontend.relay import AdminRelay
from appliance.frontend.responses.items import Item
from appliance.web.errors import ApiError, unavailable

log = logging.getLogger(__name__)
_SAVE_SECONDS = 15


class Record:
    def __init__(self, relay: AdminRelay, request: Request, name: str) -> None:
        self.items: list[Item] | None = None  # Its input, until that has been stored.
        self._relay = relay
        self._request = request
        self._path = f"/stored/responses/{name}"

    async def save(self, response: dict[str, Any]) -> str:
        """Returns the stored status, which is `cancelled` if anyone has cancelled it."""
        body = {"status": response["status"], "response": encode(response).decode()}
        body |= {} if self.items is None else {"items": encode(self.items).decode()}
        try:
            async with asyncio.timeout(_SAVE_SECONDS):
                answer = await self._relay.call(self._request, self._path, body, "PUT")
        except TimeoutError:
            raise unavailable("the response cannot be stored now: try again") from None
        self.items = None
        return str(answer["status"])

    async def try_to_save(self, response: dict[str, Any]) -> bool:
        """Inference goes on while the database is down."""
        try:
            await self.save(response)
        except ApiError as error:
            log.warning("A response was not stored: %s", error.message)
            return False
        return True

    async def load(self) -> tuple[dict[str, Any], list[Item]]:
        return _read(await self._relay.call(self._request, self._path, None, "GET"))

    async def cancel(self) -> dict[str, Any]:
        return _read(await self._relay.call(self._request, f"{self._path}/cancel", None))[0]

    async def delete(self) -> None:
        await self._relay.call(self._request, self._path, None, "DELETE")


def _read(stored: dict[str, Any]) -> tuple[dict[str, Any], list[Item]]:
    response = decode(stored["response"]) | {"status": stored["status"]}
    if response["status"] == "failed" and not response["error"]:
        response["error"] = {"code": "server_error", "message": "the server stopped while it ran"}
    return response, decode(stored["items"])
