"""Usage reports, as pages of JSON or as CSV."""

import csv
import io
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from admin.db.database import Database
from admin.fields import Page, Paging
from admin.usage.models import UsageOut
from admin.usage.query import UsageQuery
from admin.workers.ingest import Ingester

_CSV_BYTES = 64 << 10


class UsageReports:
    """The reader of the usage ledger. Each report first ingests the journal."""

    def __init__(self, database: Database, ingester: Ingester) -> None:
        self._database = database
        self._ingester = ingester

    def page(self, query: UsageQuery, paging: Paging) -> Page[UsageOut]:
        self._ingester.ingest()
        offset = paging.cursor or 0
        with self._database.engine.connect() as connection:
            statement = query.to_sql(time.time(), offset, paging.limit + 1)
            rows = connection.execute(statement).mappings().all()
        data = [UsageOut.model_validate(dict(row)) for row in rows[: paging.limit]]
        next_cursor = str(offset + len(data)) if len(rows) > len(data) else None
        return Page(data=data, next_cursor=next_cursor)

    def csv(self, query: UsageQuery) -> Iterator[str]:
        """All the rows, in chunks. A bad query raises now, and not at the first chunk."""
        self._ingester.ingest()
        return self._csv(query.to_sql(time.time()))

    def _csv(self, statement: sa.Select[Any]) -> Iterator[str]:
        out = io.StringIO()
        writer = csv.writer(out)
        with self._database.engine.connect() as connection:
            result = connection.execution_options(yield_per=1000).execute(statement)
            writer.writerow(result.keys())
            for row in result.mappings():
                writer.writerow(_cell(name, value) for name, value in row.items())
                if out.tell() > _CSV_BYTES:
                    yield out.getvalue()
                    out.seek(0)
                    out.truncate()
        yield out.getvalue()


def _cell(name: str, value: Any) -> Any:
    if name == "time":
        return datetime.fromtimestamp(value, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # A spreadsheet would run it as a formula.
    return value
