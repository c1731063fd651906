"""Creates, changes, rotates and revokes keys."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import sqlalchemy as sa
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from admin.audit.models import AuditRow
from admin.db.database import Database
from admin.fields import Page, Paging
from admin.keys.models import KeyChange, KeyOut, KeyRow, KeyWithSecret, NewKey
from admin.keys.publisher import KeyPublisher
from admin.keys.store import add_key, next_revision
from admin.usage.models import current_spending
from admin.workers.ingest import Ingester
from appliance.access.journal import Audit
from appliance.access.keys import Scope, digest, new_secret, prefix
from appliance.access.periods import Period
from appliance.web.errors import conflict, not_found


class Keys:
    """The keys in the database. Each change is published before its call returns."""

    def __init__(self, database: Database, publisher: KeyPublisher, ingester: Ingester) -> None:
        self._database = database
        self._publisher = publisher
        self._ingester = ingester

    def create(self, body: NewKey, entry: Audit) -> KeyWithSecret:
        secret = new_secret()
        with self._change() as (session, revision):
            self._check_name_is_free(session, body.name)
            row = add_key(
                session,
                revision,
                name=body.name,
                scopes=[],
                digest=digest(secret),
                prefix=prefix(secret),
            )
            _assign(row, body.model_dump())
            session.add(AuditRow.of(entry, target=row.id, detail=_audit_detail(body)))
        return KeyWithSecret(**KeyOut.model_validate(row).model_dump(), secret=secret)

    def search(
        self, text: str | None, filters: dict[str, str | None], paging: Paging
    ) -> Page[KeyOut]:
        self._ingester.ingest()
        given = {name: value for name, value in filters.items() if value is not None}
        query = self._valid_keys().filter_by(**given)
        if text:
            columns = KeyRow.name, KeyRow.tenant, KeyRow.id, KeyRow.prefix
            query = query.where(sa.or_(*(col(c).icontains(text, autoescape=True) for c in columns)))
        with self._database.read() as session:
            rows, cursor = paging.fetch(session, query, KeyRow.number)
            return Page(data=_with_budget_used(session, rows), next_cursor=cursor)

    def get(self, key_id: str) -> KeyOut:
        self._ingester.ingest()
        with self._database.read() as session:
            return _with_budget_used(session, [self._find(session, key_id)])[0]

    def update(self, key_id: str, body: KeyChange, entry: Audit) -> KeyOut:
        with self._change() as (session, revision):
            row = self._find(session, key_id)
            was_permanent_admin = row.is_admin and not row.expires_at
            sets_scopes = "scopes" in body.model_fields_set
            changes_admin = sets_scopes and row.is_admin != (Scope.ADMIN in body.scopes)
            if changes_admin and _is_operator_given(row):
                raise conflict("this key's flag decides whether it is an admin key", "scopes")
            if body.name and body.name != row.name:
                self._check_name_is_free(session, body.name)
            _assign(row, body.model_dump(exclude_unset=True))
            row.revision = revision
            if was_permanent_admin:
                self._check_an_admin_remains(session)
            session.add(AuditRow.of(entry, target=row.id, detail=_audit_detail(body)))
            return _with_budget_used(session, [row])[0]

    def rotate(self, key_id: str, grace_seconds: float, entry: Audit) -> KeyWithSecret:
        secret = new_secret()
        with self._change() as (session, revision):
            row = self._find(session, key_id)
            if _is_operator_given(row):
                raise conflict("this key's secret was given at the start: change it there")
            now = time.time()
            grace_end = now + grace_seconds
            old_digest = row.digest
            in_grace = {old: min(end, grace_end) for old, end in row.earlier.items() if end > now}
            row.earlier = in_grace | {old_digest: grace_end}
            row.digest = digest(secret)
            row.prefix = prefix(secret)
            row.local = False
            row.revision = revision
            session.add(AuditRow.of(entry, target=row.id, detail=f"grace of {grace_seconds:g} s"))
            (key,) = _with_budget_used(session, [row])
        self._publisher.rewrite_key_file(old_digest, secret)
        return KeyWithSecret(**key.model_dump(), secret=secret)

    def revoke(self, key_id: str, entry: Audit) -> None:
        with self._change() as (session, revision):
            row = self._find(session, key_id)
            row.revoked_at = time.time()
            row.revision = revision
            if row.is_admin and not row.expires_at:
                self._check_an_admin_remains(session)
            session.add(AuditRow.of(entry, target=row.id, detail=row.name))

    @contextmanager
    def _change(self) -> Iterator[tuple[Session, int]]:
        """A transaction and its new revision. The change is published after the commit."""
        with suppress(sa.exc.SQLAlchemyError, OSError):  # Nothing may stand in a revoke's way.
            self._ingester.ingest()  # So that the audit log is in order of time.
        with self._database.write() as session:
            yield session, next_revision(session)
        self._publisher.sync()

    def _valid_keys(self) -> SelectOfScalar[KeyRow]:
        """A query of the keys that are not revoked, and that work on this appliance."""
        works_here = ~col(KeyRow.local) | col(KeyRow.digest).in_(self._publisher.local_digests)
        return select(KeyRow).where(col(KeyRow.revoked_at).is_(None), works_here)

    def _find(self, session: Session, key_id: str) -> KeyRow:
        row = session.exec(self._valid_keys().where(KeyRow.id == key_id)).first()
        if row is None:
            raise not_found("key", key_id)
        return row

    def _check_name_is_free(self, session: Session, name: str) -> None:
        if session.exec(self._valid_keys().where(KeyRow.name == name)).first():
            raise conflict(f"a key is already named {name!r}", "name")

    def _check_an_admin_remains(self, session: Session) -> None:
        permanent = self._valid_keys().where(col(KeyRow.is_admin), col(KeyRow.expires_at).is_(None))
        if not session.exec(permanent).first():
            raise conflict("this is the last admin key that does not expire: create another first")


def _is_operator_given(row: KeyRow) -> bool:
    """Whether an operator chose the secret, in a flag or a file. Such a key has no prefix."""
    return row.local and not row.prefix


def _assign(row: KeyRow, fields: dict[str, Any]) -> None:
    if fields.get("expires_at"):
        fields["expires_at"] = fields["expires_at"].timestamp()
    if "tenant" in fields:
        fields["tenant"] = fields["tenant"] or row.id
    if "scopes" in fields:
        fields["scopes"] = list(dict.fromkeys(map(str, fields["scopes"])))
        fields["is_admin"] = Scope.ADMIN in fields["scopes"]
    row.sqlmodel_update(fields)


def _audit_detail(body: KeyChange) -> str:
    return json.dumps(body.model_dump(mode="json", exclude_unset=True), ensure_ascii=False)[:2000]


def _with_budget_used(session: Session, rows: list[KeyRow]) -> list[KeyOut]:
    periods = {Period(row.budget_period or Period.LIFE) for row in rows}
    spending = current_spending(session, time.time(), [row.id for row in rows], periods)
    spent = {(one.key_id, one.period): one.tokens for one in spending}
    keys = [KeyOut.model_validate(row) for row in rows]
    for key in keys:
        key.budget_used = spent.get((key.id, Period(key.budget_period or Period.LIFE)), 0)
    return keys
