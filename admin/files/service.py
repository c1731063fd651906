"""Stores, lists and deletes tenants' files."""

import os
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.db.database import Database
from admin.files.models import KEPT_SECONDS, FileRow, NewFile
from admin.tenant_routes import OpenAIPaging
from appliance.web.errors import ApiError, conflict, not_found

_DAY = 86400


class Files:
    """The files of all tenants: a row in the database and a file in `folder` for each."""

    def __init__(self, database: Database, folder: Path, tenant_bytes: int) -> None:
        self._database = database
        self._folder = folder
        self._tenant_bytes = tenant_bytes

    def path(self, file_id: str) -> Path:
        return self._folder / file_id

    def create(self, tenant: str, new: NewFile, filename: str, source: IO[bytes]) -> dict[str, Any]:
        file_id = f"file-{secrets.token_hex(12)}"
        now = time.time()
        seconds = new.seconds or (KEPT_SECONDS if new.purpose == "batch" else None)
        size = source.seek(0, os.SEEK_END)
        self.check_quota(tenant, size)
        source.seek(0)
        with self.draft(file_id, iter(lambda: source.read(1 << 20), b"")) as draft:
            draft.replace(self.path(file_id))
        row = FileRow(
            id=file_id,
            tenant=tenant,
            filename="".join(c if c.isprintable() else "\ufffd" for c in filename[:256]),
            purpose=new.purpose,
            bytes=size,
            created_at=now,
            expires_at=now + seconds if seconds else None,
        )
        try:
            self._database.add(row)
        except sa.exc.SQLAlchemyError:
            self.path(file_id).unlink()
            raise
        return row.to_openai()

    def check_quota(self, tenant: str, new_bytes: int) -> None:
        """Raises 413 if `new_bytes` more would take the tenant over its limit."""
        with self._database.read() as session:
            total = select(sa.func.sum(FileRow.bytes)).where(
                col(FileRow.tenant) == tenant, _is_live()
            )
            stored_bytes = int(session.exec(total).one() or 0)
        limit = self._tenant_bytes
        if stored_bytes + new_bytes > limit:
            message = f"your files hold {stored_bytes:,} of {limit:,} bytes: delete some"
            raise ApiError(413, message, code="storage_quota_exceeded")

    @contextmanager
    def draft(self, file_id: str, content: Iterable[bytes]) -> Iterator[Path]:
        """Writes and syncs a temporary file, which the block's end deletes unless it was moved."""
        self._folder.mkdir(exist_ok=True, mode=0o700)
        draft = self._folder / f"{file_id}.{secrets.token_hex(4)}.draft"
        try:
            with draft.open("wb") as file:
                file.writelines(content)
                file.flush()
                os.fsync(file.fileno())
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    def page(self, paging: OpenAIPaging, purpose: str | None) -> dict[str, Any]:
        query = select(FileRow).where(_is_live())
        with self._database.read() as session:
            chosen = query.filter_by(purpose=purpose) if purpose else query
            return paging.fetch(session, FileRow, chosen)

    def get(self, tenant: str, file_id: str) -> FileRow:
        with self._database.read() as session:
            return _find(session, tenant, file_id)

    def get_local(self, tenant: str, file_id: str) -> FileRow:
        """A file's row, if its content is on this appliance."""
        row = self.get(tenant, file_id)
        if not self.path(row.id).exists():
            raise conflict(f"{file_id} is in another appliance's data folder: ask that one")
        return row

    def lock(self, session: Session, tenant: str, file_id: str) -> None:
        """Keeps a file from being deleted until the session's transaction ends."""
        _find(session, tenant, file_id, lock=True)

    def delete(self, tenant: str, file_id: str) -> None:
        with self._database.write() as session:
            _find(session, tenant, file_id).is_deleted = True

    def prune(self, find_used: Callable[[], Collection[str]]) -> None:
        """Removes the content of deleted and expired files that no batch reads, and old rows.

        The disk is freed first, since the database may need the space to write.
        """
        with self._database.read() as session:
            dead_ids = session.exec(select(FileRow.id).where(sa.not_(_is_live()))).all()
        in_use = find_used()  # Only now, when no batch can be made of those any more.
        for file_id in set(dead_ids) - set(in_use):
            self.path(file_id).unlink(missing_ok=True)
        for draft in self._folder.glob("*.draft"):
            with suppress(FileNotFoundError):
                if time.time() - draft.stat().st_mtime > _DAY:
                    draft.unlink()
        old = col(FileRow.created_at) < time.time() - KEPT_SECONDS - 2 * _DAY
        if dead_ids:
            with self._database.write() as session:
                unused = col(FileRow.id).not_in(in_use)
                session.exec(sa.delete(FileRow).where(sa.not_(_is_live()), old, unused))


def _is_live() -> sa.ColumnElement[bool]:
    end = col(FileRow.expires_at)
    return sa.and_(sa.not_(col(FileRow.is_deleted)), sa.or_(end.is_(None), end > time.time()))


def _find(session: Session, tenant: str, file_id: str, lock: bool = False) -> FileRow:
    query = select(FileRow).filter_by(id=file_id, tenant=tenant).where(_is_live())
    row = session.exec(query.with_for_update(read=True) if lock else query).first()
    if row is None:
        raise not_found("file", file_id)
    return row
