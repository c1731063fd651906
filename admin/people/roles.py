"""Turns people's groups into roles, and ends the keys and sessions that no role allows any more."""

import time
from collections import defaultdict
from collections.abc import Sequence

from sqlmodel import Session, col, select

from admin.audit.models import AuditRow
from admin.keys.models import KeyRow
from admin.people.models import PersonRow
from admin.tenants.models import TenantRow
from appliance.access.journal import Audit
from appliance.access.keys import Scope
from appliance.config.admin import OidcConfig

LEAD = "lead"
MEMBER = "member"
_ADMIN_SCOPES: list[str] = [Scope.ADMIN]
_SCOPES: dict[str, list[str]] = {
    LEAD: [Scope.INFERENCE, Scope.TENANT],
    MEMBER: [Scope.INFERENCE, Scope.MEMBER],
}
_WEAKEST_FIRST = _SCOPES[MEMBER], _SCOPES[LEAD], _ADMIN_SCOPES


class Roles:
    """The rules by which groups make someone an admin, a lead or a member.

    The callers hold `next_revision`'s lock.
    """

    def __init__(self, config: OidcConfig | None) -> None:
        self._issuer = config.issuer if config else None
        self._admin_group = config.admin_group if config else None

    def is_admin(self, person: PersonRow) -> bool:
        return self._admin_group in self._groups(person)

    def session_scopes(self, person: PersonRow, tenant: str | None) -> list[str] | None:
        """The scopes of a person's session, if they may have one. None is a private tenant."""
        if tenant is not None and tenant not in person.memberships:
            return None
        if self.is_admin(person):
            return _ADMIN_SCOPES
        return None if tenant is None else _SCOPES[person.memberships[tenant]]

    def apply_to_all(self, session: Session, revision: int, entry: Audit) -> None:
        """Follows a change of a tenant's groups, or of the flags."""
        is_live = col(KeyRow.owner).is_not(None) & col(KeyRow.revoked_at).is_(None)
        is_owner = col(PersonRow.id).in_(select(KeyRow.owner).where(is_live))
        people = session.exec(select(PersonRow).where(is_owner)).all()
        keys = session.exec(select(KeyRow).where(is_live).order_by(KeyRow.id)).all()
        self.apply(session, revision, people=people, keys=keys, entry=entry)

    def apply(
        self,
        session: Session,
        revision: int,
        *,
        people: Sequence[PersonRow],
        keys: Sequence[KeyRow],
        entry: Audit,
    ) -> None:
        """Updates these people's memberships, and makes their keys and sessions fit them."""
        by_group = _roles_by_group(session)
        by_id = {person.id: person for person in people}
        moved = set()
        for person in people:
            roles = [role for group in self._groups(person) for role in by_group.get(group, ())]
            memberships = dict(sorted(roles, key=lambda role: role[1] == LEAD))  # The last wins.
            if memberships != person.memberships:
                person.memberships = memberships
                moved.add(person.id)
        for key in keys:
            if key.revoked_at:
                continue
            person = by_id[key.owner or ""]
            if person.issuer != self._issuer and not key.is_session:
                _lapse(key, revision)  # A start with a mistyped flag must destroy nothing.
            elif not self._allows(person, key):
                detail = f"the groups of {person.name} no longer allow it"
                end_key(session, key, revision, entry, detail)
            elif key.is_session:
                self._update_session(person, key, revision, has_moved=person.id in moved)

    def _groups(self, person: PersonRow) -> list[str]:
        """A person's groups, which count only while their provider is ours."""
        return person.groups if person.issuer == self._issuer else []

    def _allows(self, person: PersonRow, key: KeyRow) -> bool:
        if not key.is_session:
            return key.tenant in person.memberships
        scopes = self.session_scopes(person, shared_tenant(key))
        if scopes is None:
            return False
        return _WEAKEST_FIRST.index(scopes) >= _WEAKEST_FIRST.index(key.scopes)

    def _update_session(
        self, person: PersonRow, key: KeyRow, revision: int, *, has_moved: bool
    ) -> None:
        """Has a session published again if its owner was promoted, or their tenants changed."""
        scopes = self.session_scopes(person, shared_tenant(key))
        if scopes and (has_moved or scopes != key.scopes):
            key.scopes = scopes
            key.is_admin = Scope.ADMIN in scopes
            key.revision = revision


def shared_tenant(key: KeyRow) -> str | None:
    """A key's tenant, or None if that is its private one."""
    return None if key.tenant == key.id else key.tenant


def end_key(session: Session, key: KeyRow, revision: int, entry: Audit, detail: str) -> None:
    """Revokes a person's key or session, and audits that for the leads of its tenant."""
    now = time.time()
    was_usable = not key.is_session or any(end > now for end in key.earlier.values())
    key.revoked_at = now
    key.earlier = {}
    key.revision = revision
    if was_usable:
        audit = AuditRow.of(
            entry,
            action="session.revoke" if key.is_session else "key.revoke",
            target=key.id,
            target_name=key.name,
            tenant=shared_tenant(key) or "",
            detail=detail,
        )
        session.add(audit)


def _lapse(key: KeyRow, revision: int) -> None:
    now = time.time()
    if (key.lapses_at or now) >= now:
        key.lapses_at = now
        key.revision = revision


def _roles_by_group(session: Session) -> dict[str, list[tuple[str, str]]]:
    """The tenants that each group belongs to, each with the group's role there."""
    by_group = defaultdict(list)
    query = select(TenantRow.name, TenantRow.lead_groups, TenantRow.member_groups)
    for tenant, lead_groups, member_groups in session.exec(query):
        for role, groups in (LEAD, lead_groups), (MEMBER, member_groups):
            for group in groups:
                by_group[group].append((tenant, role))
    return by_group
