"""A database's error is answered by its code, whatever its text says."""

import asyncio
from unittest.mock import MagicMock

import pytest
import sqlalchemy as sa

from admin.app import create_app

RAISE = "DO $$ BEGIN RAISE '{}' USING ERRCODE = '{}'; END $$"
CASES = {
    "sqlite": [
        (["PRAGMA max_page_count = 1", "CREATE TABLE big AS SELECT zeroblob(1e6)"], 507),
        (["SELECT * FROM full_moon"], 503),
        (['SELECT * FROM "No space"'], 503),
    ],
    "postgresql": [
        ([RAISE.format("kein Platz", "disk_full")], 507),
        ([RAISE.format("role full_stack has too many", "too_many_connections")], 503),
        ([RAISE.format("No space in shared memory", "out_of_memory")], 503),
    ],
}


def status_for(error):
    app = create_app(MagicMock())
    app.respond = lambda request, answer: asyncio.sleep(0, answer.status)
    return asyncio.run(app.exception_handlers[sa.exc.OperationalError](None, error))


def test_only_a_full_disk_gets_507(database):
    for statements, status in CASES[database.engine.name]:
        with pytest.raises(sa.exc.OperationalError) as caught, database.write() as session:
            for statement in statements:
                session.connection().exec_driver_sql(statement)
        assert status_for(caught.value) == status
