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
from admin.tenant_routes import Listing
from appliance.web.errors import ApiError, conflict, not_found

_DAY = 86400


class Files:
    def __init__(self, database: Database, folder: Path, tenant_bytes: int) -> None:
        self._database = database
        self._folder = folder
        self._tenant_bytes = tenant_bytes

    def path(self, name: str) -> Path:
        return self._folder / name

    def create(self, tenant: str, new: NewFile, filename: str, source: IO[bytes]) -> dict[str, Any]:
        name, now = f"file-{secrets.token_hex(12)}", time.time()
        seconds = new.seconds or (KEPT_SECONDS if new.purpose == "batch" else None)
        self.check_room(tenant, size := source.seek(0, os.SEEK_END))
        source.seek(0)
        with self.draft(name, iter(lambda: source.read(1 << 20), b"")) as draft:
            draft.replace(self.path(name))
        row = FileRow(
            id=name,
            tenant=tenant,
            filename="".join(c if c.isprintable() else "\ufffd" for c in filename[:256]),
            purpose=new.purpose,
            bytes=size,
            created_at=now,
            expires_at=seconds and now + seconds,
        )
        try:
            self._database.add(row)
        except sa.exc.SQLAlchemyError:
            self.path(name).unlink()
            raise
        return row.out()

    def check_room(self, tenant: str, more: int) -> None:
        with self._database.read() as session:
            total = select(sa.func.sum(FileRow.bytes)).where(col(FileRow.tenant) == tenant, _live())
            held = int(session.exec(total).one() or 0)
        if held + more > self._tenant_bytes:
            message = f"your files hold {held:,} of {self._tenant_bytes:,} bytes: delete some"
            raise ApiError(413, message, code="storage_quota_exceeded")

    @contextmanager
    def draft(self, name: str, content: Iterable[bytes]) -> Iterator[Path]:
        """A file that is whole and on the disk, and that goes with the block unless it is moved."""
        self._folder.mkdir(exist_ok=True, mode=0o700)
        draft = self._folder / f"{name}.{secrets.token_hex(4)}.draft"
        try:
            with draft.open("wb") as file:
                file.writelines(content)
                file.flush()
                os.fsync(file.fileno())
            yield draft
        finally:
            draft.unlink(missing_ok=True)

    def page(self, listing: Listing, purpose: str | None) -> dict[str, Any]:
        query = select(FileRow).where(_live())
        with self._database.read() as session:
            chosen = query.filter_by(purpose=purpose) if purpose else query
            return listing.fetch(session, FileRow, chosen)

    def get(self, tenant: str, name: str) -> FileRow:
        with self._database.read() as session:
            return _find(session, tenant, name)

    def local(self, tenant: str, name: str) -> FileRow:
        row = self.get(tenant, name)
        if not self.path(row.id).exists():
            raise conflict(f"{name} is in another appliance's data folder: ask that one")
        return row

    def hold(self, session: Session, tenant: str, name: str) -> None:
        """Nobody can delete it until the transaction ends."""
        _find(session, tenant, name, lock=True)

    def delete(self, tenant: str, name: str) -> None:
        with self._database.write() as session:
            _find(session, tenant, name).is_deleted = True

    def prune(self, find_used: Callable[[], Collection[str]]) -> None:
        """Frees the disk first, since the database may need the room to write."""
        with self._database.read() as session:
            gone = session.exec(select(FileRow.id).where(sa.not_(_live()))).all()
        in_use = find_used()  # Only now, when no batch can be made of those any more.
        for name in set(gone) - set(in_use):
            self.path(name).unlink(missing_ok=True)
        for draft in self._folder.glob("*.draft"):
            with suppress(FileNotFoundError):
                if time.time() - draft.stat().st_mtime > _DAY:
                    draft.unlink()
        old = col(FileRow.created_at) < time.time() - KEPT_SECONDS - 2 * _DAY
        if gone:
            with self._database.write() as session:
                unused = col(FileRow.id).not_in(in_use)
                session.exec(sa.delete(FileRow).where(sa.not_(_live()), old, unused))


def _live() -> sa.ColumnElement[bool]:
    end = col(FileRow.expires_at)
    return sa.and_(sa.not_(col(FileRow.is_deleted)), sa.or_(end.is_(None), end > time.time()))


def _find(session: Session, tenant: str, name: str, lock: bool = False) -> FileRow:
    query = select(FileRow).filter_by(id=name, tenant=tenant).where(_live())
    row = session.exec(query.with_for_update(read=True) if lock else query).first()
    if row is None:
        raise not_found("file", name)
    return row
