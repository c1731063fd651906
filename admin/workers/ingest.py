"""Moves the journal's usage and audit records into the database, each exactly once."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa
from sqlmodel import col, select

from admin.audit.models import AuditRow
from admin.db.database import Database
from admin.usage.ledger import add_usage
from admin.usage.models import KEPT_FOR, CursorRow, UsageRow, UserUsageRow, all_keys, per_tenant
from appliance.access.counters import remove_counters
from appliance.access.journal import Audit, Usage, read_segment, unfinished_usage
from appliance.access.periods import Period
from appliance.config.private_files import sync


class Ingester:
    """The reader of the journal's folder."""

    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._folder = folder
        self._caught_up_at = time.monotonic()

    @property
    def lag(self) -> float:
        """The seconds since the journal was last fully ingested."""
        return time.monotonic() - self._caught_up_at

    def ingest(self) -> None:
        """Stores every record that was written before the call."""
        with self.exclusive():
            for segment in sorted(self._folder.glob("*.jsonl")):
                self._ingest_segment(segment)
            self._caught_up_at = time.monotonic()

    def prune(self) -> None:
        """Deletes the usage rows of short periods that are past their retention."""
        with self._database.write() as session:
            for period, seconds in KEPT_FOR.items():
                first_kept = Period.DAY.start(time.time() - seconds)
                labels = period.value, per_tenant(period), all_keys(period)
                for table in UsageRow, UserUsageRow:
                    is_old = col(table.period).in_(labels) & (col(table.start) < first_kept)
                    session.exec(sa.delete(table).where(is_old))

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Holds the lock that allows one reader at a time, among threads and processes."""
        self._folder.mkdir(exist_ok=True)
        with open(self._folder / "lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _ingest_segment(self, segment: Path) -> None:
        with self._database.read() as session:
            query = select(CursorRow.applied_bytes).where(CursorRow.segment == segment.name)
            offset = session.exec(query).first() or 0
        records, end, is_closed = read_segment(segment, offset)
        size = segment.stat().st_size
        unfinished = unfinished_usage(segment) if is_closed and offset <= size else []
        if unfinished:
            records += unfinished
            end = size + 1  # A cursor past the file's end says that these are charged too.
        if end > offset:
            sync(segment)  # Or a power cut could make a request that is charged look unfinished.
            with self._database.write() as session:
                session.merge(CursorRow(segment=segment.name, applied_bytes=end))
                session.add_all(AuditRow.of(r) for r in records if isinstance(r, Audit))
                add_usage(self._database, session, (r for r in records if isinstance(r, Usage)))
        if is_closed:
            remove_counters(segment)
            segment.unlink()  # First, so that a crash leaves a spare cursor and not a fresh file.
            sync(self._folder)
            with self._database.write() as session:
                session.exec(sa.delete(CursorRow).filter_by(segment=segment.name))
