"""Finds the tenant that a name means.

A shared tenant's id is the name that its keys were given. A key made without one has a private
tenant, whose id is the key's id, and which reports and the console call by the key's name.
"""

from collections.abc import Collection
from typing import Any

import sqlalchemy as sa
from sqlalchemy.orm import aliased
from sqlmodel import Session, col, select

from admin.db.database import Database
from admin.keys.models import KeyRow
from admin.keys.publisher import KeyPublisher
from admin.tenants.models import TenantRow
from admin.usage.models import UsageRow, per_tenant
from admin.workers.ingest import Ingester
from appliance.access.keys import ANONYMOUS
from appliance.access.periods import Period
from appliance.web.errors import conflict


class TenantNames:
    """The resolver of the tenant names that operators type."""

    def __init__(self, database: Database, publisher: KeyPublisher, ingester: Ingester) -> None:
        self._database = database
        self._publisher = publisher
        self._ingester = ingester

    def find(self, name: str, covers_past: bool = False) -> str | None:
        """The id of the tenant with this id or name, if any. An ambiguous name gets 409.

        The private tenant of a key that was revoked or moved yields its name to a newer key's,
        unless the question `covers_past`, where that would hide part of the answer.
        """
        self._ingester.ingest()  # A tenant that its keys have left is known only by its usage.
        with self._database.read() as session:
            if shared_name := session.exec(select(TenantRow.name).filter_by(id=name)).first():
                return shared_name
            is_id = _exists(session, name)
            if is_id and private_tenant_names(session, [name]):  # A key's id is never ambiguous.
                return name
            keys = session.exec(select(KeyRow).filter_by(name=name)).all()
            owners = [key for key in keys if _exists(session, key.id)]
        in_use = [key.id for key in owners if self._uses_private_tenant(key)]
        if is_id:
            found = [name, *in_use]
        elif in_use and not covers_past:
            found = in_use
        else:
            found = [key.id for key in owners]
        if len(found) > 1:
            key_ids = ", ".join(tenant for tenant in found if tenant != name)
            shared = "; and the shared tenant by the id that /tenants shows" if is_id else ""
            raise conflict(
                f"{len(found)} tenants are called {name!r}: "
                f"name a key's own tenant by the key's id ({key_ids}){shared}",
                "tenant",
            )
        return found[0] if found else None

    def for_filter(self, name: str | None, covers_past: bool = False) -> str | None:
        """The id to filter by. An unknown name stays as it is, and so matches nothing."""
        if name is None:
            return None
        return self.find(name, covers_past) or name

    def _uses_private_tenant(self, key: KeyRow) -> bool:
        works_here = not key.local or key.digest in self._publisher.local_digests
        return key.tenant == key.id and not key.revoked_at and works_here


def private_tenant_names(session: Session, tenants: Collection[str]) -> dict[str, str]:
    """The name by id of each of these tenants that is a key's own."""
    keys = select(KeyRow.id).where(col(KeyRow.id).in_(tenants)).subquery()
    return dict(session.exec(select(keys.c.id, shown_name(keys.c.id))).all())


def shown_name(tenant: Any) -> sa.ColumnElement[str]:
    """What reports call the tenant in a column. A name that others have too gets its key's id."""
    key = aliased(KeyRow)
    other = aliased(KeyRow)
    is_shared = sa.exists().where(col(TenantRow.name) == key.name)
    is_reused = sa.exists().where(col(other.name) == key.name, col(other.id) != key.id)
    with_id = col(key.name) + " (" + col(key.id) + ")"
    name = sa.select(sa.case((is_shared | is_reused, with_id), else_=key.name))
    return sa.func.coalesce(name.where(col(key.id) == tenant).scalar_subquery(), tenant)


def _exists(session: Session, tenant: str) -> bool:
    """Whether the tenant was made, or any key is in it, or any usage was ever charged to it."""
    members = select(KeyRow.id).filter_by(tenant=tenant)
    made = select(TenantRow.id).filter_by(name=tenant)
    usage = select(UsageRow.tenant).filter_by(period=per_tenant(Period.LIFE), tenant=tenant)
    return tenant == ANONYMOUS.tenant or any(
        session.exec(query.limit(1)).first() for query in (made, members, usage)
    )
