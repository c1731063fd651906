import asyncio
import time

from sqlmodel import select

from admin.adapters.models import AdapterVersionRow
from admin.audit.models import AuditRow
from admin.db import Database
from admin.fields import Page, Paging, new_id
from admin.flushes.models import FlushOut, FlushRow, NewFlush
from appliance.access.journal import Audit
from appliance.protocol.client import EngineClient
from appliance.protocol.commands import Flush
from appliance.web.errors import invalid


class Flushes:
    def __init__(self, database: Database, engine: EngineClient, node: str) -> None:
        self._database = database
        self._engine = engine
        self._node = node

    async def create(self, body: NewFlush, entry: Audit) -> FlushOut:
        digests = await asyncio.to_thread(self._digests, body.adapter) if body.adapter else None
        await asyncio.to_thread(self._database.ping)  # Do nothing that cannot be recorded.
        ack = await self._engine.command(
            Flush(body.tenant, digests, frozenset(body.tiers) if body.tiers else None)
        )
        row = FlushRow(
            id=new_id("flush"),
            node=self._node,
            tokens_freed=ack.value,
            created_at=time.time(),
            **body.model_dump(),
        )
        detail = f"{ack.value} tokens of {body.tenant or 'all tenants'}"
        await asyncio.to_thread(
            self._database.add, row, AuditRow.of(entry, target=row.id, detail=detail)
        )
        return FlushOut.model_validate(row)

    def page(self, paging: Paging) -> Page[FlushOut]:
        with self._database.read() as session:
            rows, cursor = paging.fetch(session, select(FlushRow), FlushRow.number)
        return Page(data=[*map(FlushOut.model_validate, rows)], next_cursor=cursor)

    def _digests(self, adapter: str) -> frozenset[str]:
        """Of all its versions."""
        with self._database.read() as session:
            found = session.exec(select(AdapterVersionRow.digest).filter_by(name=adapter)).all()
        if not found:
            raise invalid("adapter", f"no adapter is named {adapter!r}")
        return frozenset(found)
