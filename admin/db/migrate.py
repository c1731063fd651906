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

from admin.db.database import Database, driver_message
from appliance.config.errors import StartError

log = logging.getLogger(__name__)
# By path, not by name: another project's `migrations` package may be importable.
SCRIPTS = Path(__file__).parents[2] / "migrations"
_LOCK_ID = 0x6170706C


def alembic_config(connection: sa.Connection | None = None, scripts: Path = SCRIPTS) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(scripts).replace("%", "%%"))
    return config


def is_current(database: Database, scripts: Path = SCRIPTS) -> bool:
    """Whether the database has this release's schema."""
    with _as_start_error(database), database.engine.connect() as connection:
        _, current = _schema_state(connection, database, scripts)
        return current


def upgrade(database: Database, scripts: Path = SCRIPTS) -> None:
    """Runs the missing migrations, after saving a copy of a SQLite database.

    They run in one transaction and under a lock, so that two appliances may start at once.
    """
    with _as_start_error(database), _file_lock(database), database.write() as session:
        connection = session.connection()
        if not database.file:
            connection.execute(sa.select(sa.func.pg_advisory_xact_lock(_LOCK_ID)))
        revision, current = _schema_state(connection, database, scripts)
        if current:
            return
        if database.file and revision:
            _save_copy(database.file, revision)
        command.upgrade(alembic_config(connection, scripts), "head")
    log.info("Migrated %s", database)


def _schema_state(
    connection: sa.Connection, database: Database, scripts: Path
) -> tuple[str | None, bool]:
    """The schema's revision, and whether that is the latest. A newer one is refused."""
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
    """Locks a SQLite database against other migrations.

    SQLite's own lock times out, and does not cover the switch to write-ahead logging.
    """
    if database.file is None:
        yield
        return
    with database.file.with_name(f"{database.file.name}.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def _as_start_error(database: Database) -> Iterator[None]:
    try:
        yield
    except (sa.exc.SQLAlchemyError, sqlite3.Error, OSError) as error:
        raise StartError(
            f"cannot use the database {database} ({driver_message(error)}): "
            "check it, and --database-url"
        ) from None
