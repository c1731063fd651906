import time
from typing import Any

import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.db import Database, common_time
from admin.responses.models import ResponseRow, Saved
from appliance.web.errors import not_found

_OPEN = ("queued", "in_progress")
_STALE_SECONDS = 30  # A front saves what it is still running far more often.


class Responses:
    def __init__(self, database: Database, seconds: float) -> None:
        self._database = database
        self._seconds = seconds

    def save(self, tenant: str, name: str, saved: Saved) -> dict[str, str]:
        """Returns the status, which a cancel may have settled already."""
        with self._database.write() as session:
            now = common_time(session)
            if saved.items is None:
                row = _find(session, tenant, name, lock=True)
            else:
                row = ResponseRow(
                    id=name,
                    tenant=tenant,
                    updated_at=now,
                    expires_at=time.time() + self._seconds,
                    **saved.model_dump(),
                )
                session.add(row)
            row.status = "cancelled" if row.status == "cancelled" else saved.status
            row.response, row.updated_at = saved.response, now
        return {"status": row.status}

    def get(self, tenant: str, name: str) -> dict[str, Any]:
        with self._database.read() as session:
            return _out(_find(session, tenant, name), session)

    def cancel(self, tenant: str, name: str) -> dict[str, Any]:
        with self._database.write() as session:
            row = _find(session, tenant, name, lock=True)
            row.status = "cancelled" if row.status in _OPEN else row.status
            return _out(row, session)

    def delete(self, tenant: str, name: str) -> None:
        with self._database.write() as session:
            session.delete(_find(session, tenant, name, lock=True))

    def prune(self) -> None:
        with self._database.write() as session:
            session.exec(sa.delete(ResponseRow).where(col(ResponseRow.expires_at) < time.time()))


def _find(session: Session, tenant: str, name: str, lock: bool = False) -> ResponseRow:
    query = select(ResponseRow).filter_by(id=name, tenant=tenant)
    row = session.exec(query.with_for_update() if lock else query).first()
    if row is None or row.expires_at < time.time():
        raise not_found("response", name)
    return row


def _out(row: ResponseRow, session: Session) -> dict[str, Any]:
    is_lost = row.status in _OPEN and common_time(session) - row.updated_at > _STALE_SECONDS
    return {
        "status": "failed" if is_lost else row.status,
        "response": row.response,
        "items": row.items,
    }
