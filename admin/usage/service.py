"""Usage reports and statements, as pages of JSON or as CSV."""

import csv
import io
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal
from tempfile import SpooledTemporaryFile
from typing import IO, Any

import sqlalchemy as sa

from admin.db.database import Database
from admin.fields import Page, Paging
from admin.usage.models import StatementOut, UsageOut, join_cost
from admin.usage.query import UsageQuery
from admin.workers.ingest import Ingester
from appliance.access.amounts import plain

_IN_MEMORY_BYTES = 1 << 20


class UsageReports:
    """The reader of the usage ledger. Each report first ingests the journal."""

    def __init__(self, database: Database, ingester: Ingester, currency: str) -> None:
        self._currency = currency
        self._database = database
        self._ingester = ingester

    def page(self, query: UsageQuery, paging: Paging) -> Page[UsageOut]:
        self._ingester.ingest()
        with self._database.snapshot() as connection:
            return _page(connection, query, paging)

    def statement(self, month: str, tenant: str | None, paging: Paging) -> StatementOut:
        query = UsageQuery.of_month(month, tenant)
        self._ingester.ingest()
        with self._database.snapshot() as connection:
            lines = _page(connection, query, paging)
            (total,) = _page(connection, replace(query, group_columns=[]), Paging(1, None)).data
        return StatementOut(
            month=month,
            currency=self._currency,
            total=total,
            data=lines.data,
            next_cursor=lines.next_cursor,
        )

    def statement_csv(self, month: str, tenant: str | None) -> IO[bytes]:
        return self.csv(UsageQuery.of_month(month, tenant), currency=self._currency, month=month)

    def csv(self, query: UsageQuery, **constants: str) -> IO[bytes]:
        """All the rows, in a temporary file, so that a slow reader holds no connection."""
        statement = query.to_sql(time.time())
        self._ingester.ingest()
        with ExitStack() as on_failure, self._database.snapshot() as connection:
            spool = on_failure.enter_context(SpooledTemporaryFile(_IN_MEMORY_BYTES))
            file = io.TextIOWrapper(spool, "utf-8", newline="")
            writer = csv.writer(file)
            result = connection.execution_options(yield_per=1000).execute(statement)
            writer.writerow([*_with_cost(dict.fromkeys(result.keys(), 0)), *constants])
            for row in result.mappings():
                cells = _with_cost(row) | constants
                writer.writerow(_cell(name, value) for name, value in cells.items())
            on_failure.pop_all()
        file.seek(0)
        return file.detach()


def _page(connection: sa.Connection, query: UsageQuery, paging: Paging) -> Page[UsageOut]:
    offset = paging.cursor or 0
    statement = query.to_sql(time.time(), offset, paging.limit + 1)
    rows = connection.execute(statement).mappings().all()
    data = [UsageOut.model_validate(_with_cost(row)) for row in rows[: paging.limit]]
    next_cursor = str(offset + len(data)) if len(rows) > len(data) else None
    return Page(data=data, next_cursor=next_cursor)


def _with_cost(row: Mapping[Any, Any]) -> dict[str, Any]:
    """A report's row, whose two cost columns have become a last one, `cost`."""
    fields = dict(row)
    fields["cost"] = join_cost(fields.pop("cost_micros"), fields.pop("cost_picos"))
    return fields


def _cell(name: str, value: Any) -> Any:
    if name == "time":
        return datetime.fromtimestamp(value, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    if isinstance(value, Decimal):
        return plain(value)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # A spreadsheet would run it as a formula.
    return value
