"""One response's record, which admin keeps."""

import asyncio
import logging
from typing import Any

from fastapi import Request
from msgspec import Raw
from msgspec.json import decode, encode

from appliance.frontend.relay import AdminRelay
from appliance.frontend.responses.items import Item
from appliance.protocol.responses import ResponseState, SavedResponse
from appliance.web.errors import ApiError, unavailable
from appliance.web.routing import caller_of

log = logging.getLogger(__name__)
_PATH = "/stored/responses"
_SAVE_SECONDS = 15
_NO_ITEMS = b"[]"


class Record:
    def __init__(self, relay: AdminRelay, request: Request, name: str) -> None:
        self.items = _NO_ITEMS  # Its input as JSON, until it has finished.
        self._relay = relay
        self._request = request
        self._name = name
        self._is_first = True

    async def save(self, response: dict[str, Any]) -> str:
        """Returns the stored status, which is `cancelled` if anyone has cancelled it."""
        items = _NO_ITEMS if response["status"] == "in_progress" else self.items
        state = ResponseState(response["status"], Raw(encode(response)), Raw(items))
        saved = SavedResponse(self._name, caller_of(self._request).tenant, state, self._is_first)
        try:
            async with (
                asyncio.timeout(_SAVE_SECONDS),
                self._relay.open(self._request, "PUT", _PATH, data=encode(saved)) as reply,
            ):
                answer = await reply.json()
        except TimeoutError:
            raise unavailable("the response cannot be stored now: try again") from None
        self._is_first = False
        return str(answer["status"])

    async def try_to_save(self, response: dict[str, Any]) -> bool:
        """Inference goes on while the database is down."""
        try:
            await self.save(response)
        except ApiError as error:
            log.warning("A response was not stored: %s", error.message)
            return False
        self.items = _NO_ITEMS
        return True

    async def load(self, with_items: bool = False) -> tuple[dict[str, Any], list[Item]]:
        path, query = f"{_PATH}/{self._name}", {"with_items": str(with_items)}
        async with self._relay.open(self._request, "GET", path, params=query) as reply:
            state = decode(await reply.read(), type=ResponseState)
        response = decode(state.response) | {"status": state.status}
        if response["status"] == "failed" and not response["error"]:
            message = "the server stopped while it ran"
            response["error"] = {"code": "server_error", "message": message}
        return response, decode(state.items)

    async def cancel(self) -> None:
        await self._relay.call(self._request, f"{_PATH}/{self._name}/cancel", None)

    async def delete(self) -> None:
        await self._relay.call(self._request, f"{_PATH}/{self._name}", None, "DELETE")
