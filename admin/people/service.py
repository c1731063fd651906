"""Lists people, and revokes all that one of them holds."""

import time

import sqlalchemy as sa
from sqlmodel import col, select

from admin.audit.models import AuditRow
from admin.db.database import Database
from admin.fields import Page, Paging
from admin.keys.changes import KeyChanges
from admin.keys.models import KeyRow
from admin.keys.store import next_revision
from admin.people.models import PersonOut, PersonRow
from admin.people.roles import Roles, end_key
from admin.tenants.reach import Reach
from appliance.access.journal import Audit
from appliance.web.errors import not_found


class People:
    """The people who have signed in."""

    def __init__(self, database: Database, changes: KeyChanges, roles: Roles) -> None:
        self._database = database
        self._changes = changes
        self._roles = roles

    def search(
        self, text: str | None, tenant: str | None, reach: Reach, paging: Paging
    ) -> Page[PersonOut]:
        tenant = reach.confine(tenant)
        in_reach = _keys_in_reach(tenant, reach)
        query = select(PersonRow)
        if tenant:
            query = query.where(col(PersonRow.id).in_(select(KeyRow.owner).where(in_reach)))
        if text:
            matches = col(PersonRow.name).icontains(text, autoescape=True)
            query = query.where(matches | (col(PersonRow.id) == text))
        with self._database.read() as session:
            rows, cursor = paging.fetch(session, query, PersonRow.number)
            is_listed = col(KeyRow.owner).in_([row.id for row in rows])
            counts = select(KeyRow.owner, sa.func.count()).group_by(col(KeyRow.owner))
            counts = counts.where(in_reach, is_listed, ~col(KeyRow.is_session))
            num_keys = dict(session.exec(counts).all())
        people = [PersonOut.model_validate(row) for row in rows]
        for person in people:
            person.num_keys = num_keys.get(person.id, 0)
        return Page(data=people, next_cursor=cursor)

    def revoke_keys(self, person_id: str, tenant: str | None, reach: Reach, entry: Audit) -> None:
        tenant = reach.confine(tenant)
        with self._changes.transaction() as (session, revision):
            person = session.exec(select(PersonRow).filter_by(id=person_id)).first()
            query = select(KeyRow).filter_by(owner=person_id).where(_keys_in_reach(tenant, reach))
            keys = session.exec(query.order_by(KeyRow.id)).all()
            if person is None or (tenant and not keys):
                raise not_found("person", person_id)
            for key in keys:
                end_key(session, key, revision, entry, f"with all that {person.name} holds")
            session.add(
                AuditRow.of(entry, target=person.id, target_name=person.name, tenant=tenant or "")
            )

    def apply_flags(self) -> None:
        """Ends what the flags of this start no longer allow, before any key is published."""
        entry = Audit(actor="host", actor_name="serve", action="", port="host", time=time.time())
        with self._database.write() as session:
            if session.exec(select(PersonRow.id).limit(1)).first():
                self._roles.apply_to_all(session, next_revision(session), entry)


def _keys_in_reach(tenant: str | None, reach: Reach) -> sa.ColumnElement[bool]:
    """Whether a key or session is live and in a tenant. No lead reaches an admin's session."""
    wanted: sa.ColumnElement[bool] = col(KeyRow.revoked_at).is_(None)
    if tenant:
        wanted &= col(KeyRow.tenant) == tenant
    if reach.tenant:
        wanted &= ~col(KeyRow.is_admin)
    return wanted
