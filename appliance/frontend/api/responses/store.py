"""A frontend's way to store responses: through admin, or through the spool while that fails."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from fastapi import Request
from msgspec.json import decode, encode

from appliance.access.response_spool import ResponseSpool
from appliance.frontend.admin_proxy import AdminProxy
from appliance.protocol.responses import ResponseState, SavedResponse
from appliance.web.errors import ApiError, unavailable
from appliance.web.routing import caller_of

log = logging.getLogger(__name__)
_PATH = "/stored/responses"
_FIRST_SAVE_SECONDS = 15  # Longer than admin waits for the database.
_BRIEF_SECONDS = 2  # For a call that a reply can do without.
_BACKOFF_SECONDS = 5  # After such a call has failed, none is made for this long.


@dataclass
class _Holding:
    """The bytes that count towards a tenant's limit."""

    stored: int = 0  # As admin last told.
    reserved: int = 0  # By this frontend's running requests.
    spooled: int = 0  # By this frontend, in the current outage.
    last_spooled: str = ""  # Once this response has left the spool, the outage is over.


class ResponseStore:
    def __init__(self, proxy: AdminProxy, spool: ResponseSpool, tenant_bytes: int) -> None:
        self._proxy = proxy
        self._spool = spool
        self._tenant_bytes = tenant_bytes
        self._retry_at = 0.0
        self._tenants: defaultdict[str, _Holding] = defaultdict(_Holding)

    @asynccontextmanager
    async def reserve(self, request: Request, size: int) -> AsyncIterator[None]:
        """Holds room for a request's input, or refuses it if its tenant has none."""
        holding = self._tenants[caller_of(request).tenant]
        ahead = holding.reserved
        holding.reserved += size
        try:
            with suppress(ApiError):  # Inference goes on while the database is down.
                await self._refresh(request, holding)
            held = holding.stored + holding.spooled + ahead
            if held + size > self._tenant_bytes:
                message = (
                    f"your stored responses hold {held:,} of {self._tenant_bytes:,} bytes, and "
                    f"this one needs {size:,}: delete some, pass `store: false`, or ask the "
                    "operator to raise --max-tenant-response-bytes"
                )
                raise ApiError(413, message, "store", "storage_quota_exceeded")
            yield
        finally:
            holding.reserved -= size

    async def start(self, request: Request, saved: SavedResponse) -> None:
        """Stores a background response that has yet to run, or raises."""
        await self._call(request, "PUT", encode(saved), _FIRST_SAVE_SECONDS)

    async def report_progress(self, request: Request, saved: SavedResponse) -> str:
        """Returns the stored status, which is `cancelled` after a cancel or a deletion."""
        try:
            answer = await self._call_briefly(request, "PUT", encode(saved))
        except ApiError:
            with suppress(OSError):
                await asyncio.to_thread(self._spool.mark_running, saved.id)
            return saved.state.status
        return str(answer["status"])

    async def finish(self, request: Request, saved: SavedResponse, spool_first: bool) -> bool:
        """Returns whether the response is safe, in the database or in the spool.

        With `spool_first`, it outlasts this process even while admin is slow to answer.
        """
        is_spooled = spool_first and await self._write_to_spool(saved)
        data = encode(saved)
        try:
            await self._call_briefly(request, "PUT", data)
        except ApiError:
            is_spooled = is_spooled or await self._write_to_spool(saved)
            if is_spooled:
                holding = self._tenants[saved.tenant]
                holding.spooled += len(data)
                holding.last_spooled = saved.id
            return is_spooled
        if is_spooled:
            await self.discard_spooled(saved.id)
        return True

    async def load(self, request: Request, name: str, with_items: bool) -> ResponseState:
        """Looks in the spool first, since a response leaves it only once it is in the database."""
        spooled = await asyncio.to_thread(self._spool.read, name)
        if spooled and spooled.tenant == caller_of(request).tenant:
            return spooled.state
        query = {"with_items": str(with_items)}
        async with self._proxy.open(request, "GET", f"{_PATH}/{name}", params=query) as reply:
            return decode(await reply.read(), type=ResponseState)

    async def cancel(self, request: Request, name: str) -> None:
        await self._proxy.call(request, f"{_PATH}/{name}/cancel", None)

    async def delete(self, request: Request, name: str) -> None:
        await self._proxy.call(request, f"{_PATH}/{name}", None, "DELETE")

    async def discard_spooled(self, name: str) -> None:
        with suppress(OSError):  # Admin removes it too.
            await asyncio.to_thread(self._spool.remove, name)

    async def _refresh(self, request: Request, holding: _Holding) -> None:
        last = holding.last_spooled
        is_drained = last and not await asyncio.to_thread(self._spool.contains, last)
        answer = await self._call_briefly(request, "GET")
        holding.stored = answer["bytes"]
        if is_drained and last == holding.last_spooled:
            holding.spooled, holding.last_spooled = 0, ""

    async def _write_to_spool(self, saved: SavedResponse) -> bool:
        # A shutdown cancels every task, but waits for a thread's work that is shielded.
        writing = asyncio.get_running_loop().run_in_executor(None, self._spool.write, saved)
        try:
            await asyncio.shield(writing)
        except OSError as error:
            log.warning("Cannot keep the response %s on the disk: %s", saved.id, error.strerror)
            return False
        return True

    async def _call_briefly(self, request: Request, method: str, data: bytes | None = None) -> Any:
        if time.monotonic() < self._retry_at:
            raise unavailable("the database is not answering: try again")
        try:
            return await self._call(request, method, data, _BRIEF_SECONDS)
        except ApiError as error:
            if error.status >= 500:
                self._retry_at = time.monotonic() + _BACKOFF_SECONDS
            raise

    async def _call(self, request: Request, method: str, data: bytes | None, seconds: float) -> Any:
        try:
            async with (
                asyncio.timeout(seconds),
                self._proxy.open(request, method, _PATH, data=data) as reply,
            ):
                return await reply.json()
        except TimeoutError:
            raise unavailable("the response cannot be stored now: try again") from None
