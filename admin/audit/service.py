"""Searches the audit log."""

from datetime import datetime

from sqlmodel import col, or_, select

from admin.audit.models import AuditOut, AuditRow
from admin.db.database import Database
from admin.fields import Page, Paging
from admin.workers.ingest import Ingester


class AuditLog:
    """The reader of the audit log.

    Each service adds its own rows, in the transaction of the change that they record.
    """

    def __init__(self, database: Database, ingester: Ingester) -> None:
        self._database = database
        self._ingester = ingester

    def search(
        self,
        text: str | None,
        filters: dict[str, str | None],
        since: datetime | None,
        until: datetime | None,
        paging: Paging,
    ) -> Page[AuditOut]:
        """A page of the entries that contain `text`, and equal each filter that is not None."""
        self._ingester.ingest()
        given = {name: value for name, value in filters.items() if value is not None}
        target = given.pop("target", None)
        query = select(AuditRow).filter_by(**given)
        if target:
            query = query.where(or_(AuditRow.target == target, AuditRow.target_name == target))
        if text:
            columns = (
                AuditRow.actor,
                AuditRow.actor_name,
                AuditRow.action,
                AuditRow.target,
                AuditRow.target_name,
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
