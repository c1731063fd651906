"""The stored record of one response."""

import asyncio
from typing import Any

from fastapi import Request
from msgspec import Raw
from msgspec.json import decode, encode

from appliance.frontend.api.responses.items import Item
from appliance.frontend.api.responses.store import ResponseStore
from appliance.protocol.responses import RESPONSE, ResponseState, SavedResponse
from appliance.web.errors import ApiError
from appliance.web.routing import caller_of

MAX_INPUT_BYTES = 128 << 20  # Each turn of a conversation reads all of it.
_NO_ITEMS = b"[]"


class ResponseRecord:
    """One response in the store, as the request's tenant may see and change it."""

    def __init__(self, store: ResponseStore, request: Request, response_id: str) -> None:
        self.id = response_id
        self.tenant = caller_of(request).tenant
        self._store = store
        self._request = request
        self._items = _NO_ITEMS  # Its input as JSON, until it has finished.
        self._is_started = False

    def set_input(self, items: list[Item]) -> None:
        """Keeps the input items, to store with the response. Raises 413 if they are too large."""
        self._items = encode(items)
        if len(self._items) > MAX_INPUT_BYTES:
            message = (
                f"the conversation has {len(self._items):,} bytes, but a stored one may have "
                f"{MAX_INPUT_BYTES:,}: start a new one, or pass `store: false`"
            )
            raise ApiError(413, message, "input")

    async def start(self, response: dict[str, Any]) -> None:
        """Stores a background response before it runs. Any other is stored only at its end."""
        await self._store.start(self._request, self._saved(response, self._items))
        self._is_started = True

    async def report_progress(self, response: dict[str, Any]) -> str:
        """Stores the response so far. Returns its status: `cancelled` after a cancel or delete."""
        return await self._store.report_progress(self._request, self._saved(response, _NO_ITEMS))

    async def finish(self, response: dict[str, Any]) -> bool:
        """Stores the ended response, even if its caller leaves. Returns whether it is safe."""
        saved = self._saved(response, self._items)
        finishing = self._store.finish(self._request, saved, spool_first=self._is_started)
        is_safe = await asyncio.shield(finishing)
        if is_safe:
            self._items = _NO_ITEMS
        return is_safe

    async def load(self, with_items: bool = False) -> tuple[dict[str, Any], list[Item]]:
        """The stored response, and its input items if they are wanted."""
        state = await self._store.load(self._request, RESPONSE, self.id, with_items)
        response = decode(state.response) | {"status": state.status}
        if response["status"] == "failed" and not response["error"]:
            message = "the server stopped while it ran"
            response["error"] = {"code": "server_error", "message": message}
        return response, decode(state.items) if with_items else []

    async def cancel(self) -> None:
        await self._store.cancel(self._request, self.id)

    async def delete(self) -> None:
        await self._store.delete(self._request, RESPONSE, self.id)

    def _saved(self, response: dict[str, Any], items: bytes) -> SavedResponse:
        state = ResponseState(response["status"], Raw(encode(response)), Raw(items))
        return SavedResponse(self.id, self.tenant, state, is_first=not self._is_started)
