"""Keeps the front's catalog, the engine's pins and the stored copies equal to the database."""

import asyncio
import threading
import time
from pathlib import Path
from typing import NamedTuple

import msgspec
import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.adapters.models import AdapterRow, AdapterVersionRow
from admin.adapters.store import NO_COPY, AdapterStore
from admin.db.database import Database
from admin.keys.models import RevisionRow
from admin.nodes.models import NodeRow, seen_within
from appliance.access.adapters import Listing, publish
from appliance.protocol.client import EngineClient, EngineUnavailableError
from appliance.protocol.commands import AdapterResidency, LocateAdapters, PinAdapters

_GRACE_SECONDS = 10  # For a request that has found its adapter, and not yet reached the engine.
_SILENT_SECONDS = 3600  # For so long, an appliance that is not heard from may still be serving.


class Applied(NamedTuple):
    revision: int
    error: str | None
    held: list[str]


class _Unlisted(NamedTuple):
    """A stored copy that no row names."""

    revision: int
    since: float
    is_needed: bool = True


class AdapterPublisher:
    def __init__(
        self,
        database: Database,
        engine: EngineClient,
        store: AdapterStore,
        path: Path,
        is_in_fleet: bool,
    ) -> None:
        self.engine = engine
        self.listings: dict[str, Listing] = {}
        self._database = database
        self._store = store
        self._path = path
        self._lock = threading.Lock()
        self._synced: tuple[str, int] | None = None
        self._pinned: list[str] = []
        self._told: tuple[list[str], list[str]] = [], []  # Engines' addresses, and their pins.
        self._met_at = 0.0
        self._is_in_fleet = is_in_fleet
        self._unlisted: dict[str, _Unlisted] = {}
        self._missing: set[str] = set()
        self._error: str | None = None

    def sync(self) -> None:
        """When it returns, every change committed before it holds for new requests."""
        with self._lock, self._database.read() as session:
            head = session.exec(select(RevisionRow)).one()
            has_come = self._missing and self._missing & self._store.digests()
            if (head.epoch, head.revision) == self._synced and not has_come:
                return
            adapters, versions = (
                sa.inspect(t).local_table for t in (AdapterRow, AdapterVersionRow)
            )
            joined = sa.select(versions, adapters.c.pinned, adapters.c.version.label("served"))
            joined = joined.join(adapters, adapters.c.name == versions.c.name)
            rows = session.connection().execute(joined.order_by(adapters.c.number)).all()
            stored, listings, pinned = self._store.digests(), {}, []
            for row in (row for row in rows if row.version == row.served):
                unavailable_reason = self._store.unavailable_reason(
                    row.digest, row.base, row.rank, stored
                )
                listings[row.name] = Listing(
                    row.digest, row.source, row.created_at, unavailable_reason
                )
                pinned += [row.digest] if row.pinned and not unavailable_reason else []
            if listings != self.listings or self._synced is None:
                publish(self._path, listings)
            unlisted = stored - {row.digest for row in rows}
            fresh = _Unlisted(head.revision, time.monotonic())
            self._unlisted = {d: self._unlisted.get(d, fresh) for d in unlisted}
            self._missing = {
                one.digest for one in listings.values() if one.unavailable_reason == NO_COPY
            }
            self._error = _summary(listings)
            self.listings, self._pinned = listings, pinned
            self._synced = head.epoch, head.revision

    def applied(self) -> Applied:
        with self._lock:
            held = sorted(digest for digest, copy in self._unlisted.items() if copy.is_needed)
            return Applied(self._synced[1] if self._synced else 0, self._error, held)

    async def apply(self) -> None:
        """For after a commit. An engine that is down gets its pins when it is back."""
        await asyncio.to_thread(self.sync)
        try:
            await self._send_pins()
        except EngineUnavailableError:
            return

    async def residency(self) -> AdapterResidency:
        try:
            return await self._locate()
        except EngineUnavailableError:
            return AdapterResidency()

    async def reconcile(self) -> None:
        await asyncio.to_thread(self._store.clear_scratch)
        await self._send_pins()
        due = time.monotonic() - _GRACE_SECONDS
        # A new engine has yet to get the requests that outlived the one before.
        if self._met_at < due and any(copy.since < due for copy in self._unlisted.values()):
            await asyncio.to_thread(self._sweep, due, set((await self._locate()).in_use))

    async def _send_pins(self) -> None:
        if self._synced and (news := (self.engine.available_addresses, self._pinned)) != self._told:
            await self.engine.command(PinAdapters(news[1]))
            if self._told[0] != news[0]:
                self._met_at = time.monotonic()
            self._told = news

    async def _locate(self) -> AdapterResidency:
        return msgspec.convert(
            (await self.engine.command(LocateAdapters())).value, AdapterResidency
        )

    def _sweep(self, due: float, in_use: set[str]) -> None:
        self.sync()
        with self._lock:
            self._unlisted = unlisted = {
                digest: copy._replace(is_needed=copy.since >= due or digest in in_use)
                for digest, copy in self._unlisted.items()
            }
        spare = {digest: copy.revision for digest, copy in unlisted.items() if not copy.is_needed}
        if spare and self._is_in_fleet:
            with self._database.read() as session:
                spare = _spared_by_all(session, spare)
        if not spare:
            return
        with self._database.write() as session:
            # A copy is put in place under this lock, with its row, so neither can come meanwhile.
            session.exec(select(RevisionRow).with_for_update()).one()
            named = select(AdapterVersionRow.digest).where(col(AdapterVersionRow.digest).in_(spare))
            for digest in spare.keys() - session.exec(named):
                self._store.remove(digest)
        with self._lock:
            self._unlisted = {d: copy for d, copy in self._unlisted.items() if d not in spare}


def _spared_by_all(session: Session, spare: dict[str, int]) -> dict[str, int]:
    """Those that every appliance has seen go, by their revision, and has done with."""
    members = select(NodeRow.adapters_revision, NodeRow.adapters_held)
    members = members.filter_by(in_fleet=True).where(seen_within(session, _SILENT_SECONDS))
    for revision, held in session.exec(members):
        spare = {d: r for d, r in spare.items() if r <= (revision or 0) and d not in (held or ())}
    return spare


def _summary(listings: dict[str, Listing]) -> str | None:
    faults = [
        f"{name}: {one.unavailable_reason}"
        for name, one in listings.items()
        if one.unavailable_reason
    ]
    more = f"; and {len(faults) - 3:,} more" if faults[3:] else ""
    return "; ".join(faults[:3]) + more or None
