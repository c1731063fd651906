"""Creates, changes, rotates and revokes keys."""

import time
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from admin.audit.changes import describe_changes
from admin.audit.models import AuditRow
from admin.db.database import Database
from admin.fields import Page, Paging, is_id
from admin.keys.changes import KeyChanges
from admin.keys.models import KeyChange, KeyOut, KeyRow, KeyWithSecret, NewKey
from admin.keys.publisher import KeyPublisher
from admin.keys.rules import check_within_tenant
from admin.keys.store import add_key, add_tenant, find_tenant
from admin.people.models import PersonRow
from admin.tenants.reach import Reach, forbidden
from admin.usage.budgets import Budgets
from admin.usage.spending import key_spending
from admin.workers.ingest import Ingester
from appliance.access.journal import Audit
from appliance.access.keys import ANONYMOUS, Scope, digest, new_secret, prefix
from appliance.web.errors import conflict, invalid, not_found

_MAX_KEYS_OF_LEAD = 1000  # In their tenant.
_MAX_KEYS_OF_MEMBER = 50


class Keys:
    """The keys in the database. Each change is published before its call returns."""

    def __init__(
        self, database: Database, publisher: KeyPublisher, ingester: Ingester, budgets: Budgets
    ) -> None:
        self._database = database
        self._publisher = publisher
        self._ingester = ingester
        self._budgets = budgets
        self._changes = KeyChanges(database, publisher, ingester)

    def create(self, body: NewKey, reach: Reach, entry: Audit) -> KeyWithSecret:
        secret = new_secret()
        body.tenant = reach.confine(body.tenant)
        with self._changes.transaction() as (session, revision):
            self._check_name_is_free(session, body.name, reach)
            self._check_count(session, reach)
            row = add_key(
                session,
                revision,
                name=body.name,
                scopes=[Scope.INFERENCE],
                digest=digest(secret),
                prefix=prefix(secret),
            )
            if reach.owner:
                row.owner = reach.owner
                lapse = select(PersonRow.keys_lapse_at).filter_by(id=reach.owner)
                row.lapses_at = session.exec(lapse).one()
            detail = _apply(session, row, body, reach, revision)
            session.add(_audit_row(entry, row, detail))
            (key,) = self.show(session, [row])
        return KeyWithSecret(**key.model_dump(), secret=secret)

    def search(
        self, text: str | None, filters: dict[str, str | None], reach: Reach, paging: Paging
    ) -> Page[KeyOut]:
        self._ingester.ingest()
        given = {name: value for name, value in filters.items() if value is not None}
        query = self._valid_keys(reach).filter_by(**given)
        if text:
            columns = KeyRow.name, KeyRow.tenant, KeyRow.id, KeyRow.prefix
            matches = [col(column).icontains(text, autoescape=True) for column in columns]
            owners = select(PersonRow.id).where(
                col(PersonRow.name).icontains(text, autoescape=True)
            )
            query = query.where(sa.or_(*matches, col(KeyRow.owner).in_(owners)))
        with self._database.read() as session:
            rows, cursor = paging.fetch(session, query, KeyRow.number)
            return Page(data=self.show(session, rows), next_cursor=cursor)

    def get(self, key_id: str, reach: Reach) -> KeyOut:
        self._ingester.ingest()
        with self._database.read() as session:
            return self.show(session, [self._find(session, key_id, reach)])[0]

    def update(self, key_id: str, body: KeyChange, reach: Reach, entry: Audit) -> KeyOut:
        if "tenant" in body.model_fields_set:
            body.tenant = reach.confine(body.tenant)
        with self._changes.transaction() as (session, revision):
            row = self._find(session, key_id, reach)
            old_tenant = row.tenant
            was_permanent_admin = row.is_admin and not row.expires_at
            sets_scopes = "scopes" in body.model_fields_set
            changes_admin = sets_scopes and row.is_admin != (Scope.ADMIN in body.scopes)
            if changes_admin and _is_operator_given(row):
                raise conflict("this key's flag decides whether it is an admin key", "scopes")
            if body.name and body.name != row.name:
                self._check_name_is_free(session, body.name, reach)
            detail = _apply(session, row, body, reach, revision)
            if row.owner and (row.tenant != old_tenant or row.scopes != [Scope.INFERENCE]):
                raise conflict("a person's own key keeps its tenant and its scope: make another")
            row.revision = revision
            if was_permanent_admin:
                self._check_an_admin_remains(session)
            if detail:
                audit = _audit_row(entry, row, detail)
                if row.tenant != old_tenant:  # It names two tenants, so neither's lead may read it.
                    audit.tenant = ""
                session.add(audit)
        return self.get(key_id, reach)

    def rotate(
        self, key_id: str, grace_seconds: float, reach: Reach, entry: Audit
    ) -> KeyWithSecret:
        secret = new_secret()
        with self._changes.transaction() as (session, revision):
            row = self._find(session, key_id, reach)
            now = time.time()
            if _is_operator_given(row):
                raise conflict("this key's secret was given at the start: change it there")
            if row.owner and reach.tenant:
                raise forbidden("key_id", "only its owner may know this key's secret: revoke it")
            if row.valid_until and row.valid_until <= now:
                raise conflict("this key has expired, and so would a new secret: extend it first")
            grace_end = now + grace_seconds
            old_digest = row.digest
            in_grace = {old: min(end, grace_end) for old, end in row.earlier.items() if end > now}
            row.earlier = in_grace | {old_digest: grace_end}
            row.digest = digest(secret)
            row.prefix = prefix(secret)
            row.local = False
            row.revision = revision
            session.add(_audit_row(entry, row, f"grace of {grace_seconds:g} s"))
            (key,) = self.show(session, [row])
        self._publisher.rewrite_key_file(old_digest, secret)
        return KeyWithSecret(**key.model_dump(), secret=secret)

    def revoke(self, key_id: str, reach: Reach, entry: Audit) -> None:
        with self._changes.transaction() as (session, revision):
            row = self._find(session, key_id, reach)
            row.revoked_at = time.time()
            row.revision = revision
            if row.is_admin and not row.expires_at:
                self._check_an_admin_remains(session)
            session.add(_audit_row(entry, row, ""))

    def show(self, session: Session, rows: list[KeyRow]) -> list[KeyOut]:
        now = time.time()
        spending = key_spending(
            session, now, [row.id for row in rows], {row.period for row in rows}
        )
        owners = col(PersonRow.id).in_({row.owner for row in rows if row.owner})
        names = dict(session.exec(select(PersonRow.id, PersonRow.name).where(owners)).all())
        keys = [KeyOut.model_validate(row) for row in rows]
        for key, row in zip(keys, rows, strict=True):
            used = spending.of(row.id, row.period)
            key.budget_used = used.tokens
            key.spent = used.cost
            key.is_refusing = self._budgets.is_refusing(row.id)
            key.owner_name = names.get(row.owner or "")
            grace_end = max(row.earlier.values(), default=0)
            if grace_end > now:
                key.grace_ends_at = datetime.fromtimestamp(grace_end, UTC)
        return keys

    def _valid_keys(self, reach: Reach) -> SelectOfScalar[KeyRow]:
        """A query of the keys in reach that are not revoked, and that work on this appliance."""
        query = select(KeyRow).filter_by(revoked_at=None, is_session=False)
        if reach.tenant is None:
            is_named = col(KeyRow.digest).in_(self._publisher.local_digests)
            return query.where(~col(KeyRow.local) | is_named)
        only_infers = sa.cast(KeyRow.scopes, sa.String) == f'["{Scope.INFERENCE}"]'
        query = query.filter_by(tenant=reach.tenant, local=False).where(only_infers)
        return query if reach.owner is None else query.filter_by(owner=reach.owner)

    def _find(self, session: Session, key_id: str, reach: Reach) -> KeyRow:
        row = session.exec(self._valid_keys(reach).where(KeyRow.id == key_id)).first()
        if row is None:
            raise not_found("key", key_id)
        return row

    def _check_name_is_free(self, session: Session, name: str, reach: Reach) -> None:
        """Only the keys in reach count, or the answer would tell of other tenants' keys."""
        if is_id("key", name):
            raise invalid("name", "this has the form of a key's id, and could be taken for one")
        if session.exec(self._valid_keys(reach).where(KeyRow.name == name)).first():
            raise conflict(f"a key is already named {name!r}", "name")

    def _check_count(self, session: Session, reach: Reach) -> None:
        if reach.tenant:
            limit = _MAX_KEYS_OF_MEMBER if reach.owner else _MAX_KEYS_OF_LEAD
            if session.exec(self._valid_keys(reach).offset(limit - 1).limit(1)).first():
                raise conflict(f"there are {limit:,} keys: revoke one")

    def _check_an_admin_remains(self, session: Session) -> None:
        permanent = self._valid_keys(Reach()).filter_by(is_admin=True, expires_at=None)
        if not session.exec(permanent).first():
            raise conflict("this is the last admin key that does not expire: create another first")


