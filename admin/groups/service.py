"""Joins, lists and leaves weight update groups."""

import asyncio
import time
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec.structs import replace
from sqlmodel import select

from admin.audit.models import AuditRow
from admin.db.database import Database
from admin.fields import Page, Paging
from admin.groups.models import GroupOut, GroupRow, NewGroup
from appliance.access.journal import Audit, Journal
from appliance.config.admin import AdminConfig
from appliance.protocol.client import EngineClient, EngineUnavailableError
from appliance.protocol.weights import GroupState, JoinGroup, LeaveGroup, ListGroups
from appliance.web.errors import conflict, invalid, not_found

_LOST = GroupState("lost", "the engine has restarted since")


class Groups:
    """The weight update groups of this appliance.

    The engine knows each group's state. The rows are what is left when it has died.
    """

    def __init__(
        self, database: Database, engine: EngineClient, journal: Journal, config: AdminConfig
    ) -> None:
        self._database = database
        self._engine = engine
        self._journal = journal
        self._config = config
        self._joining: set[str] = set()

    async def register(self, body: NewGroup) -> GroupRow:
        """Checks a new group and stores its row. `join` must follow."""
        if body.rank_offset >= body.world_size:
            raise invalid("rank_offset", "it must be below world_size")
        states = await self._states(strict=True)
        is_on_gpu = self._engine.info and self._engine.info.device == "cuda"
        if body.backend == "nccl" and not is_on_gpu:
            raise invalid("backend", "nccl needs a GPU: use gloo")
        status = states.get(body.name, _LOST).status
        if body.name in self._joining or status in ("joining", "ready"):
            raise conflict(f"the group {body.name!r} exists: destroy it first", "name")
        defaults = {
            "backend": "nccl" if is_on_gpu else "gloo",
            "timeout_seconds": self._config.update_seconds,
        }
        fields: dict[str, Any] = defaults | body.model_dump(exclude_none=True)
        row = GroupRow(node=self._config.stable_node, created_at=time.time(), **fields)
        self._joining.add(body.name)
        try:
            await asyncio.to_thread(self._replace, body.name, row)
        except BaseException:
            self._joining.discard(body.name)
            raise
        return row

    async def join(self, row: GroupRow, entry: Audit) -> GroupOut:
        """Has the engine join a registered group, and waits for the rendezvous."""
        try:
            await self._engine.command(msgspec.convert(row.model_dump(), JoinGroup))
        finally:
            self._joining.discard(row.name)
        address = f"{row.master_address}:{row.master_port}"
        self._journal.write(replace(entry, target=row.name, detail=address))
        return GroupOut.model_validate(row.model_dump() | {"status": "ready"})

    async def delete(self, name: str, entry: Audit) -> None:
        await self.get(name)
        await self._engine.command(LeaveGroup(name))
        await asyncio.to_thread(self._replace, name, AuditRow.of(entry, target=name))

    async def get(self, name: str) -> GroupOut:
        page = await self.page(Paging(1, None), name=name)
        if not page.data:
            raise not_found("group", name)
        return page.data[0]

    async def page(self, paging: Paging, **filters: str) -> Page[GroupOut]:
        def fetch() -> tuple[list[GroupRow], str | None]:
            with self._database.read() as session:
                query = select(GroupRow).filter_by(node=self._config.stable_node, **filters)
                return paging.fetch(session, query, GroupRow.number)

        rows, cursor = await asyncio.to_thread(fetch)
        joining = set(self._joining)  # Before the engine is asked, so that none seems lost.
        states = await self._states()
        groups = []
        for row in rows:
            state = GroupState("joining") if row.name in joining else states.get(row.name, _LOST)
            groups.append(GroupOut.model_validate(row.model_dump() | msgspec.to_builtins(state)))
        return Page(data=groups, next_cursor=cursor)

    async def _states(self, strict: bool = False) -> dict[str, GroupState]:
        """The engine's groups. While the engine is down there are none, unless `strict` raises."""
        try:
            states = (await self._engine.command(ListGroups())).value
        except EngineUnavailableError:
            if strict:
                raise
            return {}
        return msgspec.convert(states, dict[str, GroupState])

    def _replace(self, name: str, row: GroupRow | AuditRow) -> None:
        """Deletes the group's row, and adds `row` in the same transaction."""
        with self._database.write() as session:
            session.exec(sa.delete(GroupRow).filter_by(node=self._config.stable_node, name=name))
            session.add(row)
