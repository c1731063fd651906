"""Keeps the front's catalog, the engine's pins and the stored copies equal to the database."""

import asyncio
import threading
import time
from pathlib import Path

import msgspec
import sqlalchemy as sa
from sqlmodel import select

from admin.adapters.models import AdapterRow, AdapterVersionRow
from admin.adapters.shelf import Shelf
from admin.db import Database
from admin.keys.models import RevisionRow
from appliance.access.adapters import Listing, publish
from appliance.protocol.client import EngineClient, EngineUnavailableError
from appliance.protocol.commands import LocateAdapters, PinAdapters, Residency

_GRACE_SECONDS = 10  # For a request that has found its adapter, and not yet reached the engine.


class AdapterPublisher:
    def __init__(self, database: Database, engine: EngineClient, shelf: Shelf, path: Path) -> None:
        self.engine = engine
        self.listings: dict[str, Listing] = {}
        self._database = database
        self._shelf = shelf
        self._path = path
        self._lock = threading.Lock()
        self._synced: tuple[str, int] | None = None
        self._pinned: list[str] = []
        self._told: tuple[str, list[str]] = "", []  # An engine's address, and its pins.
        self._unlisted: dict[str, float] = {}  # Stored copies that no row names, and since when.

    def sync(self) -> None:
        """When it returns, every change committed before it holds for new requests."""
        with self._lock, self._database.read() as session:
            head = session.exec(select(RevisionRow)).one()
            if (head.epoch, head.revision) == self._synced:
                return
            adapters, versions = (
                sa.inspect(t).local_table for t in (AdapterRow, AdapterVersionRow)
            )
            joined = sa.select(versions, adapters.c.pinned, adapters.c.version.label("served"))
            joined = joined.join(adapters, adapters.c.name == versions.c.name)
            rows = session.connection().execute(joined.order_by(adapters.c.number)).all()
            stored, listings, pinned = self._shelf.digests(), {}, []
            for row in (row for row in rows if row.version == row.served):
                obstacle = self._shelf.obstacle(row.digest, row.base, row.rank, stored)
                listings[row.name] = Listing(row.digest, row.source, row.created_at, obstacle)
                pinned += [row.digest] if row.pinned and not obstacle else []
            if listings != self.listings or self._synced is None:
                publish(self._path, listings)
            unlisted = stored - {row.digest for row in rows}
            self._unlisted = {d: self._unlisted.get(d, time.time()) for d in unlisted}
            self.listings, self._pinned = listings, pinned
            self._synced = head.epoch, head.revision

    async def apply(self) -> None:
        """For after a commit. An engine that is down gets its pins when it is back."""
        await asyncio.to_thread(self.sync)
        try:
            await self._send_pins()
        except EngineUnavailableError:
            return

    async def residency(self) -> Residency:
        try:
            return await self._locate()
        except EngineUnavailableError:
            return Residency()

    async def reconcile(self) -> None:
        await asyncio.to_thread(self._shelf.clear_scratch)
        await self._send_pins()
        if min(self._unlisted.values(), default=time.time()) < time.time() - _GRACE_SECONDS:
            await asyncio.to_thread(self._sweep, set((await self._locate()).in_use))

    async def _send_pins(self) -> None:
        if self._synced and (news := (self.engine.address, self._pinned)) != self._told:
            await self.engine.command(PinAdapters(news[1]))
            self._told = news

    async def _locate(self) -> Residency:
        return msgspec.convert((await self.engine.command(LocateAdapters())).value, Residency)

    def _sweep(self, in_use: set[str]) -> None:
        self.sync()
        with self._lock:
            due = time.time() - _GRACE_SECONDS
            for digest in [d for d, t in self._unlisted.items() if t < due and d not in in_use]:
                self._shelf.remove(digest, unless_newer=due)
                del self._unlisted[digest]
