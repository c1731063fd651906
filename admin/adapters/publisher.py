"""Keeps the frontends' catalog, the engine's pins and the adapter store equal to the database."""

import asyncio
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.adapters.models import AdapterRow, AdapterVersionRow
from admin.adapters.store import NO_COPY, AdapterStore
from admin.aliases.models import AliasRow
from admin.db.database import Database
from admin.keys.models import RevisionRow
from admin.nodes.models import NodeRow, seen_within
from appliance.access.adapters import Alias, Contents, Listing, publish
from appliance.protocol.client import EngineClient, EngineUnavailableError
from appliance.protocol.commands import AdapterResidency, LocateAdapters, PinAdapters

_GRACE_SECONDS = 10  # For a request that has found its adapter, and not yet reached the engine.
_NODE_TIMEOUT_SECONDS = 3600  # An appliance that is silent for less may still be serving.


class AppliedState(NamedTuple):
    """What this appliance reports to its fleet about adapters."""

    revision: int
    error: str | None
    held: list[str]  # The digests of orphans that its requests may still read.


class _Orphan(NamedTuple):
    """A stored copy that no row names, with the revision and time at which that was first seen."""

    revision: int
    since: float
    is_needed: bool = True


class AdapterPublisher:
    """The publisher of the database's adapters and aliases to this appliance's processes.

    It also deletes stored copies once no row names them and no request reads them.
    """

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
        self._aliases: dict[str, Alias] = {}
        self._database = database
        self._store = store
        self._path = path
        self._lock = threading.Lock()
        self._synced: tuple[str, int] | None = None
        self._pinned: list[str] = []
        self._sent_pins: tuple[list[str], list[str]] = [], []  # Engines' addresses, and their pins.
        self._engine_changed_at = 0.0
        self._is_in_fleet = is_in_fleet
        self._orphans: dict[str, _Orphan] = {}
        self._missing: set[str] = set()
        self._error: str | None = None

    def sync(self) -> None:
        """Publishes the catalog. Every change committed before the call holds for new requests."""
        with self._lock, self._database.read() as session:
            head = session.exec(select(RevisionRow)).one()
            copy_has_arrived = self._missing and self._missing & self._store.digests()
            if (head.epoch, head.revision) == self._synced and not copy_has_arrived:
                return
            rows, aliases = _versions_and_aliases(session)
            stored = self._store.digests()
            listings = {}
            pinned = []
            for row in rows:
                if row.version != row.served:
                    continue
                reason = self._store.unavailable_reason(row.digest, row.base, row.rank, stored)
                listings[row.name] = Listing(row.digest, row.source, row.created_at, reason)
                if row.pinned and not reason:
                    pinned.append(row.digest)
            if (listings, aliases) != (self.listings, self._aliases) or self._synced is None:
                publish(self._path, Contents(listings, aliases))
            orphaned = stored - {row.digest for row in rows}
            new_orphan = _Orphan(head.revision, time.monotonic())
            self._orphans = {digest: self._orphans.get(digest, new_orphan) for digest in orphaned}
            self._missing = {
                listing.digest
                for listing in listings.values()
                if listing.unavailable_reason == NO_COPY
            }
            self._error = _error_summary(listings)
            self.listings = listings
            self._aliases = aliases
            self._pinned = pinned
            self._synced = head.epoch, head.revision

    def applied(self) -> AppliedState:
        with self._lock:
            held = sorted(digest for digest, copy in self._orphans.items() if copy.is_needed)
            return AppliedState(self._synced[1] if self._synced else 0, self._error, held)

    async def apply(self) -> None:
        """Publishes a commit. An engine that is down gets its pins when it is back."""
        await asyncio.to_thread(self.sync)
        try:
            await self._send_pins()
        except EngineUnavailableError:
            return

    async def residency(self) -> AdapterResidency:
        """Where the engine holds each adapter. Empty while the engine is down."""
        try:
            return await self._locate()
        except EngineUnavailableError:
            return AdapterResidency()

    async def reconcile(self) -> None:
        """Sends the pins to an engine that lacks them, and deletes unused copies."""
        await asyncio.to_thread(self._store.clear_scratch)
        await self._send_pins()
        cutoff = time.monotonic() - _GRACE_SECONDS
        # A new engine has yet to get the requests that outlived the one before.
        if self._engine_changed_at < cutoff and any(
            copy.since < cutoff for copy in self._orphans.values()
        ):
            residency = await self._locate()
            await asyncio.to_thread(self._sweep, cutoff, set(residency.in_use))

    async def _send_pins(self) -> None:
        if not self._synced:
            return
        engines = self.engine.available_addresses
        pinned = self._pinned
        if (engines, pinned) == self._sent_pins:
            return
        await self.engine.command(PinAdapters(pinned))
        earlier_engines, _ = self._sent_pins
        if engines != earlier_engines:
            self._engine_changed_at = time.monotonic()
        self._sent_pins = engines, pinned

    async def _locate(self) -> AdapterResidency:
        return msgspec.convert(
            (await self.engine.command(LocateAdapters())).value, AdapterResidency
        )

    def _sweep(self, cutoff: float, in_use: set[str]) -> None:
        """Deletes the copies that were orphaned before `cutoff`, unless a request needs them."""
        self.sync()
        with self._lock:
            orphans = {
                digest: copy._replace(is_needed=copy.since >= cutoff or digest in in_use)
                for digest, copy in self._orphans.items()
            }
            self._orphans = orphans
        unused = {digest: copy.revision for digest, copy in orphans.items() if not copy.is_needed}
        if unused and self._is_in_fleet:
            with self._database.read() as session:
                unused = _unused_by_fleet(session, unused)
        if not unused:
            return
        with self._database.write() as session:
            # A copy and its row are added under this lock, so neither can appear meanwhile.
            session.exec(select(RevisionRow).with_for_update()).one()
            named = select(AdapterVersionRow.digest).where(
                col(AdapterVersionRow.digest).in_(unused)
            )
            for digest in unused.keys() - session.exec(named):
                self._store.remove(digest)
        with self._lock:
            self._orphans = {d: copy for d, copy in self._orphans.items() if d not in unused}


