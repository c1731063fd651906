"""Creates, changes and deletes tenants."""

import time
from typing import Any

import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.alerts.models import AlertRow
from admin.alerts.signing import new_webhook_secret
from admin.audit.changes import describe_changes
from admin.audit.models import AuditRow
from admin.db.database import Database
from admin.fields import Page, Paging
from admin.keys.changes import KeyChanges
from admin.keys.models import KeyRow
from admin.keys.store import add_tenant, find_tenant
from admin.people.roles import Roles
from admin.tenants.models import NewTenant, TenantChange, TenantOut, TenantRow, TenantWithSecret
from admin.tenants.reach import Reach
from admin.usage.budgets import Budgets
from admin.usage.spending import tenant_spending
from admin.workers.ingest import Ingester
from appliance.access.journal import Audit
from appliance.access.keys import ANONYMOUS
from appliance.web.errors import conflict, invalid, not_found

_IS_LIVE_KEY = col(KeyRow.revoked_at).is_(None) & ~col(KeyRow.is_session)


class Tenants:
    """The tenants in the database. Each change is published before its call returns."""

    def __init__(
        self,
        database: Database,
        changes: KeyChanges,
        ingester: Ingester,
        budgets: Budgets,
        roles: Roles,
    ) -> None:
        self._database = database
        self._changes = changes
        self._ingester = ingester
        self._budgets = budgets
        self._roles = roles

    def create(self, body: NewTenant, entry: Audit) -> TenantWithSecret:
        if body.name == ANONYMOUS.tenant:
            raise invalid("name", "callers with no key have this tenant, which takes no limits")
        with self._changes.transaction() as (session, revision):
            if find_tenant(session, body.name):
                raise conflict(f"a tenant is already named {body.name!r}", "name")
            row = add_tenant(session, revision, body.name)
            secret = _apply(session, row, body, entry)
            if row.lead_groups or row.member_groups:
                self._roles.apply_to_all(session, revision, entry)
        return TenantWithSecret(**self.get(row.name, Reach()).model_dump(), webhook_secret=secret)

    def search(self, text: str | None, reach: Reach, paging: Paging) -> Page[TenantOut]:
        self._ingester.ingest()
        query = select(TenantRow)
        if reach.tenant:
            query = query.filter_by(name=reach.tenant)
        if text:
            query = query.where(col(TenantRow.name).icontains(text, autoescape=True))
        with self._database.read() as session:
            rows, cursor = paging.fetch(session, query, TenantRow.number)
            return Page(data=self.show(session, rows), next_cursor=cursor)

    def get(self, name: str, reach: Reach) -> TenantOut:
        reach.confine(name)
        self._ingester.ingest()
        with self._database.read() as session:
            return self.show(session, [_find(session, name)])[0]

    def update(self, name: str, body: TenantChange, entry: Audit) -> TenantWithSecret:
        with self._changes.transaction() as (session, revision):
            row = _find(session, name)
            row.revision = revision
            groups = row.lead_groups, row.member_groups
            secret = _apply(session, row, body, entry)
            if groups != (row.lead_groups, row.member_groups):
                self._roles.apply_to_all(session, revision, entry)
        return TenantWithSecret(**self.get(name, Reach()).model_dump(), webhook_secret=secret)

    def delete(self, name: str, entry: Audit) -> None:
        """Its usage stays, for statements. People who are signed in to it are signed out."""
        with self._changes.transaction() as (session, revision):
            row = _find(session, name)
            keys = select(KeyRow).filter_by(tenant=name, revoked_at=None).order_by(KeyRow.id)
            for key in session.exec(keys).all():
                if not key.is_session:
                    raise conflict(f"{name!r} has keys, such as {key.name!r}: revoke or move them")
                key.revoked_at = time.time()
                key.revision = revision
                session.flush()
            session.exec(sa.delete(AlertRow).filter_by(tenant=name))
            session.delete(row)
            session.add(AuditRow.of(entry, target=name, tenant=name))
            if row.lead_groups or row.member_groups:
                self._roles.apply_to_all(session, revision, entry)

    def show(self, session: Session, rows: list[TenantRow]) -> list[TenantOut]:
        names = [row.name for row in rows]
        spending = tenant_spending(session, time.time(), names, {row.period for row in rows})
        counts = select(KeyRow.tenant, sa.func.count()).group_by(KeyRow.tenant)
        num_keys = dict(
            session.exec(counts.where(_IS_LIVE_KEY, col(KeyRow.tenant).in_(names))).all()
        )
        tenants = [TenantOut.model_validate(row) for row in rows]
        for tenant, row in zip(tenants, rows, strict=True):
            used = spending.of(row.name, row.period)
            tenant.budget_used = used.tokens
            tenant.spent = used.cost
            tenant.is_refusing = self._budgets.is_refusing(row.id)
            tenant.num_keys = num_keys.get(row.name, 0)
        return tenants


def _apply(session: Session, row: TenantRow, body: TenantChange, entry: Audit) -> str | None:
    """Changes a row, and returns the secret of its webhook if that is new."""
    fields: dict[str, Any] = body.model_dump(mode="json", exclude_unset=True, exclude={"name"})
    before = row.model_dump()
    row.sqlmodel_update(fields)
    detail = describe_changes(before, fields, secret_fields={"webhook_url"})
    if detail or isinstance(body, NewTenant):
        session.add(AuditRow.of(entry, target=row.name, tenant=row.name, detail=detail))
    if row.webhook_url == before["webhook_url"]:
        return None
    row.webhook_secret = new_webhook_secret() if row.webhook_url else None
    return row.webhook_secret


def _find(session: Session, name: str) -> TenantRow:
    row = find_tenant(session, name)
    if row is None:
        raise not_found("tenant", name)
    return row
