"""Stores, fetches and expires the responses of the Responses API, and chat completions."""

import asyncio
import time
from collections.abc import Iterator

from msgspec.structs import replace
from sqlmodel import Session, col, select

from admin.db.database import Database, database_time
from admin.responses.listing import CompletionPage, read_pages
from admin.responses.lists import free_list
from admin.responses.models import DELETED, ROW_BYTES, ResponseRow, StorageRow
from admin.responses.parts import encode_labels, read_state, split
from appliance.access.response_spool import ResponseSpool
from appliance.protocol.responses import (
    COMPLETION,
    OPEN_STATUSES,
    RESPONSE,
    CompletionQuery,
    Kind,
    ResponseState,
    SavedResponse,
)
from appliance.web.errors import not_found

_DELETED_SECONDS = 86400
_STALE_SECONDS = 30  # A frontend saves what it is still running far more often.
_EXPIRED_PER_QUERY = 100


class Responses:
    """The stored responses and chat completions of all tenants, each kept for `ttl_seconds`."""

    def __init__(self, database: Database, spool: ResponseSpool, ttl_seconds: float) -> None:
        self._database = database
        self._spool = spool
        self._ttl_seconds = ttl_seconds

    def save(self, saved: SavedResponse) -> str:
        """Stores a response, and returns its stored status: `cancelled` after a cancel or a delete.

        Saves may come twice, or late: the first one that finishes a response holds.
        """
        parts = split(saved)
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
                    kind=saved.kind,
                    created_at=saved.created_at,
                    model=parts.model,
                    labels=parts.labels,
                )
            if row is None or row.status == DELETED:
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
            size = ROW_BYTES + len(parts.rest) + _num_bytes(row.labels)
            storage.size += size - row.size
            row.response = parts.rest.decode()
            row.size = size
            row.updated_at = now
            session.add(row)
        return row.status

    def get(
        self, tenant: str, response_id: str, with_items: bool = False, kind: Kind = RESPONSE
    ) -> ResponseState:
        """A response, which counts as `failed` if its frontend has stopped saving it."""
        with self._database.read() as session:
            row = _find(session, tenant, response_id, kind)
            state = read_state(session, row, with_items)
            # Postgres shows each query the latest commit, so it may have been deleted meanwhile.
            session.expunge(row)
            _find(session, tenant, response_id, kind)
            is_stale = database_time(session) - row.updated_at > _STALE_SECONDS
        is_lost = (
            row.status in OPEN_STATUSES
            and is_stale
            and not self._spool.was_running(response_id, _STALE_SECONDS)
        )
        return replace(state, status="failed") if is_lost else state

    def completion_pages(
        self, tenant: str, query: CompletionQuery, limit: int, with_messages: bool = False
    ) -> Iterator[CompletionPage]:
        """The tenant's chat completions, which include those that waited in the spool."""
        for response_id in self._spool.response_ids():
            saved = self._spool.read(response_id)
            if saved and (saved.tenant, saved.kind) == (tenant, COMPLETION):
                self._move_from_spool(saved)
        return read_pages(self._database, tenant, query, limit, with_messages)

    def set_metadata(self, tenant: str, completion_id: str, metadata: dict[str, str]) -> None:
        self._store_if_spooled(completion_id)
        labels = encode_labels(metadata)
        with self._database.write() as session:
            storage = self._lock_storage(session, tenant)
            row = _find(session, tenant, completion_id, COMPLETION)
            growth = _num_bytes(labels) - _num_bytes(row.labels)
            row.labels = labels
            row.size += growth
            storage.size += growth

    def cancel(self, tenant: str, response_id: str) -> None:
        self._store_if_spooled(response_id)
        with self._database.write() as session:
            self._lock_storage(session, tenant)
            row = _find(session, tenant, response_id, RESPONSE)
            if row.status in OPEN_STATUSES:
                row.status = "cancelled"

    def delete(self, tenant: str, response_id: str, kind: Kind = RESPONSE) -> None:
        self._store_if_spooled(response_id)
        with self._database.write() as session:
            storage = self._lock_storage(session, tenant)
            row = _find(session, tenant, response_id, kind)
            storage.size -= _remove(session, row)
            if row.is_finished:
                now = time.time()
                marker = ResponseRow(
                    id=response_id,
                    tenant=tenant,
                    status=DELETED,
                    kind=kind,
                    created_at=row.created_at,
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
            self._move_from_spool(saved)

    def _move_from_spool(self, saved: SavedResponse) -> None:
        self.save(saved)
        self._spool.remove(saved.id)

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


def _find(session: Session, tenant: str, response_id: str, kind: Kind) -> ResponseRow:
    row = _row(session, tenant, response_id)
    if row is None or row.kind != kind or row.status == DELETED or row.expires_at < time.time():
        raise not_found(kind, response_id)
    return row


def _num_bytes(labels: str | None) -> int:
    return len((labels or "").encode())


def _remove(session: Session, row: ResponseRow) -> int:
    """Deletes a response with what only it needs, and returns the bytes that this frees."""
    session.delete(row)
    session.flush()
    return row.size + free_list(session, row.last_item) + free_list(session, row.last_field)
