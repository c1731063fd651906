"""Creates and activates weight versions, and copies their history from the engine."""

import asyncio
import os
import time
from collections.abc import Awaitable, Iterable

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace
from sqlmodel import Session, col, or_, select

from admin.db.database import Database, database_time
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
    RunningPolicy,
    UpdateWeights,
    Version,
    WithdrawUpdate,
)
from appliance.web.errors import conflict, invalid, not_found
from appliance.web.routing import public_reason

_MAX_VERSIONS = 10_000


class WeightVersions:
    """The history of this appliance's weight versions.

    The engine makes the versions, whichever port asked, and their history is copied from it.
    """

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
        self.activating = asyncio.Lock()  # Weight sync must not undo what is not yet recorded.
        self._is_in_fleet = is_in_fleet
        self._database = database
        self._engine = engine
        self._journal = journal
        self._config = config
        self._config_check = ConfigCheck(config.model)
        self._lock = asyncio.Lock()
        self._startup_id = ""
        self._staged_id: str | None = None  # Activated, but the fleet's choice only once committed.
        self._copied = "", ""  # An engine's address, and its active version.

    async def reconcile(self) -> None:
        """Copies the history if the engine or its active version has changed."""
        if (self._engine.address, self._engine.state.version_id) != self._copied:
            await self._copy_history(with_checksum=False)

    async def check(self, body: NewVersion) -> None:
        """Refuses what can be refused before anything is loaded."""
        is_from_files = body.model_path and not body.group and not body.names
        is_from_group = body.group and body.names and not body.model_path
        if not (is_from_files or is_from_group):
            raise invalid("model_path", "give either it, or group with names, dtypes and shapes")
        refusal = await self._label_refusal(body) if is_from_files else None
        if refusal:
            raise conflict(refusal, "version")

    async def create(self, body: NewVersion, entry: Audit) -> WeightsOut:
        source: Files | Broadcast
        refusal = None
        if body.group:
            source = Broadcast(body.group, body.names, body.dtypes, body.shapes, body.load_format)
            # The engine refuses, after it has received the broadcast that the trainer has begun.
            refusal = await self._label_refusal(body)
        else:
            name = body.model_path or ""
            paths = await asyncio.to_thread(find_checkpoint, name, self._config, self._config_check)
            source = Files(name, paths)
        update = UpdateWeights(
            source, body.version, body.running_requests, body.keep_pause, refusal
        )
        return await self._update(update, entry)

    async def activate(self, name: str, running: RunningPolicy, entry: Audit) -> WeightsOut:
        """Restores a version by its label or id, and in a fleet makes it the fleet's choice."""
        await self._copy_history(with_checksum=True)
        row = await asyncio.to_thread(self._find, name)
        if row is None:
            raise not_found("version", name)
        version = msgspec.convert(row.model_dump(), Version)
        async with self.activating:
            state = self._engine.state
            reason = self.unavailable_reason(version)
            if reason is None:
                out = await self._update(UpdateWeights(Restore(version), row.label, running), entry)
            elif row.id == state.version_id and not state.staged_version:
                out = self._out(row)
            else:
                raise conflict(f"the version {name!r} cannot be restored: {reason}")
            if self._is_in_fleet and out.status == "staged":
                self._staged_id = version.id
            elif self._is_in_fleet:
                await asyncio.to_thread(self._choose_now, version)
        return out

    async def withdraw(self, label: str | None, entry: Audit) -> None:
        """Drops a version that is loading, staged, or waiting for the running requests."""
        pending = self._engine.state.pending
        if not pending:  # Other replicas may still wait, but must follow the one that has it.
            raise conflict("no version is pending")
        await self._engine.command(WithdrawUpdate(label))
        self._staged_id = None
        self._journal.write(replace(entry, target=label or pending.label or "engine"))

    def unavailable_reason(self, version: Version | VersionRow) -> str | None:
        """Why a version cannot be restored, as far as that shows without reading its files."""
        if version.recipe is None:
            return "it came over the network with no snapshot"
        is_overwritten = _is_startup(version) and version.id != self._startup_id
        files = (path for layer in version.recipe for path in layer)
        if is_overwritten or not all(map(os.path.exists, files)):
            return "its files have gone or changed"
        return None

    async def fail(self, error: Exception, *, is_restore: bool) -> None:
        """Tells the engine that an update failed, so that it commits none of the transaction."""
        command = FailUpdate(public_reason(error), is_restore)
        try:
            await self._engine.command(command)
        except EngineUnavailableError:  # One that is only stalled reads it later.
            self._engine.notify(command)

    async def watch(self, update: Awaitable[WeightsOut], *, is_restore: bool) -> None:
        """Awaits an update that runs in the background, and calls `fail` if it raises."""
        try:
            await update
        except Exception as error:
            await self.fail(error, is_restore=is_restore)
            raise

    async def get(self, name: str) -> WeightsOut | None:
        await self._copy_history(with_checksum=True)
        row = await asyncio.to_thread(self._find, name)
        return self._out(row) if row else None

    async def page(self, paging: Paging) -> Page[WeightsOut]:
        def fetch() -> Page[WeightsOut]:
            with self._database.read() as session:
                query = select(VersionRow).filter_by(origin=self.origin)
                rows, cursor = paging.fetch(session, query, VersionRow.number)
            return Page(data=[*map(self._out, rows)], next_cursor=cursor)

        await self._copy_history(with_checksum=True)
        return await asyncio.to_thread(fetch)

    async def _label_refusal(self, body: NewVersion) -> str | None:
        """The message for a label that is taken and may not be reused, or else None."""
        if not body.version or body.reuse_label:
            return None
        await self.reconcile()
        if await asyncio.to_thread(self._find, body.version) is None:
            return None
        return f"the version {body.version!r} exists: choose another"

    async def _update(self, update: UpdateWeights, entry: Audit) -> WeightsOut:
        ack = await self._engine.command(update)
        version = msgspec.convert(ack.value, Version | None)
        target = f"{version.label} {version.id}" if version else update.label or "engine"
        self._journal.write(
            replace(entry, target=target, detail=version.source if version else "staged")
        )
        if not version:
            return WeightsOut(version=update.label, status="staged")
        return self._out(VersionRow(**msgspec.to_builtins(version)))

    async def _copy_history(self, with_checksum: bool) -> None:
        state = self._engine.state
        address = self._engine.address
        ack = await self._engine.command(ListVersions(with_checksum))
        async with self._lock:
            versions = msgspec.convert(ack.value, list[Version])
            active = next((v for v in versions if v.id == state.version_id), None)
            first, *later = versions
            await asyncio.to_thread(self._store, [first, *later[-_MAX_VERSIONS:]], active)
            if replaced := later[:-1]:
                self._engine.notify(ForgetVersions([version.id for version in replaced]))
            if active and active.id == self._staged_id:
                await asyncio.to_thread(self._choose_now, active)
                self._staged_id = None
            self.active = active
            copied_address, _ = self._copied
            if state.warning and address != copied_address:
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
        """Adds the versions that the database lacks, and deletes the oldest over the limit."""
        first = versions[0]
        with self._database.write() as session:
            ids = select(VersionRow.id).where(col(VersionRow.id).in_([v.id for v in versions]))
            known = set(session.exec(ids))
            new = {v.id: v for v in versions if v.id not in known}
            for version in new.values():
                insert = self._database.insert(VersionRow).values(msgspec.to_builtins(version))
                session.exec(insert.on_conflict_do_nothing())
            if self._is_in_fleet:
                self._choose_if_made_here(session, new.values(), active)
            if first.checksum:
                blank = sa.update(VersionRow).filter_by(id=first.id, checksum=None)
                session.exec(blank.values(checksum=first.checksum))
            number = col(VersionRow.number)
            same_origin = col(VersionRow.origin) == first.origin
            oldest = (
                select(number)
                .where(same_origin)
                .order_by(number.desc())
                .offset(_MAX_VERSIONS)
                .limit(1)
            )
            is_old = number <= oldest.scalar_subquery()
            session.exec(
                sa.delete(VersionRow).where(same_origin, is_old, col(VersionRow.id) != first.id)
            )
        self.origin = first.origin
        self._startup_id = first.id

    def _choose_if_made_here(
        self, session: Session, new: Iterable[Version], active: Version | None
    ) -> None:
        """Makes the newest version that this appliance made the fleet's choice.

        Only its maker finds a version new, and only once, so that no choice can echo.
        """
        clock_offset = time.time() - database_time(session)
        if made_here := [version for version in new if not _is_startup(version)]:
            self._choose(
                session, made_here[-1], made_here[-1].created_at - clock_offset, is_new=True
            )
        elif active and not _is_startup(
            active
        ):  # From before there was a fleet, if none is chosen.
            self._choose(session, active, 0, is_new=False)

    def _choose_now(self, version: Version) -> None:
        with self._database.write() as session:
            self._choose(session, version, database_time(session), is_new=False)

    def _choose(self, session: Session, version: Version, at: float, is_new: bool) -> None:
        """Stores the fleet's choice, unless a later one stands."""
        fields = {"version": msgspec.to_builtins(version), "is_new": is_new, "chosen_at": at}
        insert = self._database.insert(ChoiceRow).values(origin=version.origin, **fields)
        is_later = col(ChoiceRow.chosen_at) < at
        session.exec(
            insert.on_conflict_do_update(index_elements=["origin"], set_=fields, where=is_later)
        )

    def _find(self, name: str) -> VersionRow | None:
        """The version with that id; or the newest with that label, since trainers reuse them."""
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


def _is_startup(version: Version | VersionRow) -> bool:
    """Whether a version is the weights that the engine was started with."""
    return version.source == "start" and version.recipe == []
