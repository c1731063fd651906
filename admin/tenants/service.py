"""Finds the tenant that a name means.

A shared tenant's id is the name that its keys were given. A key made without one has a private
tenant, whose id is the key's id, and which reports and the console call by the key's name.
"""

from collections.abc import Collection

from sqlmodel import Session, col, select

from admin.db.database import Database
from admin.keys.models import KeyRow
from admin.keys.publisher import KeyPublisher
from admin.usage.models import UsageRow
from admin.workers.ingest import Ingester
from appliance.access.keys import ANONYMOUS
from appliance.access.periods import Period
from appliance.web.errors import conflict


class Tenants:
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
            shared = "; to mean the shared tenant, rename that key" if is_id else ""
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
    query = select(KeyRow.id, KeyRow.name).where(col(KeyRow.id).in_(tenants))
    return dict(session.exec(query).all())


def _exists(session: Session, tenant: str) -> bool:
    """Whether any key is in the tenant, or any usage was ever charged to it."""
    members = select(KeyRow.id).filter_by(tenant=tenant)
    usage = select(UsageRow.key_id).filter_by(period=Period.LIFE.value, tenant=tenant)
    return tenant == ANONYMOUS.tenant or any(
        session.exec(query.limit(1)).first() for query in (members, usage)
    )
