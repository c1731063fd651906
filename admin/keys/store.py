"""The queries that the key service, the publisher and the maintenance commands share."""

import time

import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.fields import new_id
from admin.keys.models import KeyRow, RevisionRow
from appliance.access.keys import Scope


def next_revision(session: Session, epoch: str | None = None) -> int:
    """Counts a change to keys, adapters or aliases, and locks them until the transaction ends."""
    change = sa.update(RevisionRow).values(revision=RevisionRow.revision + 1)
    if epoch:
        change = change.values(epoch=epoch)
    revision: int = (
        session.connection().execute(change.returning(col(RevisionRow.revision))).scalar_one()
    )
    return revision


def add_key(
    session: Session, revision: int, *, name: str, scopes: list[str], digest: str, prefix: str
) -> KeyRow:
    """Adds a key with a private tenant and no limits. The caller holds `next_revision`'s lock."""
    key_id = new_id("key")
    last_number = session.exec(select(sa.func.max(KeyRow.number))).one()
    row = KeyRow(
        id=key_id,
        number=(last_number or 0) + 1,
        revision=revision,
        name=name,
        tenant=key_id,
        scopes=scopes,
        is_admin=Scope.ADMIN in scopes,
        prefix=prefix,
        digest=digest,
        created_at=time.time(),
    )
    session.add(row)
    return row
