"""Keeps the frontends' catalog, the deployments, the pins and the adapter store up to date."""

import asyncio
import threading
import time
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.adapters.models import AdapterRow, AdapterVersionRow
from admin.adapters.store import NO_COPY
from admin.aliases.models import AliasRow
from admin.db.database import Database
from admin.keys.models import RevisionRow
from admin.models.models import ModelPrices, ModelRow
from admin.models.served import ServedModel, ServedModels
from admin.nodes.models import NodeRow, seen_within
from appliance.access.catalog import AddedModel, Alias, Contents, Listing, publish
from appliance.config.admin import AdminConfig
from appliance.protocol.client import EngineUnavailableError
from appliance.protocol.commands import AdapterResidency, LocateAdapters, PinAdapters
from appliance.protocol.supervisor_status import DEFAULT_MODEL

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


class CatalogPublisher:
    """The publisher of the database's models, adapters and aliases to this appliance's processes.

    It also deletes stored copies once no row names them and no request reads them.
    """

    def __init__(
        self, database: Database, served: ServedModels, path: Path, config: AdminConfig
    ) -> None:
        self.served = served
        self._contents = Contents()
        self._database = database
        self._store = served.default.adapter_store  # All models' stores have one folder.
        self._node = config.node
        self._path = path
        self._lock = threading.Lock()
        self._synced: tuple[str, int] | None = None
        self._opened: set[str] = set()  # The deployments that were open then.
        self._pinned: dict[str, list[str]] = {}  # By model.
        self._sent_pins: dict[str, list[str]] = {}  # By the addresses of a model's engines.
        self._engine_changed_at = 0.0
        self._is_in_fleet = config.is_in_fleet
        self._orphans: dict[str, _Orphan] = {}
        self._missing: set[str] = set()
        self._error: str | None = None

    @property
    def contents(self) -> Contents:
        return self._contents

    @property
    def listings(self) -> dict[str, Listing]:
        return self._contents.listings

    def unavailable_reason(
        self, model: str, version: AdapterVersionRow | sa.Row[Any], stored: Container[str]
    ) -> str | None:
        """Why this appliance cannot serve a version of one of a model's adapters."""
        return _unavailable_reason(self.served.find(model), version, stored)

    def sync(self) -> None:
        """Publishes the catalog. Every change committed before the call holds for new requests."""
        with self._lock, self._database.read() as session:
            head = session.exec(select(RevisionRow)).one()
            copy_has_arrived = self._missing and self._missing & self._store.digests()
            opened = self.served.by_deployment
            is_current = (head.epoch, head.revision) == self._synced and self._opened == set(opened)
            if is_current and not copy_has_arrived:
                return
            rows, models, aliases = _read_catalog(session)
            added = [row for row in models if row.name != DEFAULT_MODEL and row.is_for(self._node)]
            here = Contents(
                models={row.name: AddedModel(row.deployment, row.created_at) for row in added}
            )
            stored = self._store.digests()
            listings = {}
            pinned: dict[str, list[str]] = {}
            for row in rows:
                deployment = here.deployment_of(row.model)
                if row.version != row.served or not deployment:
                    continue
                reason = _unavailable_reason(opened.get(deployment), row, stored)
                listings[row.name] = Listing(
                    row.digest, row.source, row.created_at, reason, row.model
                )
                if row.pinned and not reason:
                    pinned.setdefault(row.model, []).append(row.digest)
            has_several = any(row.name != DEFAULT_MODEL for row in models)
            priced = [row for row in models if row.prices]
            prices = {
                row.name: ModelPrices.model_validate(row.prices).to_prices() for row in priced
            }
            contents = Contents(listings, aliases, here.models, has_several, prices)
            if contents != self._contents or self._synced is None:
                publish(self._path, contents)
            # Only now may a deployment that the old catalog named begin to retire.
            self.served.deployments.set_stored(
                {row.name: row.to_deployment() for row in added},
                is_default_pinned=any(row.pinned for row in models if row.name == DEFAULT_MODEL),
            )
            orphaned = stored - {row.digest for row in rows}
            new_orphan = _Orphan(head.revision, time.monotonic())
            self._orphans = {digest: self._orphans.get(digest, new_orphan) for digest in orphaned}
            self._missing = {
                listing.digest
                for listing in listings.values()
                if listing.unavailable_reason == NO_COPY
            }
            self._error = _error_summary(listings)
            self._contents = contents
            self._opened = set(opened)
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
        """Where the engines that are up hold each adapter."""
        return await self._locate(is_strict=False)

    async def reconcile(self) -> None:
        """Sends the pins to an engine that lacks them, and deletes unused copies."""
        await asyncio.to_thread(self._store.clear_scratch)
        await self._send_pins()
        cutoff = time.monotonic() - _GRACE_SECONDS
        # A new engine has yet to get the requests that outlived the one before.
        if self._engine_changed_at < cutoff and any(
            copy.since < cutoff for copy in self._orphans.values()
        ):
            residency = await self._locate(is_strict=True)
            await asyncio.to_thread(self._sweep, cutoff, set(residency.in_use))

    async def _send_pins(self) -> None:
        if not self._synced:
            return
        engines = {
            " ".join(addresses): model
            for model in self.served.by_deployment.values()
            if (addresses := model.engine.available_addresses)
        }
        self._sent_pins = {key: pins for key, pins in self._sent_pins.items() if key in engines}
        for key, model in engines.items():
            pinned = (
                self._pinned.get(model.name, []) if self.served.find(model.name) is model else []
            )
            if key not in self._sent_pins:
                self._engine_changed_at = time.monotonic()
            if pinned != self._sent_pins.get(key):
                await model.engine.command(PinAdapters(pinned))
                self._sent_pins[key] = pinned

    async def _locate(self, *, is_strict: bool) -> AdapterResidency:
        """With `is_strict`, it raises if an engine that may have requests cannot be asked."""
        found = AdapterResidency([], [], [])
        for deployment, model in self.served.by_deployment.items():
            try:
                ack = await model.engine.command(LocateAdapters())
            except EngineUnavailableError:
                status = self.served.deployments.status_of(deployment)
                if is_strict and not (status and status.state in ("unloaded", "failed")):
                    raise
                continue
            for name, digests in ack.value.items():
                getattr(found, name).extend(digests)
        return found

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


