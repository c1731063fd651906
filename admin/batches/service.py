"""A batch's states. Each change is one transaction, so a crash can repeat only work."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.batches.lines import BadFileError, Result, read_requests, unanswered
from admin.batches.models import UNFINISHED, BatchRow, LineRow, NewBatch
from admin.db.database import Database
from admin.files.models import FileRow
from admin.files.service import Files
from admin.tenant_routes import Listing
from admin.usage.ledger import add_usage
from appliance.access.journal import Usage
from appliance.access.keys import Key
from appliance.web.errors import ApiError, conflict, invalid, not_found

_WINDOW_SECONDS = 86400
_MAX_UNFINISHED = 100  # Of a tenant.
_PAGE = 128


class Batches:
    def __init__(self, database: Database, files: Files, model: str) -> None:
        self._database = database
        self._files = files
        self._model = model

    def create(self, key: Key, new: NewBatch) -> dict[str, Any]:
        if self._files.local(key.tenant, new.input_file_id).purpose != "batch":
            raise invalid("input_file_id", "upload the file with the purpose `batch`")
        self._files.check_room(key.tenant, 0)
        if sum(batch.tenant == key.tenant for batch in self.unfinished()) >= _MAX_UNFINISHED:
            raise ApiError(429, f"{_MAX_UNFINISHED} of your batches are unfinished: wait for some")
        now = time.time()
        row = BatchRow(
            id=f"batch_{secrets.token_hex(12)}",
            tenant=key.tenant,
            key_id=key.id,
            endpoint=new.endpoint,
            input_file_id=new.input_file_id,
            output_seconds=new.output_expires_after.seconds,
            status="validating",
            created_at=now,
            expires_at=now + _WINDOW_SECONDS,
            reached={},
            counts={},
            errors=[],
            labels=new.metadata or {},
            model=self._model,
        )
        with self._database.write() as session:
            self._files.hold(session, key.tenant, new.input_file_id)
            session.add(row)
        return row.out()

    def page(self, listing: Listing) -> dict[str, Any]:
        with self._database.read() as session:
            return listing.fetch(session, BatchRow, select(BatchRow))

    def get(self, tenant: str, name: str) -> BatchRow:
        with self._database.read() as session:
            return _find(session, tenant, name)

    def cancel(self, tenant: str, name: str) -> dict[str, Any]:
        with self._database.write() as session:
            row = _find(session, tenant, name, lock=True)
            if row.status in ("validating", "in_progress"):
                _reach(row, "cancelling")
            elif not row.status.startswith("cancel"):
                raise conflict(f"the batch is {row.status} already")
        return row.out()

    def unfinished(self) -> list[BatchRow]:
        with self._database.read() as session:
            query = select(BatchRow).where(col(BatchRow.status).in_(UNFINISHED))
            return list(session.exec(query.order_by(col(BatchRow.number))))

    def files_in_use(self) -> set[str]:
        return {batch.input_file_id for batch in self.unfinished()}

    def validate(self, batch: BatchRow) -> None:
        """Stores the lines in short transactions, so that other writers are not held up."""
        lines = read_requests(self._files.path(batch.input_file_id), batch.endpoint)
        counts, errors = Counter[str](), []
        self._drop_lines(batch, as_runner=True)
        try:
            while page := [*islice(lines, _PAGE)]:
                counts.update(total=len(page), failed=sum(bool(line["outcome"]) for line in page))
                with self._database.write() as session:
                    _as_runner(session, batch)
                    rows = [line | {"batch_id": batch.id} for line in page]
                    session.connection().execute(sa.insert(LineRow), rows)
        except BadFileError as error:
            counts, errors = Counter(), [error.entry]
            self._drop_lines(batch, as_runner=True)
        with self._database.write() as session:
            row = _as_runner(session, batch)
            stored = select(sa.func.count()).where(col(LineRow.batch_id) == batch.id)
            if session.exec(stored).one() != counts["total"]:
                raise conflict("another appliance had the batch for a while")
            row.counts, row.errors = dict(counts), errors
            if errors or row.status == "validating":
                _reach(row, "failed" if errors else "in_progress")

    def waiting(self, batch: BatchRow, after: tuple[str, int]) -> list[tuple[str, int]]:
        """The next few that have no outcome, as (turn, line)."""
        place = col(LineRow.turn), col(LineRow.line)
        query = select(*place).filter_by(batch_id=batch.id, outcome="").order_by(*place)
        with self._database.read() as session:
            later = sa.tuple_(*place) > sa.tuple_(*map(sa.literal, after))
            return [(turn, line) for turn, line in session.exec(query.where(later).limit(_PAGE))]

    def request(self, batch: BatchRow, line: int) -> LineRow | None:
        with self._database.read() as session:
            row = session.get(LineRow, (batch.id, line))
        return None if row is None or row.outcome else row

    def record(self, batch: BatchRow, results: list[Result]) -> BatchRow:
        """A line keeps its first result, and is charged for it. Returns the batch as it is now."""
        if not results:
            return self.get(batch.tenant, batch.id)
        with self._database.write() as session:
            row = _find(session, batch.tenant, batch.id, lock=True)
            if row.status not in UNFINISHED:
                return row
            counts = Counter(row.counts)
            usages: list[Usage] = []
            for result in results:
                update = sa.update(LineRow).filter_by(
                    batch_id=batch.id, line=result.line, outcome=""
                )
                if session.exec(update.values(outcome=result.outcome, data=result.data)).rowcount:
                    counts.update(result.tokens | {result.outcome: 1})
                    usages += result.usages
            row.counts = dict(counts)
            add_usage(self._database, session, usages)
        return row

    def conclude(self, batch: BatchRow) -> None:
        """Writes the files, unless lines are left that may still run."""
        is_late = batch.status != "finalizing" and time.time() > batch.expires_at
        state = "cancelled" if batch.status == "cancelling" else "expired" if is_late else ""
        if batch.counts.get("stopped") or self.waiting(batch, ("", 0)):
            if not state:
                return
        elif batch.status == "in_progress":
            state = ""
            with self._database.write() as session:
                batch = _find(session, batch.tenant, batch.id, lock=True)
                if batch.status != "in_progress":
                    return
                _reach(batch, "finalizing")
        with ExitStack() as drafts:
            outputs = self._write(drafts, batch, "output", ["completed"], state)
            errors = self._write(drafts, batch, "errors", ["failed", "stopped", ""], state)
            with self._database.write() as session:
                row = _find(session, batch.tenant, batch.id, lock=True)
                if row.status in UNFINISHED:  # Otherwise another has dropped lines as we read.
                    if row.counts != batch.counts:
                        return
                    for file, draft in filter(None, (outputs, errors)):
                        draft.replace(self._files.path(file.id))
                        session.add(file)
                    row.output_file_id = outputs[0].id if outputs else None
                    row.error_file_id = errors[0].id if errors else None
                    _reach(row, state or "completed")
        self._drop_lines(batch)

    def prune(self) -> None:
        """What a crash left between a batch's end and the dropping of its lines."""
        with self._database.write() as session:
            ended = select(BatchRow.id).where(col(BatchRow.status).not_in(UNFINISHED))
            session.exec(sa.delete(LineRow).where(col(LineRow.batch_id).in_(ended)))

    def _results(self, batch: BatchRow, outcomes: list[str], state: str) -> Iterator[bytes]:
        query = select(LineRow).filter_by(batch_id=batch.id).order_by(col(LineRow.line))
        last = 0
        while True:
            with self._database.read() as session:
                page = session.exec(query.where(col(LineRow.line) > last).limit(_PAGE)).all()
            if not page:
                return
            last = page[-1].line
            for row in (row for row in page if row.outcome in outcomes):
                why = f"batch_{state}", f"the batch was {state} before this row had run"
                yield row.data if row.outcome else unanswered(row.line, row.custom_id, *why).data

    def _write(
        self, drafts: ExitStack, batch: BatchRow, kind: str, outcomes: list[str], state: str
    ) -> tuple[FileRow, Path] | None:
        lines = self._results(batch, outcomes, state)
        if (first := next(lines, None)) is None:
            return None
        name, now = f"file-{batch.id.removeprefix('batch_')}{kind[0]}", time.time()
        draft = drafts.enter_context(self._files.draft(name, chain([first], lines)))
        row = FileRow(
            id=name,
            tenant=batch.tenant,
            filename=f"{batch.id}_{kind}.jsonl",
            purpose="batch_output",
            bytes=draft.stat().st_size,
            created_at=now,
            expires_at=now + batch.output_seconds,
        )
        return row, draft

    def _drop_lines(self, batch: BatchRow, as_runner: bool = False) -> None:
        own = col(LineRow.batch_id) == batch.id
        some = col(LineRow.line).in_(select(LineRow.line).where(own).limit(8 * _PAGE))
        while True:
            with self._database.write() as session:
                if as_runner:
                    _as_runner(session, batch)
                if not session.exec(sa.delete(LineRow).where(own, some)).rowcount:
                    return


def _find(session: Session, tenant: str, name: str, lock: bool = False) -> BatchRow:
    query = select(BatchRow).filter_by(id=name, tenant=tenant)
    if (row := session.exec(query.with_for_update() if lock else query).first()) is None:
        raise not_found("batch", name)
    return row


def _as_runner(session: Session, batch: BatchRow) -> BatchRow:
    """Locks it. An appliance that was taken for dead may wake up in the middle of its work."""
    row = _find(session, batch.tenant, batch.id, lock=True)
    if row.runner != batch.runner or row.status not in UNFINISHED:
        raise conflict("another appliance has taken the batch over")
    return row


def _reach(row: BatchRow, status: str) -> None:
    row.status, row.reached = status, row.reached | {status: int(time.time())}
