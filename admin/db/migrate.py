"""Brings a database to this release's schema."""

import fcntl
import logging
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from admin.db.database import Database, cause
from appliance.config.errors import StartError

log = logging.getLogger(__name__)
# By place, not by name: another project's `migrations` package may be importable.
SCRIPTS = Path(__file__).parents[2] / "migrations"
_LOCK_ID = 0x6170706C


def alembic_config(connection: sa.Connection | None = None, scripts: Path = SCRIPTS) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    return config


def is_current(database: Database, scripts: Path = SCRIPTS) -> bool:
    with _explained(database), database.engine.connect() as connection:
        return _revision(connection, database, scripts)[1]


def upgrade(database: Database, scripts: Path = SCRIPTS) -> None:
    """In one transaction, and under a lock, so that two may start at once."""
    with _explained(database), _file_lock(database), database.write() as session:
        connection = session.connection()
        if not database.file:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCK_ID)))
        revision, current = _revision(connection, database, scripts)
        if current:
            return
        if database.file and revision:
            _save_copy(database.file, revision)
        command.upgrade(alembic_config(connection, scripts), "head")
    log.info("Migrated %s", database)


def _revision(
    connection: sa.Connection, database: Database, scripts: Path
) -> tuple[str | None, bool]:
    revision = MigrationContext.configure(connection).get_current_revision()
    known = ScriptDirectory.from_config(alembic_config(scripts=scripts))
    if revision and revision not in {script.revision for script in known.walk_revisions()}:
        raise StartError(
            f"the database {database} is from a newer release (schema {revision}): "
            "upgrade Appliance, or restore a backup into a new database"
        )
    return revision, revision == known.get_current_head()


def _save_copy(file: Path, revision: str) -> None:
    copy = file.with_name(f"{file.name}.{revision}-{time.strftime('%Y%m%d-%H%M%S')}.bak")
    copy.touch(mode=0o600)
    with closing(sqlite3.connect(file)) as source, closing(sqlite3.connect(copy)) as target:
        source.backup(target)
    log.info("Saved the database as %s before migrating it", copy)


@contextmanager
def _file_lock(database: Database) -> Iterator[None]:
    """SQLite's own lock times out, and does not cover the switch to write-ahead logging."""
    if database.file is None:
        yield
        return
    with database.file.with_name(f"{database.file.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def _explained(database: Database) -> Iterator[None]:
    try:
        yield
    except (sa.exc.SQLAlchemyError, sqlite3.Error, OSError) as error:
        raise StartError(
            f"cannot use the database {database} ({cause(error)}): check it, and --database-url"
        ) from None