def _unavailable_reason(
    model: ServedModel | None, version: AdapterVersionRow | sa.Row[Any], stored: Container[str]
) -> str | None:
    if model is None:
        return "its model has not started on this appliance"
    return model.adapter_store.unavailable_reason(
        version.digest, version.base, version.rank, stored
    )


def _read_catalog(
    session: Session,
) -> tuple[Sequence[sa.Row[Any]], Sequence[ModelRow], dict[str, Alias]]:
    """Reads again if an alias moved meanwhile, so that each finds its model among the rows."""
    query = select(AliasRow.alias, AliasRow.model, AliasRow.created_at, AliasRow.updated_at)
    query = query.order_by(col(AliasRow.number))
    while True:
        aliases = session.exec(query).all()
        rows = _all_versions(session)
        models = session.exec(select(ModelRow).order_by(col(ModelRow.number))).all()
        if aliases == session.exec(query).all():
            return rows, models, {name: Alias(model, at) for name, model, at, _ in aliases}


def _all_versions(session: Session) -> Sequence[sa.Row[Any]]:
    """Every version's columns, with its adapter's `model`, `pinned` and version as `served`."""
    adapters = sa.inspect(AdapterRow).local_table
    versions = sa.inspect(AdapterVersionRow).local_table
    query = sa.select(
        versions, adapters.c.model, adapters.c.pinned, adapters.c.version.label("served")
    )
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
