"""The queries on keys and tenants that several services and the maintenance commands share."""

import time

import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.fields import addressable, is_id, new_id
from admin.keys.models import KeyRow, RevisionRow
from admin.tenants.models import TenantRow
from appliance.access.keys import Scope
from appliance.web.errors import invalid


def next_revision(session: Session, epoch: str | None = None) -> int:
    """Counts a change to keys, adapters or aliases, and locks them until the transaction ends."""
    change = sa.update(RevisionRow).values(revision=RevisionRow.revision + 1)
    if epoch:
        change = change.values(epoch=epoch)
    revision: int = (
        session.connection().execute(change.returning(col(RevisionRow.revision))).scalar_one()
    )
    return revision


def add_key(
    session: Session, revision: int, *, name: str, scopes: list[str], digest: str, prefix: str
) -> KeyRow:
    """Adds a key with a private tenant and no limits. The caller holds `next_revision`'s lock."""
    key_id = new_id("key")
    row = KeyRow(
        id=key_id,
        number=_next_number(session),
        revision=revision,
        name=name,
        tenant=key_id,
        scopes=scopes,
        is_admin=Scope.ADMIN in scopes,
        prefix=prefix,
        digest=digest,
        created_at=time.time(),
    )
    session.add(row)
    return row


def add_tenant(session: Session, revision: int, name: str, param: str = "name") -> TenantRow:
    """Adds a tenant with no limits. The caller holds `next_revision`'s lock."""
    if is_id("tenant", name):
        raise invalid(param, "this has the form of a tenant's id: give a name")
    try:
        addressable(name)
    except ValueError as error:
        raise invalid(param, str(error)) from None
    row = TenantRow(
        id=new_id("tenant"),
        number=_next_number(session),
        revision=revision,
        name=name,
        created_at=time.time(),
    )
    session.add(row)
    return row


def find_tenant(session: Session, name: str) -> TenantRow | None:
    return session.exec(select(TenantRow).filter_by(name=name)).first()


def _next_number(session: Session) -> int:
    """A row of the quota table that no key or tenant has."""
    lasts = [select(sa.func.max(table.number)) for table in (KeyRow, TenantRow)]
    return max(session.exec(last).one() or 0 for last in lasts) + 1
