from datetime import datetime

from sqlmodel import col, or_, select

from admin.audit.models import AuditOut, AuditRow
from admin.db.database import Database
from admin.fields import Page, Paging
from admin.workers.ingest import Ingester


class AuditLog:
    """Each service adds its own rows, in the transaction of the change that they record."""

    def __init__(self, database: Database, ingester: Ingester) -> None:
        self._database = database
        self._ingester = ingester

    def search(
        self,
        text: str | None,
        equal: dict[str, str | None],
        since: datetime | None,
        until: datetime | None,
        paging: Paging,
    ) -> Page[AuditOut]:
        self._ingester.ingest()
        query = select(AuditRow).filter_by(**{k: v for k, v in equal.items() if v is not None})
        if text:
            columns = (
                AuditRow.actor,
                AuditRow.actor_name,
                AuditRow.action,
                AuditRow.target,
                AuditRow.detail,
            )
            query = query.where(or_(*(col(c).icontains(text, autoescape=True) for c in columns)))
        if since:
            query = query.where(AuditRow.time >= since.timestamp())
        if until:
            query = query.where(AuditRow.time < until.timestamp())
        with self._database.read() as session:
            rows, cursor = paging.fetch(session, query, AuditRow.id)
        return Page(data=[*map(AuditOut.model_validate, rows)], next_cursor=cursor)
