"""Keeps this appliance's file of key hashes equal to the database."""

import logging
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import sqlalchemy as sa
from sqlmodel import Session, col, or_, select

from admin.db.database import Database
from admin.keys.models import KeyRow, RevisionRow
from admin.keys.store import add_key, next_revision
from admin.usage.models import current_spending
from appliance.access import keys
from appliance.access.keys import Key, Scope
from appliance.access.periods import Period
from appliance.config.admin import LocalKey
from appliance.config.errors import StartError
from appliance.config.files import read_text
from appliance.config.private_files import write_private

log = logging.getLogger(__name__)


class _Local(NamedTuple):
    source: LocalKey
    digest: str
    prefix: str


class KeyPublisher:
    def __init__(self, database: Database, path: Path, local_keys: list[LocalKey]) -> None:
        self.revision = 0
        self._database = database
        self._path = path
        self._sources = local_keys
        self._locals: list[_Local] = []
        self._epoch: str | None = None
        self._lock = threading.Lock()

    @property
    def local_digests(self) -> set[str]:
        return {local.digest for local in self._locals}

    def sync(self) -> None:
        """When it returns, every change committed before it holds on both ports."""
        with self._lock:
            with self._database.read() as session:
                head = session.exec(select(RevisionRow)).one()
            if (head.epoch, head.revision) == (self._epoch, self.revision):
                return
            found = self._read_locals()
            everything = head.epoch != self._epoch or found != self._locals
            self._epoch = None  # Should anything below fail, the next call starts afresh.
            if everything:
                self._register(found)
                self._locals = found
            with self._database.read() as session:
                changed = self._keys(session, None if everything else self.revision, head.epoch)
            (keys.publish_all if everything else keys.publish_changes)(self._path, changed)
            self._epoch, self.revision = head.epoch, head.revision

    def rewrite_key_file(self, old_digest: str, secret: str) -> None:
        for source, digest, _ in self._locals:
            if source.file and digest == old_digest:
                write_private(Path(source.file), secret)

    def _read_locals(self) -> list[_Local]:
        found = []
        for source in self._sources:
            if source.digest:  # No part of a key that was given is ever shown.
                found.append(_Local(source, source.digest, ""))
                continue
            try:
                secret = read_text(Path(source.file or ""), "the key").strip()
            except StartError:  # Someone may have moved the secret to a safer place.
                found += [local for local in self._locals if local.source == source]
            else:
                if not secret:
                    continue
                is_ours = len(secret) == len(keys.new_secret())
                found.append(
                    _Local(source, keys.digest(secret), keys.prefix(secret) if is_ours else "")
                )
        return found

    def _register(self, found: list[_Local]) -> None:
        with self._database.write() as session:
            revision = next_revision(session)
            for source, digest, prefix in found:
                known = or_(
                    KeyRow.digest == digest, sa.cast(KeyRow.earlier, sa.String).contains(digest)
                )
                row = session.exec(select(KeyRow).where(known)).first()
                scopes = sorted({other.source.scope for other in found if other.digest == digest})
                if row is None:
                    add_key(session, revision, source.name, scopes, digest, prefix).local = True
                elif row.revoked_at:
                    mend = (
                        f"delete {source.file}" if source.file else f"give another --{source.name}"
                    )
                    log.warning("The %s was revoked, and stays so: %s", source.name, mend)
                elif row.local and row.is_admin != (Scope.ADMIN in scopes) and source.digest:
                    row.scopes, row.is_admin = scopes, not row.is_admin  # It moved between flags.
                    row.revision = revision

    def _keys(self, session: Session, after: int | None, epoch: str) -> list[Key]:
        wanted = col(KeyRow.revoked_at).is_(None) if after is None else col(KeyRow.revision) > after
        only = None if after is None else select(KeyRow.id).where(wanted)
        spent: defaultdict[str, dict[Period, tuple[int, int]]] = defaultdict(dict)
        for key_id, period, start, tokens in current_spending(session, time.time(), only):
            spent[key_id][Period(period)] = start, tokens
        rows = session.exec(select(KeyRow).where(wanted))
        return [self._key(row, spent[row.id], epoch) for row in rows]

    def _key(self, row: KeyRow, spent: dict[Period, tuple[int, int]], epoch: str) -> Key:
        digests: dict[str, float | None] = {}
        if not row.revoked_at and (not row.local or row.digest in self.local_digests):
            digests = {row.digest: None, **row.earlier}
        return Key(
            id=row.id,
            number=row.number,
            name=row.name,
            tenant=row.tenant,
            scopes=frozenset(map(Scope, row.scopes)),
            digests=digests,
            models=None if row.models is None else frozenset(row.models),
            expires_at=row.expires_at,
            requests_per_minute=row.requests_per_minute,
            tokens_per_minute=row.tokens_per_minute,
            max_concurrent=row.max_concurrent,
            token_budget=row.token_budget,
            budget_period=Period(row.budget_period or Period.LIFE),
            weight=row.weight,
            spent=spent,
            epoch=epoch,
        )
