"""Every test here that touches a database runs on SQLite, and under `stack` on Postgres."""

import pytest

from admin.db import migrate
from admin.db.database import Database
from tests.support.server import Server


@pytest.fixture(
    scope="package", params=["sqlite", pytest.param("postgres", marks=pytest.mark.stack)]
)
def new_url(request, tmp_path_factory):
    if request.param == "postgres":
        return request.getfixturevalue("postgres").new_database
    return lambda: f"sqlite:///{tmp_path_factory.mktemp('db')}/appliance.db"


@pytest.fixture
def database(new_url):
    database = Database(new_url())
    migrate.upgrade(database)
    yield database
    database.engine.dispose()


@pytest.fixture(scope="package")
def shared_server(endless, new_url, tmp_path_factory):
    flags = ["--database-url", new_url(), "--served-model-name", "tiny", "--max-profiles", 3]
    with Server(endless, tmp_path_factory.mktemp("admin"), *flags) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    shared_server.wait_until_idle()
    assert "Traceback" not in shared_server.log
