"""A version whose update was answered with 200 is never lost."""

import sqlite3
from contextlib import closing

import pytest

from tests.support.server import ADMIN_KEY, Server, bearer, wait_for
from tests.support.weights import UP, payload, tensors_of


@pytest.mark.long
def test_versions_outlast_the_engine_while_the_database_is_locked(tiny, tmp_path):
    tensors = tensors_of(tiny, UP)

    def push(label):
        body = payload(tensors, weight_version=label)
        reply = server.http.post(
            "/update_weights_from_tensor", json=body, headers=bearer(ADMIN_KEY)
        )
        return reply.status_code

    with Server(tiny, tmp_path) as server:
        engine = server.children()["engine"]
        with closing(sqlite3.connect(server.data / "appliance.db", timeout=60)) as database:
            database.execute("BEGIN EXCLUSIVE")
            assert [push(label) for label in "1234"] == [200] * 4
            server.kill("engine", engine)
            wait_for(lambda: push("5") == 200, 180)
        wait_for(lambda: server.restarts("engine"))
        listed = server.get("/weight-versions")["data"]
        assert [version["version"] for version in listed] == [*"54321", "default"]
        assert [version["active"] for version in listed] == [True] + [False] * 5
        wait_for(lambda: not any(server.data.glob("weights/*.backlog/*")))
