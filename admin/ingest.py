"""Moves the journal's usage and audit records into the database, each exactly once."""

import fcntl
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from operator import add
from pathlib import Path

import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.audit.models import AuditRow
from admin.db import Database, common_time
from admin.keys.models import KeyRow
from admin.usage.models import COUNTS, KEPT_FOR, CursorRow, UsageRow, all_keys
from appliance.access.journal import Audit, Record, Usage, read_segment
from appliance.access.periods import Period, current_starts

_GROUP = ("period", "start", "key_id", "model", "tenant")


class Ingester:
    def __init__(self, database: Database, folder: Path) -> None:
        self._database = database
        self._folder = folder
        self._caught_up_at = time.monotonic()

    @property
    def lag(self) -> float:
        return time.monotonic() - self._caught_up_at

    def ingest(self) -> None:
        """When it returns, every record written before it is in the database."""
        with self.exclusive():
            for segment in sorted(self._folder.glob("*.jsonl")):
                self._ingest(segment)
            self._caught_up_at = time.monotonic()

    def prune(self) -> None:
        with self._database.write() as session:
            for period, seconds in KEPT_FOR.items():
                old = col(UsageRow.start) < Period.DAY.start(time.time() - seconds)
                labels = col(UsageRow.period).in_([period.value, all_keys(period)])
                session.exec(sa.delete(UsageRow).where(labels, old))

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """One reader at a time, among threads and processes alike."""
        self._folder.mkdir(exist_ok=True)
        with open(self._folder / "lock", "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _ingest(self, segment: Path) -> None:
        with self._database.read() as session:
            query = select(CursorRow.applied_bytes).where(CursorRow.segment == segment.name)
            offset = session.exec(query).first() or 0
        records, end, is_closed = read_segment(segment, offset)
        if end > offset:
            with self._database.write() as session:
                session.merge(CursorRow(segment=segment.name, applied_bytes=end))
                self._apply(session, records)
        if is_closed:
            segment.unlink()  # First, so that a crash leaves a spare cursor and not a fresh file.
            with self._database.write() as session:
                session.exec(sa.delete(CursorRow).filter_by(segment=segment.name))

    def _apply(self, session: Session, records: list[Record]) -> None:
        session.add_all(AuditRow.of(record) for record in records if isinstance(record, Audit))
        sums: defaultdict[tuple[str | int, ...], list[int]] = defaultdict(lambda: [0] * len(COUNTS))
        last_used: dict[str, float] = {}
        for usage in (record for record in records if isinstance(record, Usage)):
            last_used[usage.key_id] = usage.time
            tokens = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
            counts = 1, *tokens, usage.aborted, usage.aborted * (tokens[0] + tokens[2])
            for period, start in current_starts(usage.time):
                own = period.value, start, usage.key_id, usage.model, usage.tenant
                for row in sums[own], sums[all_keys(period), start, "", usage.model, ""]:
                    row[:] = map(add, row, counts)
        if not sums:
            return
        insert, connection = self._database.insert(UsageRow), session.connection()
        added = {name: insert.table.c[name] + insert.excluded[name] for name in COUNTS}
        # Rows are locked in one order by all appliances, so that none deadlocks another.
        rows = [dict(zip(_GROUP + COUNTS, (*g, *sums[g]), strict=True)) for g in sorted(sums)]
        connection.execute(insert.on_conflict_do_update(index_elements=_GROUP, set_=added), rows)
        touch = sa.update(KeyRow).where(col(KeyRow.id) == sa.bindparam("key"))
        times = [{"key": key, "last_used_at": last_used[key]} for key in sorted(last_used)]
        connection.execute(touch.values(counted_at=common_time(session)), times)
