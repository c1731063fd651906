"""Flushes the engines' prefix caches, and records each flush."""

import asyncio
import time

from msgspec.structs import replace
from sqlmodel import Session, select

from admin.adapters.models import AdapterVersionRow
from admin.audit.models import AuditRow
from admin.db.database import Database
from admin.fields import Page, Paging, new_id
from admin.flushes.models import FlushOut, FlushRow, NewFlush
from admin.models.served import ServedModel, ServedModels
from admin.tenants.names import TenantNames, private_tenant_names
from appliance.access.journal import Audit
from appliance.protocol.commands import FlushCache
from appliance.protocol.supervisor_status import DEFAULT_MODEL
from appliance.web.errors import invalid


class Flushes:
    """The flushes of this appliance's cache, and the record of all appliances'."""

    def __init__(
        self, database: Database, served: ServedModels, tenants: TenantNames, node: str
    ) -> None:
        self._database = database
        self._served = served
        self._tenants = tenants
        self._node = node

    async def create(self, body: NewFlush, entry: Audit) -> FlushOut:
        tenant = await asyncio.to_thread(self._tenant_id, body.tenant) if body.tenant else None
        digests = await asyncio.to_thread(self._digests, body.adapter) if body.adapter else None
        await asyncio.to_thread(self._database.ping)  # Do nothing that cannot be recorded.
        flush = FlushCache(tenant, digests, frozenset(body.tiers) if body.tiers else None)
        model = self._served.named(body.model) if body.model else None
        num_tokens = 0
        for each in self._served.by_deployment.values():
            if model is None or each.name == model.name:
                num_tokens += await _flush(each, flush)
        row = FlushRow(
            id=new_id("flush"),
            node=self._node,
            tokens_freed=num_tokens,
            created_at=time.time(),
            tenant=tenant,
            model=self._served.shown_name(model.name) if model else None,
            **body.model_dump(exclude={"tenant", "model"}),
        )
        detail = f"{num_tokens} tokens of {body.tenant or 'all tenants'}"
        audit = AuditRow.of(entry, target=row.id, detail=detail)
        return await asyncio.to_thread(self._record, row, audit)

    def page(self, paging: Paging) -> Page[FlushOut]:
        with self._database.read() as session:
            rows, cursor = paging.fetch(session, select(FlushRow), FlushRow.number)
            return Page(data=_with_tenant_names(session, rows), next_cursor=cursor)

    def _record(self, row: FlushRow, audit: AuditRow) -> FlushOut:
        with self._database.write() as session:
            session.add_all([row, audit])
            return _with_tenant_names(session, [row])[0]

    def _tenant_id(self, name: str) -> str:
        tenant = self._tenants.find(name)
        if tenant is None:
            raise invalid("tenant", f"no tenant is named {name!r}: see `appliance keys list`")
        return tenant

    def _digests(self, adapter: str) -> frozenset[str]:
        """The digests of all versions of an adapter."""
        with self._database.read() as session:
            found = session.exec(select(AdapterVersionRow.digest).filter_by(name=adapter)).all()
        if not found:
            raise invalid("adapter", f"no adapter is named {adapter!r}")
        return frozenset(found)


async def _flush(model: ServedModel, flush: FlushCache) -> int:
    """An added model has a cache only on its device, and only while its engine runs."""
    if model.name != DEFAULT_MODEL:
        has_no_engine = model.engine.unavailable_reason and not model.engine.is_frozen
        if has_no_engine or not flush.reaches("device"):
            return 0
        flush = replace(flush, tiers=None)
    num_tokens: int = (await model.engine.command(flush)).value
    return num_tokens


def _with_tenant_names(session: Session, rows: list[FlushRow]) -> list[FlushOut]:
    names = private_tenant_names(session, {row.tenant for row in rows if row.tenant})
    flushes = [FlushOut.model_validate(row) for row in rows]
    for flush in flushes:
        if flush.tenant:
            flush.tenant_name = names.get(flush.tenant, flush.tenant)
    return flushes
