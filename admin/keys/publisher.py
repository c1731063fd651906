"""Keeps this appliance's file of key hashes equal to the database."""

import logging
import threading
import time
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa
from sqlmodel import Session, col, or_, select

from admin.db.database import Database
from admin.keys.models import KeyRow, RevisionRow
from admin.keys.store import add_key, next_revision
from admin.people.models import PersonRow
from admin.tenants.models import TenantRow
from admin.usage.spending import key_spending, tenant_spending
from appliance.access import keys
from appliance.access.accounts import Account, Spent
from appliance.access.keys import Key, Scope
from appliance.config.admin import LocalKey
from appliance.config.errors import StartError
from appliance.config.files import read_text
from appliance.config.private_files import write_private

log = logging.getLogger(__name__)


class _LocalDigest(NamedTuple):
    """The current secret of a key from a flag or a key file, as it is stored."""

    source: LocalKey
    digest: str
    prefix: str


class KeyPublisher:
    """The writer of the key file that this appliance's two ports check requests against.

    It also gives each key from a flag or a key file its row.
    """

    def __init__(self, database: Database, path: Path, local_keys: list[LocalKey]) -> None:
        self.revision = 0
        self._database = database
        self._path = path
        self._sources = local_keys
        self._locals: list[_LocalDigest] = []
        self._epoch: str | None = None
        self._lock = threading.Lock()

    @property
    def local_digests(self) -> set[str]:
        """The hashes of the keys from this appliance's flags and key files."""
        return {local.digest for local in self._locals}

    def sync(self) -> None:
        """Publishes the keys. Every change committed before the call then holds on both ports."""
        with self._lock:
            with self._database.read() as session:
                head = session.exec(select(RevisionRow)).one()
            if (head.epoch, head.revision) == (self._epoch, self.revision):
                return
            local_keys = self._read_locals()
            is_full_sync = head.epoch != self._epoch or local_keys != self._locals
            self._epoch = None  # Should anything below fail, the next call starts afresh.
            if is_full_sync:
                self._register(local_keys)
                self._locals = local_keys
            after = None if is_full_sync else self.revision
            with self._database.read() as session:
                changed = self._load_keys(session, after, head.epoch)
            if is_full_sync:
                keys.publish_all(self._path, changed)
            else:
                keys.publish_changes(self._path, changed)
            self._epoch = head.epoch
            self.revision = head.revision

    def rewrite_key_file(self, old_digest: str, secret: str) -> None:
        """Writes a rotated key's new secret to the key file that held its old one, if any."""
        for source, digest, _ in self._locals:
            if source.file and digest == old_digest:
                write_private(Path(source.file), secret)

    def _read_locals(self) -> list[_LocalDigest]:
        local_keys = []
        for source in self._sources:
            if source.digest:  # No part of a key that was given is ever shown.
                local_keys.append(_LocalDigest(source, source.digest, ""))
                continue
            try:
                secret = read_text(Path(source.file or ""), "the key").strip()
            except StartError:  # Someone may have moved the secret to a safer place.
                local_keys += [local for local in self._locals if local.source == source]
            else:
                if not secret:
                    continue
                is_generated = len(secret) == len(keys.new_secret())
                prefix = keys.prefix(secret) if is_generated else ""
                local_keys.append(_LocalDigest(source, keys.digest(secret), prefix))
        return local_keys

    def _register(self, local_keys: list[_LocalDigest]) -> None:
        """Adds a row for each local key that has none."""
        with self._database.write() as session:
            revision = next_revision(session)
            for source, digest, prefix in local_keys:
                known = or_(
                    KeyRow.digest == digest, sa.cast(KeyRow.earlier, sa.String).contains(digest)
                )
                row = session.exec(select(KeyRow).where(known)).first()
                scopes = sorted(
                    {other.source.scope for other in local_keys if other.digest == digest}
                )
                if row is None:
                    row = add_key(
                        session,
                        revision,
                        name=source.name,
                        scopes=scopes,
                        digest=digest,
                        prefix=prefix,
                    )
                    row.local = True
                elif row.revoked_at:
                    fix = (
                        f"delete {source.file}" if source.file else f"give another --{source.name}"
                    )
                    log.warning("The %s was revoked, and stays so: %s", source.name, fix)
                elif row.local and row.is_admin != (Scope.ADMIN in scopes) and source.digest:
                    # The secret has moved from one flag to another.
                    row.scopes = scopes
                    row.is_admin = Scope.ADMIN in scopes
                    row.revision = revision

    def _load_keys(self, session: Session, after: int | None, epoch: str) -> list[Key]:
        """The keys that changed after a revision, or whose tenants did; or with None, all."""
        wanted: sa.ColumnElement[bool] = col(KeyRow.revoked_at).is_(None)
        if after is not None:
            changed_tenants = select(TenantRow.name).where(TenantRow.revision > after)
            in_changed_tenant = wanted & col(KeyRow.tenant).in_(changed_tenants)
            wanted = (col(KeyRow.revision) > after) | in_changed_tenant
        now = time.time()
        rows = session.exec(select(KeyRow).where(wanted)).all()
        by_key = key_spending(
            session, now, None if after is None else select(KeyRow.id).where(wanted)
        )
        names = select(KeyRow.tenant).where(wanted)
        by_tenant = tenant_spending(session, now, names)
        query = select(TenantRow).where(col(TenantRow.name).in_(names))
        tenants = {tenant.name: tenant for tenant in session.exec(query)}
        accounts = {
            name: tenant.to_account(by_tenant.by_period(name), epoch)
            for name, tenant in tenants.items()
        }
        weights = {name: tenant.weight for name, tenant in tenants.items()}
        is_owner = col(PersonRow.id).in_(select(KeyRow.owner).where(wanted))
        owners = {person.id: person for person in session.exec(select(PersonRow).where(is_owner))}
        return [
            self._to_key(
                row,
                owner=owners.get(row.owner or ""),
                spent=by_key.by_period(row.id),
                tenant_account=accounts.get(row.tenant),
                weight=weights.get(row.tenant) or row.weight,
                epoch=epoch,
            )
            for row in rows
        ]

    def _to_key(
        self,
        row: KeyRow,
        *,
        owner: PersonRow | None,
        spent: Spent,
        tenant_account: Account | None,
        weight: float,
        epoch: str,
    ) -> Key:
        digests: dict[str, float | None] = {}
        if not row.revoked_at and (not row.local or row.digest in self.local_digests):
            digests = {**row.earlier} if row.is_session else {row.digest: None, **row.earlier}
        return Key(
            **row.account_fields(),
            name=row.name,
            tenant=row.tenant,
            tenant_account=tenant_account,
            scopes=frozenset(map(Scope, row.scopes)),
            digests=digests,
            expires_at=row.valid_until,
            weight=weight,
            owner=row.owner,
            owner_name=owner.name if owner else "",
            is_session=row.is_session,
            memberships=owner.memberships if owner and row.is_session else {},
            spent=spent,
            epoch=epoch,
        )
