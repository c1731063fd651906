"""A batch's life cycle. Each change is one transaction, so a crash can only repeat work."""

import secrets
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.batches.lines import BadFileError, first_model, read_requests
from admin.batches.models import UNFINISHED, BatchRow, LineRow, NewBatch
from admin.batches.results import Result, unanswered
from admin.db.database import Database
from admin.files.models import FileRow
from admin.files.service import Files
from admin.models.names import base_row
from admin.tenant_routes import OpenAIPaging
from admin.usage.ledger import add_usage
from appliance.access.journal import Usage
from appliance.access.keys import Key
from appliance.web.errors import ApiError, conflict, invalid, not_found

_WINDOW_SECONDS = 86400
_MAX_UNFINISHED = 100  # Of a tenant.
_LINES_PER_QUERY = 128
_ERROR_OUTCOMES = ["failed", "stopped", ""]  # The last is that of a line that never ran.


class Position(NamedTuple):
    """A line's position in the order in which a batch's rows are sent."""

    turn: str  # The sort key, as in `LineRow`.
    line: int


FIRST_POSITION = Position("", 0)


class _DraftFile(NamedTuple):
    """An output or error file that is written, but has neither its row nor its name yet."""

    row: FileRow
    path: Path


class Batches:
    """The batches in the database, and their lines."""

    def __init__(self, database: Database, files: Files, model: str) -> None:
        self._database = database
        self._files = files
        self._model = model

    def create(self, key: Key, new: NewBatch) -> dict[str, Any]:
        if self._files.get_local(key.tenant, new.input_file_id).purpose != "batch":
            raise invalid("input_file_id", "upload the file with the purpose `batch`")
        self._files.check_quota(key.tenant, 0)
        unfinished = [batch for batch in self.unfinished() if batch.tenant == key.tenant]
        if len(unfinished) >= _MAX_UNFINISHED:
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
        named = first_model(self._files.path(new.input_file_id))
        with self._database.write() as session:
            self._files.lock(session, key.tenant, new.input_file_id)
            base = base_row(session, named)
            if base and base.nodes:  # Only an appliance that serves it may claim the batch.
                row.model = base.name
            session.add(row)
        return row.to_openai()

    def page(self, paging: OpenAIPaging) -> dict[str, Any]:
        with self._database.read() as session:
            return paging.fetch(session, BatchRow, select(BatchRow))

    def get(self, tenant: str, batch_id: str) -> BatchRow:
        with self._database.read() as session:
            return _find(session, tenant, batch_id)

    def cancel(self, tenant: str, batch_id: str) -> dict[str, Any]:
        with self._database.write() as session:
            row = _find(session, tenant, batch_id, lock=True)
            if row.status in ("validating", "in_progress"):
                _set_status(row, "cancelling")
            elif not row.status.startswith("cancel"):
                raise conflict(f"the batch is {row.status} already")
        return row.to_openai()

    def unfinished(self) -> list[BatchRow]:
        with self._database.read() as session:
            query = select(BatchRow).where(col(BatchRow.status).in_(UNFINISHED))
            return list(session.exec(query.order_by(col(BatchRow.number))))

    def files_in_use(self) -> set[str]:
        """The ids of the input files that unfinished batches still read."""
        return {batch.input_file_id for batch in self.unfinished()}

    def validate(self, batch: BatchRow) -> None:
        """Reads the input file into lines, and moves the batch to `in_progress` or `failed`.

        The lines are stored in short transactions, so that other writers are not held up.
        """
        lines = read_requests(self._files.path(batch.input_file_id), batch.endpoint)
        counts: Counter[str] = Counter()
        errors = []
        self._drop_lines(batch, as_runner=True)
        try:
            while page := list(islice(lines, _LINES_PER_QUERY)):
                invalid_lines = [line for line in page if line["outcome"]]
                counts.update(total=len(page), failed=len(invalid_lines))
                with self._database.write() as session:
                    _lock_as_runner(session, batch)
                    rows = [line | {"batch_id": batch.id} for line in page]
                    session.connection().execute(sa.insert(LineRow), rows)
        except BadFileError as error:
            counts = Counter()
            errors = [error.entry]
            self._drop_lines(batch, as_runner=True)
        with self._database.write() as session:
            row = _lock_as_runner(session, batch)
            stored = select(sa.func.count()).where(col(LineRow.batch_id) == batch.id)
            if session.exec(stored).one() != counts["total"]:
                raise conflict("another appliance had the batch for a while")
            row.counts = dict(counts)
            row.errors = errors
            if errors or row.status == "validating":
                _set_status(row, "failed" if errors else "in_progress")

    def pending_lines(self, batch: BatchRow, after: Position) -> list[Position]:
        """The positions of the next few lines that have no outcome."""
        position = col(LineRow.turn), col(LineRow.line)
        is_later = sa.tuple_(*position) > sa.tuple_(*map(sa.literal, after))
        query = select(*position).filter_by(batch_id=batch.id, outcome="").where(is_later)
        query = query.order_by(*position).limit(_LINES_PER_QUERY)
        with self._database.read() as session:
            return [Position(turn, line) for turn, line in session.exec(query)]

    def pending_row(self, batch: BatchRow, line: int) -> LineRow | None:
        """A line's row, unless it has an outcome or has been dropped."""
        with self._database.read() as session:
            row = session.get(LineRow, (batch.id, line))
        return None if row is None or row.outcome else row

    def record(self, batch: BatchRow, results: list[Result]) -> BatchRow:
        """Stores results and charges for them, and returns the batch as it is now.

        A line keeps its first result, and is charged for that one alone.
        """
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

    def finalize(self, batch: BatchRow) -> None:
        """Writes the output and error files and ends the batch, unless lines may still run."""
        is_cut_short = batch.counts.get("stopped") or self.pending_lines(batch, FIRST_POSITION)
        is_late = batch.status != "finalizing" and time.time() > batch.expires_at
        if batch.status == "cancelling":
            final_status = "cancelled"
        elif is_late and (is_cut_short or batch.status == "validating"):
            final_status = "expired"
        elif not is_cut_short:
            final_status = "completed"
        else:
            return
        if final_status == "completed" and batch.status == "in_progress":
            with self._database.write() as session:
                batch = _find(session, batch.tenant, batch.id, lock=True)
                if batch.status != "in_progress":
                    return
                _set_status(batch, "finalizing")
        with ExitStack() as drafts:
            outputs = self._write_file(drafts, batch, "output", ["completed"], final_status)
            errors = self._write_file(drafts, batch, "errors", _ERROR_OUTCOMES, final_status)
            with self._database.write() as session:
                row = _find(session, batch.tenant, batch.id, lock=True)
                if row.status in UNFINISHED:  # Otherwise another has dropped lines as we read.
                    if row.counts != batch.counts:
                        return
                    row.output_file_id = self._keep_file(session, outputs)
                    row.error_file_id = self._keep_file(session, errors)
                    _set_status(row, final_status)
        self._drop_lines(batch)

    def prune(self) -> None:
        """Deletes the lines that a crash left behind after their batch had ended."""
        with self._database.write() as session:
            ended = select(BatchRow.id).where(col(BatchRow.status).not_in(UNFINISHED))
            session.exec(sa.delete(LineRow).where(col(LineRow.batch_id).in_(ended)))

    def _result_lines(
        self, batch: BatchRow, outcomes: list[str], final_status: str
    ) -> Iterator[bytes]:
        """Yields the JSON lines of the rows with these outcomes, in the input file's order."""
        query = select(LineRow).filter_by(batch_id=batch.id).order_by(col(LineRow.line))
        query = query.limit(_LINES_PER_QUERY)
        last_line = 0
        while True:
            with self._database.read() as session:
                page = session.exec(query.where(col(LineRow.line) > last_line)).all()
            if not page:
                return
            last_line = page[-1].line
            for row in page:
                if row.outcome not in outcomes:
                    continue
                if row.outcome:
                    yield row.data
                else:
                    message = f"the batch was {final_status} before this row had run"
                    yield unanswered(row.line, row.custom_id, f"batch_{final_status}", message).data

    def _write_file(
        self, drafts: ExitStack, batch: BatchRow, kind: str, outcomes: list[str], final_status: str
    ) -> _DraftFile | None:
        """Writes the lines with these outcomes, if any, to a draft that `drafts` removes."""
        lines = self._result_lines(batch, outcomes, final_status)
        first = next(lines, None)
        if first is None:
            return None
        file_id = f"file-{batch.id.removeprefix('batch_')}{kind[0]}"
        now = time.time()
        path = drafts.enter_context(self._files.draft(file_id, chain([first], lines)))
        row = FileRow(
            id=file_id,
            tenant=batch.tenant,
            filename=f"{batch.id}_{kind}.jsonl",
            purpose="batch_output",
            bytes=path.stat().st_size,
            created_at=now,
            expires_at=now + batch.output_seconds,
        )
        return _DraftFile(row, path)

    def _keep_file(self, session: Session, draft: _DraftFile | None) -> str | None:
        """Turns a draft into one of the tenant's files, and returns its id."""
        if draft is None:
            return None
        draft.path.replace(self._files.path(draft.row.id))
        session.add(draft.row)
        return draft.row.id

    def _drop_lines(self, batch: BatchRow, as_runner: bool = False) -> None:
        in_batch = col(LineRow.batch_id) == batch.id
        in_chunk = col(LineRow.line).in_(
            select(LineRow.line).where(in_batch).limit(8 * _LINES_PER_QUERY)
        )
        while True:
            with self._database.write() as session:
                if as_runner:
                    _lock_as_runner(session, batch)
                if not session.exec(sa.delete(LineRow).where(in_batch, in_chunk)).rowcount:
                    return


def _find(session: Session, tenant: str, batch_id: str, lock: bool = False) -> BatchRow:
    query = select(BatchRow).filter_by(id=batch_id, tenant=tenant)
    row = session.exec(query.with_for_update() if lock else query).first()
    if row is None:
        raise not_found("batch", batch_id)
    return row


def _lock_as_runner(session: Session, batch: BatchRow) -> BatchRow:
    """Locks a batch's row, and raises unless its runner is still the same.

    An appliance that was taken for dead may wake up in the middle of its work.
    """
    row = _find(session, batch.tenant, batch.id, lock=True)
    if row.runner != batch.runner or row.status not in UNFINISHED:
        raise conflict("another appliance has taken the batch over")
    return row


def _set_status(row: BatchRow, status: str) -> None:
    row.status = status
    row.reached = row.reached | {status: int(time.time())}
