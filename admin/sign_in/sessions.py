"""Starts, moves and ends people's sessions.

A session is a hidden key, one for each person and tenant, which keeps its id over sign-ins. The
secret of each cookie is a digest in its `earlier`, with an expiry of its own. So a session is
checked as any key is, without the database or the provider.
"""

import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace
from sqlmodel import Session, col, select

from admin.audit.models import AuditRow
from admin.fields import new_id
from admin.keys.changes import KeyChanges
from admin.keys.models import KeyRow
from admin.keys.store import add_key
from admin.people.models import Identity, PersonRow
from admin.people.roles import LEAD, Roles, shared_tenant
from admin.sign_in.models import Failure, SignInError
from admin.tenants.reach import forbidden
from appliance.access.journal import Audit
from appliance.access.keys import Key, Scope, digest
from appliance.config.admin import OidcConfig
from appliance.web.errors import unauthorized

_MAX_SECRETS = 10  # Of one person in one tenant. One more ends the oldest.


class SessionSecret(NamedTuple):
    """The content of a session's cookie."""

    value: str
    expires_at: float


class Sessions:
    """The sessions in the database. Each change is published before its call returns."""

    def __init__(self, changes: KeyChanges, roles: Roles) -> None:
        self._changes = changes
        self._roles = roles

    def sign_in(self, identity: Identity, config: OidcConfig, entry: Audit) -> SessionSecret:
        """Renews or ends a person's keys as their groups say, and starts a session.

        Someone with no role gets a `SignInError`, after all that they held has ended.
        """
        with self._changes.transaction() as (session, revision):
            now = time.time()
            person = _described_person(session, identity, config.issuer)
            entry = replace(entry, actor=person.id, actor_name=person.name, time=now)
            keys = _lock_keys(session, person.id)
            self._roles.apply(session, revision, people=[person], keys=keys, entry=entry)
            is_admin = self._roles.is_admin(person)
            if is_admin or person.memberships:
                person.signed_in_at = now
                person.keys_lapse_at = now + config.key_seconds
                session.add(person)
                _renew(person, keys, revision)
                tenant = None if is_admin else _first_tenant(person)
                row = self._session_row(session, revision, person, keys, tenant)
                session.add(_audit_row(entry, row))
                return _add_secret(row, now + config.session_seconds)
        raise SignInError(
            Failure.NO_GROUP,
            f"{person.name} has no role by their {config.groups_claim}: {identity.groups}",
            actor=person.id if person.number else "unknown",  # A stranger is not stored.
            actor_name=person.name,
        )

    def switch(self, caller: Key, secret: str, tenant: str | None, entry: Audit) -> SessionSecret:
        """Trades a secret for one in another tenant, which expires when the first would have."""
        with self._changes.transaction() as (session, revision):
            person = session.exec(select(PersonRow).filter_by(id=caller.owner)).one()
            keys = _lock_keys(session, person.id)
            expires_at = _remove_secret(session.get_one(KeyRow, caller.id), secret, revision)
            row = self._session_row(session, revision, person, keys, tenant)
            session.add(_audit_row(entry, row))
            return _add_secret(row, expires_at)

    def sign_out(self, caller: Key, secret: str, entry: Audit) -> None:
        with self._changes.transaction() as (session, revision):
            row = session.get_one(KeyRow, caller.id)
            _remove_secret(row, secret, revision)
            session.add(_audit_row(entry, row))

    def _session_row(
        self,
        session: Session,
        revision: int,
        person: PersonRow,
        keys: Sequence[KeyRow],
        tenant: str | None,
    ) -> KeyRow:
        """The person's hidden key in a tenant, made or brought back if need be."""
        scopes = self._roles.session_scopes(person, tenant)
        if scopes is None:
            raise forbidden("tenant", "it is not one of yours")
        row = next((key for key in keys if key.is_session and shared_tenant(key) == tenant), None)
        if row is None:
            unused = secrets.token_hex(32)  # No secret has this digest, and it is never published.
            row = add_key(
                session, revision, name=person.name, scopes=scopes, digest=unused, prefix=""
            )
            row.owner = person.id
            row.is_session = True
            row.tenant = tenant or row.id
        if row.revoked_at:
            row.earlier = {}
            row.revoked_at = None
        row.name = person.name
        row.scopes = scopes
        row.is_admin = Scope.ADMIN in scopes
        row.revision = revision
        return row


def _described_person(session: Session, identity: Identity, issuer: str) -> PersonRow:
    """The person's row, as the provider describes them now. A new one is not yet stored."""
    query = select(PersonRow).filter_by(issuer=issuer, subject=identity.subject)
    person = session.exec(query).first() or PersonRow(
        id=new_id("person"), issuer=issuer, signed_in_at=0, keys_lapse_at=0, **identity._asdict()
    )
    person.name = identity.name
    person.groups = identity.groups
    return person


def _lock_keys(session: Session, person_id: str) -> Sequence[KeyRow]:
    """A person's live keys and all their sessions, locked in the order in which usage does it."""
    wanted = col(KeyRow.revoked_at).is_(None) | col(KeyRow.is_session)
    query = select(KeyRow).filter_by(owner=person_id).where(wanted)
    return session.exec(query.order_by(KeyRow.id).with_for_update()).all()


def _renew(person: PersonRow, keys: Sequence[KeyRow], revision: int) -> None:
    for key in keys:
        if key.revoked_at:
            continue
        if key.is_session:
            key.name = person.name
        else:
            key.lapses_at = person.keys_lapse_at
        key.revision = revision


def _first_tenant(person: PersonRow) -> str:
    """The tenant in which a session starts: the first by name, of those they lead if any."""
    return min(person.memberships, key=lambda name: (person.memberships[name] != LEAD, name))


def _add_secret(row: KeyRow, expires_at: float) -> SessionSecret:
    secret = secrets.token_urlsafe(32)
    now = time.time()
    live = sorted((end, hashed) for hashed, end in row.earlier.items() if end > now)
    kept = {hashed: end for end, hashed in live[1 - _MAX_SECRETS :]}
    row.earlier = kept | {digest(secret): expires_at}
    return SessionSecret(secret, expires_at)


def _remove_secret(row: KeyRow, secret: str, revision: int) -> float:
    """Ends a secret, and returns when it would have expired."""
    kept = dict(row.earlier)
    expires_at = kept.pop(digest(secret), None)
    if expires_at is None or row.revoked_at:  # Since the request's own check.
        raise unauthorized("the session has ended: sign in again")
    row.earlier = kept
    row.revision = revision
    return expires_at


def _audit_row(entry: Audit, row: KeyRow) -> AuditRow:
    return AuditRow.of(entry, target=row.id, target_name=row.name, tenant=shared_tenant(row) or "")
