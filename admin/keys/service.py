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
    def __init__(self, database: Database, publisher: KeyPublisher, ingester: Ingester) -> None:
        self._database = database
        self._publisher = publisher
        self._ingester = ingester

    def create(self, body: NewKey, entry: Audit) -> KeyWithSecret:
        secret = new_secret()
        with self._change() as (session, revision):
            self._check_name(session, body.name)
            row = add_key(session, revision, body.name, [], digest(secret), prefix(secret))
            _assign(row, body.model_dump())
            session.add(AuditRow.of(entry, target=row.id, detail=_sent(body)))
        return KeyWithSecret(**KeyOut.model_validate(row).model_dump(), secret=secret)

    def search(
        self, text: str | None, equal: dict[str, str | None], paging: Paging
    ) -> Page[KeyOut]:
        self._ingester.ingest()
        query = self._valid().filter_by(**{k: v for k, v in equal.items() if v is not None})
        if text:
            columns = KeyRow.name, KeyRow.tenant, KeyRow.id, KeyRow.prefix
            query = query.where(sa.or_(*(col(c).icontains(text, autoescape=True) for c in columns)))
        with self._database.read() as session:
            rows, cursor = paging.fetch(session, query, KeyRow.number)
            return Page(data=_shown(session, rows), next_cursor=cursor)

    def get(self, key_id: str) -> KeyOut:
        self._ingester.ingest()
        with self._database.read() as session:
            return _shown(session, [self._find(session, key_id)])[0]

    def update(self, key_id: str, body: KeyChange, entry: Audit) -> KeyOut:
        with self._change() as (session, revision):
            row = self._find(session, key_id)
            was_lasting_admin = row.is_admin and not row.expires_at
            if (
                "scopes" in body.model_fields_set
                and row.local
                and not row.prefix
                and row.is_admin != (Scope.ADMIN in body.scopes)
            ):
                raise conflict("this key's flag decides whether it is an admin key", "scopes")
            if body.name and body.name != row.name:
                self._check_name(session, body.name)
            _assign(row, body.model_dump(exclude_unset=True))
            row.revision = revision
            if was_lasting_admin:
                self._check_an_admin_remains(session)
            session.add(AuditRow.of(entry, target=row.id, detail=_sent(body)))
            return _shown(session, [row])[0]

    def rotate(self, key_id: str, grace: float, entry: Audit) -> KeyWithSecret:
        secret = new_secret()
        with self._change() as (session, revision):
            row = self._find(session, key_id)
            if row.local and not row.prefix:
                raise conflict("this key's secret was given at the start: change it there")
            now, old = time.time(), row.digest
            still_open = {d: min(end, now + grace) for d, end in row.earlier.items() if end > now}
            row.earlier = still_open | {old: now + grace}
            row.digest, row.prefix = digest(secret), prefix(secret)
            row.local, row.revision = False, revision
            session.add(AuditRow.of(entry, target=row.id, detail=f"grace of {grace:g} s"))
            shown = _shown(session, [row])[0]
        self._publisher.rewrite_key_file(old, secret)
        return KeyWithSecret(**shown.model_dump(), secret=secret)

    def revoke(self, key_id: str, entry: Audit) -> None:
        with self._change() as (session, revision):
            row = self._find(session, key_id)
            row.revoked_at, row.revision = time.time(), revision
            if row.is_admin and not row.expires_at:
                self._check_an_admin_remains(session)
            session.add(AuditRow.of(entry, target=row.id, detail=row.name))

    @contextmanager
    def _change(self) -> Iterator[tuple[Session, int]]:
        with suppress(sa.exc.SQLAlchemyError, OSError):  # Nothing may stand in a revoke's way.
            self._ingester.ingest()  # So that the audit log is in order of time.
        with self._database.write() as session:
            yield session, next_revision(session)
        self._publisher.sync()

    def _valid(self) -> SelectOfScalar[KeyRow]:
        opens_us = ~col(KeyRow.local) | col(KeyRow.digest).in_(self._publisher.local_digests)
        return select(KeyRow).where(col(KeyRow.revoked_at).is_(None), opens_us)

    def _find(self, session: Session, key_id: str) -> KeyRow:
        row = session.exec(self._valid().where(KeyRow.id == key_id)).first()
        if row is None:
            raise not_found("key", key_id)
        return row

    def _check_name(self, session: Session, name: str) -> None:
        if session.exec(self._valid().where(KeyRow.name == name)).first():
            raise conflict(f"a key is already named {name!r}", "name")

    def _check_an_admin_remains(self, session: Session) -> None:
        lasting = self._valid().where(col(KeyRow.is_admin), col(KeyRow.expires_at).is_(None))
        if not session.exec(lasting).first():
            raise conflict("this is the last admin key that does not expire: create another first")


def _assign(row: KeyRow, fields: dict[str, Any]) -> None:
    if fields.get("expires_at"):
        fields["expires_at"] = fields["expires_at"].timestamp()
    if "tenant" in fields:
        fields["tenant"] = fields["tenant"] or row.id
    if "scopes" in fields:
        fields["scopes"] = list(dict.fromkeys(map(str, fields["scopes"])))
        fields["is_admin"] = Scope.ADMIN in fields["scopes"]
    row.sqlmodel_update(fields)


def _sent(body: KeyChange) -> str:
    return json.dumps(body.model_dump(mode="json", exclude_unset=True), ensure_ascii=False)[:2000]


def _shown(session: Session, rows: list[KeyRow]) -> list[KeyOut]:
    periods = {Period(row.budget_period or Period.LIFE) for row in rows}
    spending = current_spending(session, time.time(), [row.id for row in rows], periods)
    spent = {(key_id, period): tokens for key_id, period, _, tokens in spending}
    shown = [KeyOut.model_validate(row) for row in rows]
    for key in shown:
        key.budget_used = spent.get((key.id, key.budget_period or Period.LIFE), 0)
    return shown
