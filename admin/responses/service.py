"""Stores, fetches and expires the responses of the Responses API."""

import asyncio
import time

from sqlmodel import Session, col, select

from admin.db.database import Database, database_time
from admin.responses.lists import free_list, read_list
from admin.responses.models import ROW_BYTES, ResponseRow, StorageRow
from admin.responses.parts import join_items, join_response, split
from appliance.access.response_spool import ResponseSpool
from appliance.protocol.responses import OPEN_STATUSES, ResponseState, SavedResponse
from appliance.web.errors import not_found

_DELETED = "deleted"  # The status of an empty row that keeps a late save from undoing a deletion.
_DELETED_SECONDS = 86400
_STALE_SECONDS = 30  # A frontend saves what it is still running far more often.
_EXPIRED_PER_QUERY = 100


class Responses:
    """The stored responses of all tenants, each kept for `ttl_seconds`."""

    def __init__(self, database: Database, spool: ResponseSpool, ttl_seconds: float) -> None:
        self._database = database
        self._spool = spool
        self._ttl_seconds = ttl_seconds

    def save(self, saved: SavedResponse) -> str:
        """Stores a response, and returns its stored status: `cancelled` after a cancel or a delete.

        Saves may come twice, or late: the first one that finishes a response holds.
        """
        parts = split(saved.tenant, saved.state)
        is_finished = saved.state.status not in OPEN_STATUSES
        with self._database.write() as session:
            storage = self._lock_storage(session, saved.tenant)
            row = _row(session, saved.tenant, saved.id)
            now = database_time(session)
            is_new = row is None
            if row is None and saved.is_first:
                row = ResponseRow(
                    id=saved.id,
                    tenant=saved.tenant,
                    status=saved.state.status,
                    updated_at=now,
                    expires_at=time.time() + self._ttl_seconds,
                )
            if row is None or row.status == _DELETED:
                return "cancelled"
            if row.is_finished:
                return row.status
            if is_new or is_finished:
                storage.size += parts.items.add(session) + parts.fields.add(session)
                row.last_item = parts.items.last
                row.last_field = parts.fields.last
                row.num_outputs = parts.num_outputs
                row.is_finished = is_finished
            if row.status != "cancelled":
                row.status = saved.state.status
            size = ROW_BYTES + len(parts.rest)
            storage.size += size - row.size
            row.response = parts.rest.decode()
            row.size = size
            row.updated_at = now
            session.add(row)
        return row.status

    def get(self, tenant: str, response_id: str, with_items: bool = False) -> ResponseState:
        """A response, which counts as `failed` if its frontend has stopped saving it."""
        with self._database.read() as session:
            row = _find(session, tenant, response_id)
            fields = read_list(session, row.last_field)
            items = read_list(session, row.last_item, None if with_items else row.num_outputs)
            # Postgres shows each query the latest commit, so it may have been deleted meanwhile.
            session.expunge(row)
            _find(session, tenant, response_id)
            is_stale = database_time(session) - row.updated_at > _STALE_SECONDS
        is_lost = (
            row.status in OPEN_STATUSES
            and is_stale
            and not self._spool.was_running(response_id, _STALE_SECONDS)
        )
        num_inputs = len(items) - row.num_outputs
        return ResponseState(
            status="failed" if is_lost else row.status,
            response=join_response(row.response, fields, items[num_inputs:]),
            items=join_items(items[:num_inputs]),
        )

    def cancel(self, tenant: str, response_id: str) -> None:
        self._store_if_spooled(response_id)
        with self._database.write() as session:
            self._lock_storage(session, tenant)
            row = _find(session, tenant, response_id)
            if row.status in OPEN_STATUSES:
                row.status = "cancelled"

    def delete(self, tenant: str, response_id: str) -> None:
        self._store_if_spooled(response_id)
        with self._database.write() as session:
            storage = self._lock_storage(session, tenant)
            row = _find(session, tenant, response_id)
            storage.size -= _remove(session, row)
            if row.is_finished:
                now = time.time()
                marker = ResponseRow(
                    id=response_id,
                    tenant=tenant,
                    status=_DELETED,
                    updated_at=now,
                    expires_at=now + _DELETED_SECONDS,
                )
                session.add(marker)

    def stored_bytes(self, tenant: str) -> int:
        with self._database.read() as session:
            storage = session.get(StorageRow, tenant)
        return storage.size if storage else 0

    def store_spooled(self) -> None:
        """Moves every response from the spool into the database."""
        for response_id in self._spool.response_ids():
            self._store_if_spooled(response_id)

    async def reconcile(self) -> None:
        """Stores what waits in the spool, and frees the space of some expired responses."""
        await asyncio.to_thread(self.store_spooled)
        await asyncio.to_thread(self._remove_some_expired)

    def prune(self) -> None:
        self._spool.sweep()
        while self._remove_some_expired():
            pass

    def _store_if_spooled(self, response_id: str) -> None:
        saved = self._spool.read(response_id)
        if saved:
            self.save(saved)
            self._spool.remove(response_id)

    def _remove_some_expired(self) -> int:
        """Removes a few expired responses, each in a short transaction. Returns their number."""
        query = select(ResponseRow.tenant, ResponseRow.id).limit(_EXPIRED_PER_QUERY)
        with self._database.read() as session:
            expired = session.exec(query.where(col(ResponseRow.expires_at) < time.time())).all()
        for tenant, response_id in expired:
            with self._database.write() as session:
                storage = self._lock_storage(session, tenant)
                row = _row(session, tenant, response_id)
                if row and row.expires_at < time.time():  # It may have been removed meanwhile.
                    storage.size -= _remove(session, row)
        return len(expired)

    def _lock_storage(self, session: Session, tenant: str) -> StorageRow:
        insert = self._database.insert(StorageRow).values(tenant=tenant, size=0)
        session.connection().execute(insert.on_conflict_do_nothing())
        return session.exec(select(StorageRow).filter_by(tenant=tenant).with_for_update()).one()


def _row(session: Session, tenant: str, response_id: str) -> ResponseRow | None:
    return session.exec(select(ResponseRow).filter_by(id=response_id, tenant=tenant)).first()


def _find(session: Session, tenant: str, response_id: str) -> ResponseRow:
    row = _row(session, tenant, response_id)
    if row is None or row.status == _DELETED or row.expires_at < time.time():
        raise not_found("response", response_id)
    return row


def _remove(session: Session, row: ResponseRow) -> int:
    """Deletes a response with what only it needs, and returns the bytes that this frees."""
    session.delete(row)
    session.flush()
    return row.size + free_list(session, row.last_item) + free_list(session, row.last_field)