def _is_operator_given(row: KeyRow) -> bool:
    """Whether an operator chose the secret, in a flag or a file. Such a key has no prefix."""
    return row.local and not row.prefix


def _apply(session: Session, row: KeyRow, body: KeyChange, reach: Reach, revision: int) -> str:
    """Changes a row, makes its tenant if that is new, and returns the changes in words."""
    before = _audited_fields(row)
    _assign(row, body.model_dump(exclude_unset=True))
    changed = {name: new for name, new in _audited_fields(row).items() if new != before[name]}
    tenant = find_tenant(session, row.tenant)
    if reach.tenant:
        check_within_tenant(row, changed, tenant)
    if Scope.TENANT in row.scopes and row.tenant in (row.id, ANONYMOUS.tenant):
        raise invalid("tenant", "a lead's key must name the tenant that it leads")
    if not (tenant or row.tenant == ANONYMOUS.tenant or session.get(KeyRow, row.tenant)):
        add_tenant(session, revision, row.tenant, "tenant")
    return describe_changes(before, changed)


def _assign(row: KeyRow, fields: dict[str, Any]) -> None:
    if fields.get("expires_at"):
        fields["expires_at"] = fields["expires_at"].timestamp()
    if "tenant" in fields:
        fields["tenant"] = fields["tenant"] or row.id
    if "scopes" in fields:
        fields["scopes"] = list(dict.fromkeys(map(str, fields["scopes"])))
        fields["is_admin"] = Scope.ADMIN in fields["scopes"]
    row.sqlmodel_update(fields)


def _audited_fields(row: KeyRow) -> dict[str, Any]:
    fields = KeyOut.model_validate(row).model_dump(mode="json", include={*KeyChange.model_fields})
    return fields | {"tenant": None if row.tenant == row.id else row.tenant}


def _audit_row(entry: Audit, key: KeyRow, detail: str) -> AuditRow:
    tenant = key.tenant if key.scopes == [Scope.INFERENCE] else ""  # Its leads see no other key.
    return AuditRow.of(entry, target=key.id, target_name=key.name, tenant=tenant, detail=detail)
