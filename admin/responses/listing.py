"""Reads a tenant's stored chat completions a page at a time."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import sqlalchemy as sa
from sqlmodel import Session, col, select
from sqlmodel.sql.expression import SelectOfScalar

from admin.db.database import Database
from admin.responses.models import DELETED, ResponseRow
from admin.responses.parts import encode_labels, read_state
from appliance.protocol.responses import COMPLETION, CompletionQuery, ResponseState
from appliance.web.errors import invalid

_PAGE_BYTES = 16 << 20  # A page ends early once it is this large.
_CREATED_AT = col(ResponseRow.created_at)
_ID = col(ResponseRow.id)


class CompletionPage(NamedTuple):
    """Some completions by their ids, and whether others follow."""

    completions: dict[str, ResponseState]
    has_more: bool


def read_pages(
    database: Database, tenant: str, query: CompletionQuery, limit: int, with_messages: bool
) -> Iterator[CompletionPage]:
    """Yields one page or more. No transaction stays open between them."""
    with database.read() as session:
        rows = _matching(session, tenant, query)
        last = _start(session, tenant, query.after) if query.after else None
    # Without this, Postgres would show a completion that is being deleted with parts missing.
    isolation = {} if database.file else {"isolation_level": "REPEATABLE READ"}
    has_more = True
    while has_more:
        completions = {}
        num_bytes = 0
        with database.read() as session:
            session.connection(execution_options=isolation)
            found = session.exec(_following(rows, last, query).limit(limit + 1)).all()
            for last in found[:limit]:
                state = completions[last.id] = read_state(session, last, with_messages)
                num_bytes += len(state.response) + len(state.items)
                if num_bytes > _PAGE_BYTES:
                    break
        has_more = len(found) > len(completions)
        yield CompletionPage(completions, has_more)


def _matching(session: Session, tenant: str, query: CompletionQuery) -> SelectOfScalar[ResponseRow]:
    rows = select(ResponseRow).filter_by(tenant=tenant, kind=COMPLETION)
    if query.order == "asc":  # An export comes to an end, however fast more are stored.
        newest = session.scalar(rows.with_only_columns(sa.func.max(_CREATED_AT)))
        rows = rows.where(col(ResponseRow.created_at) <= (newest or 0))
    rows = rows.where(
        col(ResponseRow.status) != DELETED,
        col(ResponseRow.expires_at) >= time.time(),
    )
    if query.model is not None:
        rows = rows.filter_by(model=query.model)
    # LIKE would ignore case on SQLite.
    find = sa.func.instr if session.get_bind().dialect.name == "sqlite" else sa.func.strpos
    for key, value in query.metadata.items():
        rows = rows.where(find(ResponseRow.labels, encode_labels({key: value})) > 0)
    return rows


def _start(session: Session, tenant: str, after: str) -> ResponseRow:
    """The row that `after` names. A deleted one will do, so clients can delete as they list."""
    named = select(ResponseRow).filter_by(id=after, tenant=tenant, kind=COMPLETION)
    row = session.exec(named).first()
    if row is None:
        raise invalid("after", "no stored chat completion has this id")
    return row


def _following(
    rows: SelectOfScalar[ResponseRow], last: ResponseRow | None, query: CompletionQuery
) -> SelectOfScalar[ResponseRow]:
    is_ascending = query.order == "asc"
    if last:
        position = sa.tuple_(_CREATED_AT, _ID)
        start = last.created_at, last.id
        rows = rows.where(position > start if is_ascending else position < start)
    direction = sa.asc if is_ascending else sa.desc
    return rows.order_by(direction(_CREATED_AT), direction(_ID))
