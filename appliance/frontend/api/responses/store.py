"""Stores responses through admin, or in a spool on the disk while admin or its database fails."""

import asyncio
import logging
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode

from fastapi import Request
from msgspec.json import decode, encode

from appliance.access.response_spool import ResponseSpool
from appliance.frontend.admin_proxy import AdminProxy
from appliance.protocol.responses import Kind, ResponseState, SavedResponse
from appliance.web.errors import ApiError, unavailable
from appliance.web.exchange import exchange_of
from appliance.web.routing import caller_of

log = logging.getLogger(__name__)
ITEM_BYTES = 512  # What storing an item or a message costs, besides its content.
_PATH = "/stored/responses"
_FIRST_SAVE_SECONDS = 15  # Longer than admin waits for the database.
_BRIEF_SECONDS = 2  # For a call that a reply can do without.
_BACKOFF_SECONDS = 5  # After such a call has failed, none is made for this long.


@dataclass
class _TenantBytes:
    """The bytes that count towards a tenant's limit."""

    stored: int = 0  # As admin last told.
    reserved: int = 0  # By this frontend's running requests.
    spooled: int = 0  # By this frontend, in the current outage.
    last_spooled: str = ""  # Once this response has left the spool, the outage is over.

    def release(self, num_bytes: int) -> None:
        self.reserved -= num_bytes


class ResponseStore:
    """A frontend's client for stored responses and chat completions, within each tenant's limit."""

    def __init__(self, proxy: AdminProxy, spool: ResponseSpool, max_tenant_bytes: int) -> None:
        self._proxy = proxy
        self._spool = spool
        self._max_tenant_bytes = max_tenant_bytes
        self._retry_at = 0.0
        self._tenants: defaultdict[str, _TenantBytes] = defaultdict(_TenantBytes)

    async def reserve(self, request: Request, num_bytes: int) -> None:
        """Reserves bytes for a request's input until its reply ends, or raises 413."""
        usage = self._tenants[caller_of(request).tenant]
        reserved_by_others = usage.reserved
        usage.reserved += num_bytes
        exchange_of(request.scope).cleanups.callback(usage.release, num_bytes)
        with suppress(ApiError):  # Inference goes on while the database is down.
            await self._refresh(request, usage)
        held = usage.stored + usage.spooled + reserved_by_others
        if held + num_bytes > self._max_tenant_bytes:
            message = (
                f"your stored responses hold {held:,} of {self._max_tenant_bytes:,} bytes, with "
                f"your stored chat completions, and this request needs {num_bytes:,}: delete some, "
                "pass `store: false`, or ask the operator to raise --max-tenant-response-bytes"
            )
            raise ApiError(413, message, "store", "storage_quota_exceeded")

    async def start(self, request: Request, saved: SavedResponse) -> None:
        """Stores a background response that has yet to run, or raises."""
        await self._call(request, "PUT", encode(saved), _FIRST_SAVE_SECONDS)

    async def report_progress(self, request: Request, saved: SavedResponse) -> str:
        """Stores a running response. Returns its status: `cancelled` after a cancel or delete."""
        try:
            answer = await self._call_briefly(request, "PUT", encode(saved))
        except ApiError:
            with suppress(OSError):
                await asyncio.to_thread(self._spool.mark_running, saved.id)
            return saved.state.status
        return str(answer["status"])

    async def finish(self, request: Request, saved: SavedResponse, spool_first: bool) -> bool:
        """Stores an ended response. Returns whether it is safe, in the database or in the spool.

        With `spool_first`, it outlasts this process even while admin is slow to answer.
        """
        is_spooled = spool_first and await self._write_to_spool(saved)
        data = encode(saved)
        try:
            await self._call_briefly(request, "PUT", data)
        except ApiError:
            is_spooled = is_spooled or await self._write_to_spool(saved)
            if is_spooled:
                usage = self._tenants[saved.tenant]
                usage.spooled += len(data)
                usage.last_spooled = saved.id
            return is_spooled
        if is_spooled:
            await self.discard_spooled(saved.id)
        return True

    async def load(
        self, request: Request, kind: Kind, response_id: str, with_items: bool
    ) -> ResponseState:
        """Reads a response: from the spool first, which it leaves only once in the database."""
        spooled = await asyncio.to_thread(self._spool.read, response_id)
        if spooled and (spooled.tenant, spooled.kind) == (caller_of(request).tenant, kind):
            return spooled.state
        query = {"kind": kind, "with_items": str(with_items)}
        async with self._proxy.open(
            request, "GET", f"{_PATH}/{response_id}", params=query
        ) as reply:
            return decode(await reply.read(), type=ResponseState)

    async def cancel(self, request: Request, response_id: str) -> None:
        await self._proxy.call(request, f"{_PATH}/{response_id}/cancel", None)

    async def delete(self, request: Request, kind: Kind, response_id: str) -> None:
        query = urlencode({"kind": kind})
        await self._proxy.call(request, f"{_PATH}/{response_id}?{query}", None, "DELETE")

    async def discard_spooled(self, response_id: str) -> None:
        with suppress(OSError):  # Admin removes it too.
            await asyncio.to_thread(self._spool.remove, response_id)

    async def _refresh(self, request: Request, usage: _TenantBytes) -> None:
        last = usage.last_spooled
        is_drained = last and not await asyncio.to_thread(self._spool.contains, last)
        answer = await self._call_briefly(request, "GET")
        usage.stored = answer["bytes"]
        if is_drained and last == usage.last_spooled:
            usage.spooled = 0
            usage.last_spooled = ""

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
