"""Creates, updates, rolls back and deletes adapters."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import sqlalchemy as sa
from pydantic import ValidationError
from sqlmodel import Session, col, select

from admin.adapters.models import (
    AdapterChange,
    AdapterOut,
    AdapterRow,
    AdapterVersionRow,
    NewAdapter,
    VersionOut,
)
from admin.adapters.peft_config import AdapterError
from admin.adapters.publisher import CatalogPublisher
from admin.adapters.sources import Uploads
from admin.adapters.store import StagedAdapter
from admin.aliases.models import AliasRow
from admin.audit.models import AuditRow
from admin.db.database import Database
from admin.fields import Page, Paging
from admin.import_roots import ImportRoots
from admin.keys.store import next_revision
from admin.models.names import find_model, owner_of
from admin.models.served import ServedModel, ServedModels
from admin.workers.background import Cancellation
from appliance.access.journal import Audit
from appliance.config.admin import ImportConfig
from appliance.config.errors import StartError
from appliance.protocol.supervisor_status import DEFAULT_MODEL
from appliance.web.errors import ApiError, conflict, invalid, not_found

log = logging.getLogger(__name__)
_MAX_CONCURRENT_IMPORTS = 4  # Each holds its adapter in memory.


class Adapters:
    """The adapters in the database. Each change is published before its call returns."""

    def __init__(
        self,
        database: Database,
        publisher: CatalogPublisher,
        served: ServedModels,
        config: ImportConfig,
    ) -> None:
        self.max_bytes = config.max_bytes
        self._database = database
        self._publisher = publisher
        self._served = served
        self._store = served.default.adapter_store  # All models' stores have one folder.
        self._config = config
        self._roots = ImportRoots(config.roots)
        self._import_limit = asyncio.Semaphore(_MAX_CONCURRENT_IMPORTS)

    def bytes_received(self, name: str) -> int | None:
        """The bytes fetched so far for an adapter that is being imported."""
        counts = (model.adapter_store.bytes_received(name) for model in self._served.current())
        return next((count for count in counts if count is not None), None)

    async def check(self, name: str, change: AdapterChange, uploads: Uploads) -> None:
        """Refuses what can be refused before anything is fetched."""
        is_new = isinstance(change, NewAdapter)
        if change.name not in (None, name):
            raise invalid("name", "an adapter cannot be renamed")
        if change.source and uploads:
            raise invalid("source", "give either a source or files")
        if not (change.source or uploads) and (is_new or change.pinned is None):
            raise invalid("source", "give a Hub id or a folder, or upload the files")

        def check_name() -> None:
            with self._database.read() as session:
                self._row_to_change(session, name, is_new)
            if change.source or uploads:
                self._model_of(name, change)

        await asyncio.to_thread(check_name)

    async def save(
        self,
        name: str,
        change: AdapterChange,
        uploads: Uploads,
        entry: Audit,
        cancellation: Cancellation,
    ) -> None:
        """Imports a new version, changes the pin, or both."""
        async with self._import_limit:
            if cancellation.is_cancelled:
                return
            await asyncio.to_thread(
                self._save, name, change, uploads, self._roots, entry, cancellation
            )
        await self._publisher.apply()

    async def rollback(self, name: str, version: int | None, entry: Audit) -> None:
        await asyncio.to_thread(self._rollback, name, version, entry)
        await self._publisher.apply()

    async def delete(self, name: str, entry: Audit) -> None:
        await asyncio.to_thread(self._delete, name, entry)
        await self._publisher.apply()

    async def get(self, name: str) -> AdapterOut:
        page = await self.page(Paging(1, None), name)
        if not page.data:
            raise not_found("adapter", name)
        return page.data[0]

    async def page(
        self, paging: Paging, name: str | None = None, search: str | None = None
    ) -> Page[AdapterOut]:
        """A page of adapters, each with where the engine holds it."""
        page = await asyncio.to_thread(self._page, paging, name, search)
        residency = await self._publisher.residency()
        on_device = set(residency.device)
        on_host = set(residency.host)
        for adapter in page.data:
            if adapter.status != "ready":
                continue
            if adapter.digest in on_device:
                adapter.residency = "device"
            elif adapter.digest in on_host:
                adapter.residency = "host"
            else:
                adapter.residency = "disk"
        return page

    def register_from_flags(self) -> None:
        """Registers the adapters of `--lora-paths`.

        Content that a name has had before changes nothing, so changes through the API outlast a
        restart.
        """
        entry = Audit(
            actor="host",
            action="adapter.create",
            port="host",
            actor_name="--lora-paths",
            time=time.time(),
        )
        for name, source, pinned in self._config.startup_adapters:
            local = Path(source).expanduser()
            try:
                source = str(local.absolute()) if local.exists() else source
                change = AdapterChange(name=name, source=source, pinned=pinned or None)
                self._save(
                    name, change, (), ImportRoots(["/"]), entry, Cancellation(), is_from_flag=True
                )
            except (ApiError, ValidationError) as error:
                reason = error if isinstance(error, ApiError) else error.errors()[0]["msg"]
                if not self._history(name):
                    raise StartError(f"--lora-paths: {name}: {reason}") from None
                log.warning("--lora-paths: serving the stored copy of %s (%s)", name, reason)

    def _save(
        self,
        name: str,
        change: AdapterChange,
        uploads: Uploads,
        roots: ImportRoots,
        entry: Audit,
        cancellation: Cancellation,
        is_from_flag: bool = False,
    ) -> None:
        with ExitStack() as stack:
            source = change.source or uploads
            staged = model = None
            if source:
                model = self._served.default if is_from_flag else self._model_of(name, change)
                info = model.engine.info
                dtype = info.dtype if info else "float32"  # Only the engine knows, once it is up.
                staged = stack.enter_context(
                    model.adapter_store.prepare(source, roots, dtype, name)
                )
            session = stack.enter_context(self._database.write())
            next_revision(session)
            is_new = isinstance(change, NewAdapter)
            if (
                staged and is_from_flag
            ):  # Under the lock: others may be starting with the same flag.
                known = {version.digest for version in _versions(session, [name])}
                if staged.digest in known:
                    self._store.keep(staged)  # This appliance may lack the copy.
                    return
                is_new = not known
            row = self._row_to_change(session, name, is_new)
            if change.pinned is not None:
                row.pinned = change.pinned
            session.add(row)
            if staged and model:
                row.model = model.name if is_new else row.model
                is_gone = model.name != DEFAULT_MODEL and not find_model(session, model.name)
                if is_gone or row.model != model.name:
                    raise conflict(f"{name!r} is no adapter of {model.name!r}", "model")
                source = change.source or "upload"
                self._add_version(session, row, staged, source, model.adapter_store.base)
            self._check_capacity(session, row)
            detail = f"version {row.version}{', pinned' if row.pinned else ''}"
            session.add(AuditRow.of(entry, target=name, detail=detail))
            session.flush()
            cancellation.commit()
            if staged:
                self._store.keep(staged)  # Before the commit, so that no row lacks its file.

    def _model_of(self, name: str, change: AdapterChange) -> ServedModel:
        """The model that a new version is checked against."""
        if isinstance(change, NewAdapter):
            return self._served.named(change.model)
        with self._database.read() as session:
            model = self._row_to_change(session, name, is_new=False).model
        return self._served.named(model)

    def _row_to_change(self, session: Session, name: str, is_new: bool) -> AdapterRow:
        """The existing row; or with `is_new`, a fresh one for a name that is free."""
        row = session.exec(select(AdapterRow).filter_by(name=name)).first()
        if is_new and (owner := owner_of(session, name, self._config.base_names)):
            advice = ": PUT makes a new version" if row else ""
            raise conflict(f"the name {name!r} is taken by {owner}{advice}", "name")
        if not (is_new or row):
            raise not_found("adapter", name)
        return row or AdapterRow(name=name, version=0, pinned=False, created_at=time.time())

    def _add_version(
        self, session: Session, row: AdapterRow, staged: StagedAdapter, source: str, base: str
    ) -> None:
        earlier = _versions(session, [row.name])
        # The one that was served stays, however old, as the target of a rollback.
        served_first = sorted(earlier, key=lambda version: version.version != row.version)
        for old in served_first[self._config.max_versions - 1 :]:
            session.delete(old)
        row.version = earlier[0].version + 1 if earlier else 1
        session.add(
            AdapterVersionRow(
                name=row.name,
                version=row.version,
                digest=staged.digest,
                source=source,
                rank=staged.rank,
                size=staged.size,
                base=base,
                created_at=time.time(),
            )
        )

    def _check_capacity(self, session: Session, row: AdapterRow) -> None:
        """Refuses an adapter that cannot fit on the device, or a pin that would fill it."""
        model = self._served.find(row.model)
        info = model.engine.info if model else None
        if info is None:
            return
        element_bytes = 4 if info.dtype == "float32" else 2
        capacity = info.adapter_bytes // element_bytes
        fix = "or start with a higher --max-loras-per-batch"
        if session.get_one(AdapterVersionRow, (row.name, row.version)).size > capacity:
            limit = f"{info.adapter_bytes:,} bytes that the device has for adapters"
            raise AdapterError(f"it is larger than the {limit}: lower its rank, {fix}")
        if not row.pinned:
            return
        served = (col(AdapterVersionRow.name) == col(AdapterRow.name)) & (
            col(AdapterVersionRow.version) == col(AdapterRow.version)
        )
        query = select(AdapterVersionRow.size).where(served, col(AdapterRow.pinned))
        sizes = session.exec(query.where(AdapterRow.model == row.model)).all()
        if len(sizes) >= info.adapter_slots or sum(sizes) >= capacity:
            raise conflict(f"pinned adapters would fill the device: unpin one, {fix}", "pinned")

    def _rollback(self, name: str, wanted: int | None, entry: Audit) -> None:
        with self._database.write() as session:
            next_revision(session)
            row = self._row_to_change(session, name, is_new=False)
            versions = _versions(session, [name])
            if wanted:
                candidates = [version for version in versions if version.version == wanted]
            else:
                candidates = [version for version in versions if version.version < row.version]
            if not candidates:
                kept = ", ".join(str(version.version) for version in versions)
                which = f"version {wanted}" if wanted else "earlier version"
                raise conflict(f"{name!r} has no {which}: it keeps {kept}", "version")
            chosen = candidates[0]
            stored = self._store.digests()
            reason = self._publisher.unavailable_reason(row.model, chosen, stored)
            if reason:
                raise conflict(f"version {chosen.version} cannot be served: {reason}", "version")
            row.version = chosen.version
            self._check_capacity(session, row)
            session.add(AuditRow.of(entry, target=name, detail=f"version {row.version}"))

    def _delete(self, name: str, entry: Audit) -> None:
        with self._database.write() as session:
            next_revision(session)
            session.delete(self._row_to_change(session, name, is_new=False))
            if alias := session.exec(select(AliasRow.alias).filter_by(model=name)).first():
                message = f"the alias {alias!r} stands for {name!r}: move or delete it first"
                raise conflict(message, "name")
            session.exec(sa.delete(AdapterVersionRow).filter_by(name=name))
            session.add(AuditRow.of(entry, target=name))

    def _history(self, name: str) -> Sequence[AdapterVersionRow]:
        with self._database.read() as session:
            return _versions(session, [name])

    def _page(self, paging: Paging, name: str | None, search: str | None) -> Page[AdapterOut]:
        query = select(AdapterRow)
        if name:
            query = query.filter_by(name=name)
        if search:
            query = query.where(col(AdapterRow.name).icontains(search, autoescape=True))
        versions: defaultdict[str, dict[int, AdapterVersionRow]] = defaultdict(dict)
        with self._database.read() as session:
            rows, cursor = paging.fetch(session, query, AdapterRow.number)
            for version in _versions(session, [row.name for row in rows]):
                versions[version.name][version.version] = version
        stored = self._store.digests()
        adapters = []
        for row in rows:
            served = versions[row.name].get(row.version)
            if served is None:  # It was deleted between the queries.
                continue
            unavailable_reason = self._publisher.unavailable_reason(row.model, served, stored)
            fields = {
                "model": self._served.shown_name(row.model),
                "status": "unavailable" if unavailable_reason else "ready",
                "error": unavailable_reason,
                "versions": [*map(VersionOut.model_validate, versions[row.name].values())],
            }
            adapters.append(
                AdapterOut.model_validate(served.model_dump() | row.model_dump() | fields)
            )
        return Page(data=adapters, next_cursor=cursor)


def _versions(session: Session, names: list[str]) -> Sequence[AdapterVersionRow]:
    """The versions of these adapters, newest first."""
    query = select(AdapterVersionRow).where(col(AdapterVersionRow.name).in_(names))
    return session.exec(query.order_by(col(AdapterVersionRow.version).desc())).all()
