"""Migrations, failover, backups and restores."""

import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from types import SimpleNamespace

import psycopg
import pytest
import sqlalchemy as sa
from alembic import command as alembic

from admin.db import migrate
from admin.db.database import Database
from admin.db.tables import BACKED_UP, METADATA, NOT_BACKED_UP
from admin.keys.publisher import KeyPublisher
from admin.keys.store import add_key, add_tenant, next_revision
from admin.models.store import ModelStore
from appliance.access.keys import KeyRing, digest
from appliance.config.errors import StartError
from tests.support.postgres import Postgres
from tests.support.server import ROOT, Server, bearer, command, wait_for


def test_the_migrations_make_the_models_schema(database):
    with database.engine.connect() as connection:
        alembic.check(migrate.alembic_config(connection))
    assert {row.__tablename__ for row in BACKED_UP + NOT_BACKED_UP} == set(METADATA.tables)


def test_several_may_migrate_at_once(new_url):
    url = new_url()
    code = (
        "import sys; from admin.db import database as db, migrate; print(flush=True); input();"
        "migrate.upgrade(db.Database(sys.argv[1]))"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    processes = [
        subprocess.Popen([sys.executable, "-c", code, url], cwd=ROOT, **pipes) for _ in range(3)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert migrate.is_current(Database(url))


def next_release(folder, body):
    """A copy of the migrations, with one more whose `upgrade` runs `body`."""
    scripts = shutil.copytree(migrate.SCRIPTS, folder / "migrations")
    head = max(path.name[:4] for path in (scripts / "versions").glob("*.py"))
    header = f"from alembic import op\nrevision, down_revision = 'later', '{head}'\n"
    (scripts / "versions/later.py").write_text(f"{header}def upgrade():\n    {body}\n")
    return scripts


def test_a_file_is_saved_before_a_migration_and_a_newer_database_is_refused(database, tmp_path):
    migrate.upgrade(database, next_release(tmp_path, "op.drop_table('audit')"))
    if database.file:
        (copy,) = database.file.parent.glob("*.bak")
        with closing(sqlite3.connect(copy)) as saved:
            assert saved.execute("SELECT count(*) FROM audit").fetchone() == (0,)
    with pytest.raises(StartError, match="from a newer release") as caught:
        migrate.upgrade(database)
    assert "s3cret" not in str(caught.value)


def test_a_migration_that_fails_changes_nothing(database, tmp_path):
    with pytest.raises(StartError):
        migrate.upgrade(
            database, next_release(tmp_path, "op.drop_table('audit'); op.drop_table('no')")
        )
    assert migrate.is_current(database)
    assert sa.inspect(database.engine).has_table("audit")


def write(database, statement):
    with database.write() as session:
        result = session.connection().exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None


@pytest.mark.stack
def test_no_transaction_leaves_a_statement_in_its_session(postgres):
    """Behind PgBouncer, the next transaction may get another session."""
    database = Database(postgres.new_database())
    assert {write(database, "SELECT count(*) FROM pg_prepared_statements") for _ in range(9)} == {0}
    database.engine.dispose()


@pytest.mark.stack
def test_writes_find_the_server_that_takes_them(postgres):
    def set_read_only(url, value):
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("SET default_transaction_read_only = off")
            connection.execute(f"ALTER DATABASE postgres SET default_transaction_read_only={value}")

    with Postgres() as other:
        standby, primary = (sa.make_url(one.new_database()) for one in (other, postgres))
        alone = standby.set(database="postgres").render_as_string(hide_password=False)
        set_read_only(alone, "on")
        both = Database(alone.replace("/postgres", f",127.0.0.1:{primary.port}/postgres"))
        assert write(both, "SHOW port") == str(primary.port)
        assert str(primary.port) in str(both) and "s3cret" not in str(both)

        database = Database(alone)
        with pytest.raises(sa.exc.InternalError, match="read-only"):
            write(database, "CREATE TABLE one ()")
        set_read_only(alone, "off")  # For new sessions only, as when a name moves to the primary.
        write(database, "CREATE TABLE one ()")
        both.engine.dispose()
        database.engine.dispose()


@pytest.mark.stack
@pytest.mark.long
def test_backup_restore_and_recovery_while_serving(tiny, new_url, tmp_path):
    url = new_url()
    saved = tmp_path / "saved.zip"
    with Server(tiny, tmp_path, "--database-url", url, key=None) as server:
        flags = ["--data-dir", server.data, "--database-url", url]
        kept = server.new_key(token_budget=100)
        profile = server.create("/profiles", num_steps=1)["id"]
        server.generate(kept)
        wait_for(lambda: server.get(f"/profiles/{profile}")["status"] == "done")
        trace = server.admin.get(f"/profiles/{profile}/trace").content
        assert command("db", "backup", saved, *flags).returncode == 0
        assert command("db", "backup", server.data / "admin.key", *flags).returncode == 1
        assert saved.stat().st_mode & 0o777 == 0o600

        later = server.new_key()
        server.generate(kept, 80, 10)
        server.admin.delete(f"/keys/{kept['id']}")
        server.admin.delete(f"/profiles/{profile}")
        escaping = shutil.copy(saved, tmp_path / "escaping.zip")
        cut = tmp_path / "cut.zip"
        cut.write_bytes(saved.read_bytes()[:-200])
        with zipfile.ZipFile(escaping, "a") as archive:
            archive.writestr("../outside", "x")
        for bad in cut, escaping:
            done = command("db", "restore", bad, *flags)
            assert (done.returncode, "Traceback" in done.stderr) == (1, False)
        assert server.generate(later).status_code == 200

        assert command("db", "restore", *flags, saved).returncode == 0
        assert server.generate(later).status_code == 401
        assert server.usage(kept)["requests"] == 1
        assert server.generate(kept).headers["x-ratelimit-remaining-tokens"] == "84"
        assert server.admin.get(f"/profiles/{profile}/trace").content == trace
        assert server.generate(server.new_key()).status_code == 200
        assert server.create("/cache-flushes")["tokens_freed"] > 0

        for _ in range(2):
            lost = (server.data / "admin.key").read_text().strip()
            found = command("keys", "recover", *flags).stdout.split()[-1]
            statuses = [
                server.admin.get("/keys", headers=bearer(s)).status_code for s in (lost, found)
            ]
            assert statuses == [401, 200]

    # Onto another machine, with SQLite whatever the first one had.
    elsewhere = tmp_path / "elsewhere"
    assert command("db", "restore", saved, "--data-dir", elsewhere / "data").returncode == 0
    with Server(tiny, elsewhere, key=None) as restored:
        assert restored.admin_key == server.admin_key
        assert restored.generate(kept).headers["x-ratelimit-remaining-tokens"] == "84"


@pytest.mark.long
def test_appliances_that_share_a_database_share_its_keys(server, tiny, tmp_path):
    url = server.process.args[server.process.args.index("--database-url") + 1]
    with Server(tiny, tmp_path, "--database-url", url, key=None) as second:
        key = server.new_key()
        wait_for(lambda: second.generate(key).status_code == 200)
        wait_for(lambda: server.usage(key)["requests"] == 1)
        assert len(server.get("/nodes")["data"]) == 2
        assert (
            second.generate({"secret": "test-key"}).status_code == 401
        )  # A flag's key is its own.
        server.admin.delete(f"/keys/{key['id']}")
        wait_for(lambda: second.generate(key).status_code == 401)
    assert len(server.get("/nodes")["data"]) == 1


def test_a_listed_model_without_prices_keeps_those_of_the_api(database, tiny):
    def start(**entry):
        imports = SimpleNamespace(base_names=["default"], roots=[])
        listed = [{"name": "chat", "source": str(tiny), "prices": None} | entry]
        store = ModelStore(database, SimpleNamespace(imports=imports, listed_models=listed))
        store.register_listed()
        return store.find("chat").prices

    prices = start(prices={"input": 0.1, "output": 2})
    assert prices == {"input": "0.1", "cached_input": None, "output": "2"}
    assert start(pinned=True) == prices


def test_a_tenants_weight_replaces_its_keys(database, tmp_path):
    with database.write() as session:
        revision = next_revision(session)
        add_tenant(session, revision, "team").weight = 3
        for name in "team", "other":
            key = add_key(session, revision, name=name, scopes=[], digest=digest(name), prefix="")
            key.tenant, key.weight = name, 7
    KeyPublisher(database, tmp_path / "keys", []).sync()
    ring = KeyRing(tmp_path / "keys")
    assert [ring.find(name, 0).weight for name in ("team", "other")] == [3, 7]
