import asyncio
import os
import time
from collections.abc import Awaitable, Iterable

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace
from sqlmodel import Session, col, or_, select

from admin.db.database import Database, common_time
from admin.fields import Page, Paging
from admin.weights.checkpoints import find_checkpoint
from admin.weights.config_check import ConfigCheck
from admin.weights.models import ChoiceRow, NewVersion, VersionRow, WeightsOut
from appliance.access.journal import Audit, Journal
from appliance.config.admin import ImportConfig
from appliance.protocol.client import EngineClient, EngineUnavailableError
from appliance.protocol.weights import (
    Broadcast,
    FailUpdate,
    Files,
    ForgetVersions,
    ListVersions,
    Restore,
    Running,
    UpdateWeights,
    Version,
)
from appliance.web.errors import conflict, invalid, not_found
from appliance.web.routing import public_reason

_KEPT = 10_000


class WeightVersions:
    """The engine makes the versions, whichever port asked. Their history is copied from it."""

    def __init__(
        self,
        database: Database,
        engine: EngineClient,
        journal: Journal,
        config: ImportConfig,
        is_in_fleet: bool,
    ) -> None:
        self.origin = ""
        self.active: Version | None = None  # As of the last copy.
        self.activating = asyncio.Lock()  # The follower must not undo what is not yet recorded.
        self._is_in_fleet = is_in_fleet
        self._database = database
        self._engine = engine
        self._journal = journal
        self._config = config
        self._config_check = ConfigCheck(config.model)
        self._lock = asyncio.Lock()
        self._first_id = ""
        self._copied = "", ""  # An engine's address, and its active version.

    async def reconcile(self) -> None:
        if (self._engine.address, self._engine.state.version_id) != self._copied:
            await self._copy(with_checksum=False)

    async def check(self, body: NewVersion) -> None:
        if bool(body.model_path) == bool(body.group) or bool(body.group) != bool(body.names):
            raise invalid("model_path", "give either it, or group with names, dtypes and shapes")
        if (
            body.version
            and not body.reuse_label
            and not body.group
            and await self._is_taken(body.version)
        ):
            raise conflict(f"the version {body.version!r} exists: choose another", "version")

    async def create(self, body: NewVersion, entry: Audit) -> WeightsOut:
        source: Files | Broadcast
        is_taken = False
        if body.group:
            source = Broadcast(body.group, body.names, body.dtypes, body.shapes, body.load_format)
            is_taken = bool(
                body.version and not body.reuse_label and await self._is_taken(body.version)
            )
        else:
            name = body.model_path or ""
            paths = await asyncio.to_thread(find_checkpoint, name, self._config, self._config_check)
            source = Files(name, paths)
        refusal = f"the version {body.version!r} exists: choose another" if is_taken else None
        order = UpdateWeights(source, body.version, body.running_requests, body.keep_pause, refusal)
        return await self._update(order, entry)

    async def activate(self, name: str, running: Running, entry: Audit) -> WeightsOut:
        await self._copy(with_checksum=True)
        if not (row := await asyncio.to_thread(self._find, name)):
            raise not_found("version", name)
        version = msgspec.convert(row.model_dump(), Version)
        async with self.activating:
            state = self._engine.state
            if not (cause := self.unavailable_reason(version)):
                out = await self._update(UpdateWeights(Restore(version), row.label, running), entry)
            elif row.id == state.version_id and not state.staged_version:
                out = self._out(row)
            else:
                raise conflict(f"the version {name!r} cannot be restored: {cause}")
            if self._is_in_fleet:
                await asyncio.to_thread(self._choose_now, version)
        return out

    def unavailable_reason(self, version: Version | VersionRow) -> str | None:
        """Why it cannot be read again, as far as that shows without reading it."""
        if version.recipe is None:
            return "it came over the network with no snapshot"
        is_overwritten = _is_first(version) and version.id != self._first_id
        files = (path for layer in version.recipe for path in layer)
        if is_overwritten or not all(map(os.path.exists, files)):
            return "its files have gone or changed"
        return None

    async def fail(self, error: Exception) -> None:
        """Wherever an update fails, the engine must not commit the rest of its transaction."""
        order = FailUpdate(public_reason(error))
        try:
            await self._engine.command(order)
        except EngineUnavailableError:  # One that is only stalled reads it later.
            self._engine.notify(order)

    async def watch(self, update: Awaitable[WeightsOut]) -> None:
        """For one that goes on after its call has been answered."""
        try:
            await update
        except Exception as error:
            await self.fail(error)
            raise

    async def get(self, name: str) -> WeightsOut | None:
        await self._copy(with_checksum=True)
        row = await asyncio.to_thread(self._find, name)
        return self._out(row) if row else None

    async def page(self, paging: Paging) -> Page[WeightsOut]:
        def fetch() -> Page[WeightsOut]:
            with self._database.read() as session:
                query = select(VersionRow).filter_by(origin=self.origin)
                rows, cursor = paging.fetch(session, query, VersionRow.number)
            return Page(data=[*map(self._out, rows)], next_cursor=cursor)

        await self._copy(with_checksum=True)
        return await asyncio.to_thread(fetch)

    async def _is_taken(self, label: str) -> bool:
        await self.reconcile()
        return await asyncio.to_thread(self._find, label) is not None

    async def _update(self, order: UpdateWeights, entry: Audit) -> WeightsOut:
        version = msgspec.convert((await self._engine.command(order)).value, Version | None)
        target = f"{version.label} {version.id}" if version else order.label or "engine"
        self._journal.write(
            replace(entry, target=target, detail=version.source if version else "staged")
        )
        if not version:
            return WeightsOut(version=order.label, status="staged")
        return self._out(VersionRow(**msgspec.to_builtins(version)))

    async def _copy(self, with_checksum: bool) -> None:
        state, address = self._engine.state, self._engine.address
        ack = await self._engine.command(ListVersions(with_checksum))
        async with self._lock:
            versions = msgspec.convert(ack.value, list[Version])
            active = next((v for v in versions if v.id == state.version_id), None)
            first, *later = versions
            await asyncio.to_thread(self._store, [first, *later[-_KEPT:]], active)
            if replaced := later[:-1]:
                self._engine.notify(ForgetVersions([version.id for version in replaced]))
            self.active = active
            if state.warning and address != self._copied[0]:
                entry = Audit(
                    actor="engine",
                    action="weights.restore",
                    port="host",
                    outcome="failed",
                    detail=state.warning,
                    time=time.time(),
                )
                self._journal.write(entry)
            self._copied = address, state.version_id

    def _store(self, versions: list[Version], active: Version | None) -> None:
        first = versions[0]
        with self._database.write() as session:
            ids = select(VersionRow.id).where(col(VersionRow.id).in_([v.id for v in versions]))
            known = set(session.exec(ids))
            new = {v.id: v for v in versions if v.id not in known}
            for version in new.values():
                insert = self._database.insert(VersionRow).values(msgspec.to_builtins(version))
                session.exec(insert.on_conflict_do_nothing())
            if self._is_in_fleet:
                self._offer(session, new.values(), active)
            if first.checksum:
                blank = sa.update(VersionRow).filter_by(id=first.id, checksum=None)
                session.exec(blank.values(checksum=first.checksum))
            number, own = col(VersionRow.number), col(VersionRow.origin) == first.origin
            oldest = select(number).where(own).order_by(number.desc()).offset(_KEPT).limit(1)
            is_old = number <= oldest.scalar_subquery()
            session.exec(sa.delete(VersionRow).where(own, is_old, col(VersionRow.id) != first.id))
        self.origin, self._first_id = first.origin, first.id

    def _offer(self, session: Session, new: Iterable[Version], active: Version | None) -> None:
        """Only its maker finds a version new, and only once, so that no choice can echo."""
        ahead = time.time() - common_time(session)
        if made := [version for version in new if not _is_first(version)]:
            self._choose(session, made[-1], made[-1].created_at - ahead, is_new=True)
        elif active and not _is_first(active):  # From before there was a fleet, if none is chosen.
            self._choose(session, active, 0, is_new=False)

    def _choose_now(self, version: Version) -> None:
        with self._database.write() as session:
            self._choose(session, version, common_time(session), is_new=False)

    def _choose(self, session: Session, version: Version, at: float, is_new: bool) -> None:
        fields = {"version": msgspec.to_builtins(version), "is_new": is_new, "chosen_at": at}
        insert = self._database.insert(ChoiceRow).values(origin=version.origin, **fields)
        is_later = col(ChoiceRow.chosen_at) < at
        session.exec(
            insert.on_conflict_do_update(index_elements=["origin"], set_=fields, where=is_later)
        )

    def _find(self, name: str) -> VersionRow | None:
        """The newest with that label, since each run of a trainer counts from the start."""
        named = or_(VersionRow.label == name, VersionRow.id == name)
        query = select(VersionRow).filter_by(origin=self.origin).where(named)
        with self._database.read() as session:
            return session.exec(query.order_by(col(VersionRow.number).desc()).limit(1)).first()

    def _out(self, row: VersionRow) -> WeightsOut:
        fields = {
            "version": row.label,
            "active": row.id == self._engine.state.version_id,
            "restorable": not self.unavailable_reason(row),
        }
        return WeightsOut.model_validate(row.model_dump() | fields)


def _is_first(version: Version | VersionRow) -> bool:
    return version.source == "start" and version.recipe == []