def _versions_and_aliases(session: Session) -> tuple[Sequence[sa.Row[Any]], dict[str, Alias]]:
    """Reads again if an alias moved meanwhile, so that each finds its adapter among the rows."""
    query = select(AliasRow.alias, AliasRow.model, AliasRow.created_at, AliasRow.updated_at)
    query = query.order_by(col(AliasRow.number))
    while True:
        aliases = session.exec(query).all()
        rows = _all_versions(session)
        if aliases == session.exec(query).all():
            return rows, {name: Alias(model, created_at) for name, model, created_at, _ in aliases}


def _all_versions(session: Session) -> Sequence[sa.Row[Any]]:
    """Every version's columns, with its adapter's `pinned`, and `served` for its version."""
    adapters = sa.inspect(AdapterRow).local_table
    versions = sa.inspect(AdapterVersionRow).local_table
    query = sa.select(versions, adapters.c.pinned, adapters.c.version.label("served"))
    query = query.join(adapters, adapters.c.name == versions.c.name)
    return session.connection().execute(query.order_by(adapters.c.number)).all()


def _unused_by_fleet(session: Session, unused: dict[str, int]) -> dict[str, int]:
    """The orphans, with their revisions, that every appliance has seen go and no longer reads."""
    members = select(NodeRow.adapters_revision, NodeRow.adapters_held)
    members = members.filter_by(in_fleet=True).where(seen_within(session, _NODE_TIMEOUT_SECONDS))
    for node_revision, held in session.exec(members):
        unused = {
            digest: revision
            for digest, revision in unused.items()
            if revision <= (node_revision or 0) and digest not in (held or ())
        }
    return unused


def _error_summary(listings: dict[str, Listing]) -> str | None:
    """Why the first few adapters that are unavailable are so."""
    errors = [
        f"{name}: {listing.unavailable_reason}"
        for name, listing in listings.items()
        if listing.unavailable_reason
    ]
    if not errors:
        return None
    more = f"; and {len(errors) - 3:,} more" if len(errors) > 3 else ""
    return "; ".join(errors[:3]) + more
