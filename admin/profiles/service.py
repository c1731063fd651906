"""Starts and stops profiling sessions, and turns their recordings into traces."""

import asyncio
import shutil
import time
from pathlib import Path

import sqlalchemy as sa
from sqlmodel import col, select

from admin.audit.models import AuditRow
from admin.db.database import Database
from admin.fields import Page, Paging, new_id
from admin.models.served import ServedModels
from admin.nodes.models import online_nodes
from admin.profiles import traces
from admin.profiles.models import NewProfile, ProfileOut, ProfileRow
from appliance.access.journal import Audit
from appliance.protocol.client import EngineClient, EngineUnavailableError
from appliance.protocol.commands import PROFILE_DONE, StartProfile, StopProfile
from appliance.web.errors import conflict, invalid, not_found

CURRENT = "current"  # In place of an id: the session that is running on this appliance.


class Profiles:
    """The profiling sessions. The engine records them, and admin assembles the traces."""

    def __init__(
        self, database: Database, served: ServedModels, folder: Path, node: str, max_kept: int
    ) -> None:
        self._database = database
        self._served = served
        self._engine = served.default.engine  # That of the session that runs, or ran last.
        self._folder = folder
        self._node = node
        self._max_kept = max_kept
        self._lock = asyncio.Lock()
        self._current: Path | None = None

    async def start(self, body: NewProfile, entry: Audit) -> ProfileOut:
        if set(body.activities) == {"MEM"}:
            raise invalid("activities", "MEM needs CPU or GPU beside it")
        async with self._lock:
            if running := await self._refresh():
                raise conflict(f"the session {running.id} is running: stop it first")
            model = self._served.named(body.model)
            self._engine = model.engine
            row = ProfileRow(
                model=self._served.shown_name(model.name),
                id=new_id("prof"),
                node=self._node,
                engine=self._engine.address,
                status="running",
                created_at=time.time(),
                **body.model_dump(
                    include={"num_steps", "duration_seconds", "activities", "by_stage"}
                ),
            )
            folder = self._folder / row.id
            await asyncio.to_thread(folder.mkdir, parents=True)
            try:
                await self._engine.command(
                    StartProfile(str(folder), **body.model_dump(exclude={"model"}))
                )
                await asyncio.to_thread(self._database.add, row, AuditRow.of(entry, target=row.id))
            except (EngineUnavailableError, sa.exc.SQLAlchemyError):
                self._engine.notify(StopProfile(str(folder)))
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
                raise
            self._current = folder
        return ProfileOut.model_validate(row)

    async def stop(self, profile_id: str, entry: Audit) -> ProfileOut:
        async with self._lock:
            running = await self._refresh()
            if profile_id != CURRENT:
                await asyncio.to_thread(self._find, profile_id)
            if running is None or profile_id not in (CURRENT, running.id):
                raise conflict("no such session is running on this appliance")
            await self._engine.command(StopProfile(str(self._folder / running.id)))
            await asyncio.to_thread(self._database.add, AuditRow.of(entry, target=running.id))
            await self._refresh()
            return await asyncio.to_thread(self.get, running.id)

    async def delete(self, profile_id: str, entry: Audit) -> None:
        async with self._lock:
            row = await asyncio.to_thread(self._find, profile_id)
            if row.status == "running" and row.engine == self._engine.address:
                await self._engine.command(StopProfile(str(self._folder / row.id)))
            await asyncio.to_thread(self._remove, row, AuditRow.of(entry, target=row.id))

    async def reconcile(self) -> None:
        """Completes the sessions that have ended by themselves."""
        async with self._lock:
            await self._refresh()

    def get(self, profile_id: str) -> ProfileOut:
        return ProfileOut.model_validate(self._find(profile_id))

    def page(self, paging: Paging) -> Page[ProfileOut]:
        with self._database.read() as session:
            rows, cursor = paging.fetch(session, select(ProfileRow), ProfileRow.number)
        return Page(data=[*map(ProfileOut.model_validate, rows)], next_cursor=cursor)

    def trace(self, profile_id: str, stage: str | None) -> Path:
        """The path of a finished session's trace."""
        row = self._find(profile_id)
        if row.status != "done":
            raise conflict(f"the session is {row.status}, and has no trace")
        if stage and not row.by_stage:
            raise invalid("stage", "this session was not recorded by stage")
        path = traces.trace_file(self._folder / row.id, stage)
        if not path.exists():
            raise conflict(f"the trace is in the data folder of {row.node}")
        return path

    def _engines(self) -> dict[str, EngineClient]:
        """By their addresses."""
        return {model.engine.address: model.engine for model in self._served.by_deployment.values()}

    def _find(self, profile_id: str) -> ProfileRow:
        with self._database.read() as session:
            row = session.exec(select(ProfileRow).where(ProfileRow.id == profile_id)).first()
        if row is None:
            raise not_found("profile", profile_id)
        return row

    async def _refresh(self) -> ProfileRow | None:
        """Completes the sessions that have ended, and returns the one that still runs here.

        A session ends on all replicas when it does on one.
        """
        is_over = bool(self._current and (self._current / PROFILE_DONE).exists())
        if is_over and len(self._engine.replicas) > 1:
            await self._engine.command(StopProfile(str(self._current)))
        running = await asyncio.to_thread(self._complete_ended, None if is_over else self._current)
        if running:  # It may be from before admin's restart.
            self._engine = self._engines().get(running.engine, self._engine)
        if self._current and not (running or is_over):  # One replica has died, and others record.
            self._engine.notify(StopProfile(str(self._current)))
        self._current = self._folder / running.id if running else None
        return running

    def _complete_ended(self, recording: Path | None) -> ProfileRow | None:
        """The blocking part of `_refresh`. The folder `recording` counts as still open."""
        with self._database.read() as session:
            rows = session.exec(select(ProfileRow).where(ProfileRow.status == "running")).all()
            if not rows:
                return None
            other_nodes = {node.id for node in online_nodes(session)} - {self._node}
        running = None
        for row in rows:
            if row.node in other_nodes:
                continue
            folder = self._folder / row.id
            is_open = folder == recording or not (folder / PROFILE_DONE).exists()
            if row.engine in self._engines() and is_open:
                running = row
            elif self._engine.address:
                self._complete(row)
        return running

    def _complete(self, row: ProfileRow) -> None:
        """Assembles a session's traces, stores its outcome, and removes the oldest sessions."""
        folder = self._folder / row.id
        marker = folder / PROFILE_DONE
        if marker.exists():
            row.error = marker.read_text().strip() or None
        else:
            row.error = "its engine ended"
        if not row.error:
            try:
                row.summary = traces.assemble(folder, row.by_stage).model_dump()
            except (OSError, ValueError, KeyError) as error:
                row.error = f"cannot read the recording: {error}"
        row.status = "failed" if row.error else "done"
        row.ended_at = time.time()
        self._database.add(row)
        for part in traces.parts(folder):
            part.unlink()
        with self._database.read() as session:
            ended = select(ProfileRow).where(ProfileRow.status != "running")
            newest_first = session.exec(ended.order_by(col(ProfileRow.number).desc())).all()
        stored_here = [row for row in newest_first if (self._folder / row.id).exists()]
        for old in stored_here[self._max_kept :]:
            self._remove(old)

    def _remove(self, row: ProfileRow, *audit: AuditRow) -> None:
        with self._database.write() as session:
            session.exec(sa.delete(ProfileRow).filter_by(id=row.id))
            session.add_all(audit)
        shutil.rmtree(self._folder / row.id, ignore_errors=True)
