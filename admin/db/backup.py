"""Backups: a zip of the data folder's files and a SQLite copy of the database, whatever its kind.

An older backup is migrated like any database, and either kind restores into the other.
"""

import contextlib
import os
import re
import secrets
import shutil
import tempfile
import zipfile
from pathlib import Path

import sqlalchemy as sa

from admin.audit.models import AuditRow
from admin.db import migrate
from admin.db.database import IDLE_LIMIT, Database
from admin.db.tables import BACKED_UP, METADATA
from admin.keys.store import next_revision
from admin.nodes import membership
from admin.workers.ingest import Ingester
from admin.zips import opened_zip
from appliance.access.journal import Audit
from appliance.config.errors import StartError, first_line
from appliance.config.paths import DataFolder

_DATABASE = "database.sqlite"
_FILE_NAMES = re.compile(
    r"(api|admin)\.key|profiles/\w+/\w+\.trace\.json\.gz|adapters/\w+\.safetensors|files/file-\w+"
)
_LOCK_TRIES = 100
_TABLES = [METADATA.tables[str(row.__tablename__)] for row in BACKED_UP]


def back_up(database: Database, data: DataFolder, path: Path) -> None:
    """Writes a consistent backup to `path`, atomically. The server may be running."""
    if path.exists() and not zipfile.is_zipfile(path):
        raise StartError(f"{path} exists and is not a backup: choose another name")
    with database.read() as session:
        membership.check_folder(session, data)
    Ingester(database, data.journal).ingest()
    with tempfile.TemporaryDirectory(prefix=".backup-", dir=path.parent) as scratch:
        copy = Database(f"sqlite:///{scratch}/{_DATABASE}")
        migrate.upgrade(copy)
        with database.snapshot() as source, copy.write() as target:
            _copy_tables(source, target.connection())
        copy.engine.dispose()  # Closing moves the write-ahead log into the file.
        temporary = Path(scratch, "backup.zip")
        temporary.touch(mode=0o600)  # It holds the key files.
        with temporary.open("wb") as file:
            with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
                archive.write(Path(scratch, _DATABASE), _DATABASE)
                for name in _files_to_back_up(data):
                    compression = zipfile.ZIP_STORED if name.startswith("adapters/") else None
                    with contextlib.suppress(FileNotFoundError):  # Deleted meanwhile.
                        archive.write(_base_folder(data, name) / name, name, compression)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)


def restore(database: Database, data: DataFolder, path: Path, undo: Path, entry: Audit) -> int:
    """Replaces the database and the files with a backup's, and returns the keys' new revision.

    All of the backup is checked before anything changes, and what it replaces is saved in `undo`.
    """
    with (
        tempfile.TemporaryDirectory(prefix=".restore-", dir=data.root) as scratch,
        tempfile.TemporaryDirectory(prefix=".restore-", dir=data.shared) as shared_scratch,
    ):
        unpacked = DataFolder(scratch, shared_scratch)  # A file is moved only within its disk.
        names = _unpack(path, unpacked)
        saved = Database(f"sqlite:///{scratch}/{_DATABASE}")
        if not sa.inspect(saved.engine).has_table("alembic_version"):
            raise StartError(f"{path} holds no database: name a file that `db backup` wrote")
        migrate.upgrade(saved)
        back_up(database, data, undo)
        with (
            Ingester(database, data.journal).exclusive(),
            saved.engine.connect() as source,
            database.write() as session,
        ):
            revision = next_revision(session, epoch=secrets.token_hex(8))
            if not database.file:
                _lock_tables(session.connection())
            membership.adopt(session, data)
            _copy_tables(source, session.connection())
            for name in "keys", "tenants":
                session.connection().execute(
                    sa.update(METADATA.tables[name]).values(revision=revision)
                )
            session.add(AuditRow.of(entry, target=path.name))
            session.flush()
            # Before the commit, so that an appliance that sees it finds the key files that belong.
            _replace_files(data, unpacked, names)
        saved.engine.dispose()
    return revision


def _replace_files(data: DataFolder, unpacked: DataFolder, names: list[str]) -> None:
    for name in set(_files_to_back_up(data)) - set(names):
        if name.startswith("profiles/"):  # Admin sweeps adapters once none is in use.
            shutil.rmtree((data.root / name).parent, ignore_errors=True)
    for name in names:
        target = _base_folder(data, name) / name
        target.parent.mkdir(parents=True, exist_ok=True)
        (_base_folder(unpacked, name) / name).replace(target)


def _base_folder(data: DataFolder, name: str) -> Path:
    """The folder that a name in a backup is relative to."""
    return data.shared if name.startswith(("adapters/", "files/")) else data.root


def _files_to_back_up(data: DataFolder) -> list[str]:
    local = data.api_key, data.admin_key, *data.profiles.glob("*/*")
    shared = *data.adapters.glob("*"), *data.files.glob("*")
    names = [path.relative_to(data.root).as_posix() for path in local if path.is_file()]
    names += [path.relative_to(data.shared).as_posix() for path in shared if path.is_file()]
    return [name for name in names if _FILE_NAMES.fullmatch(name)]


def _unpack(path: Path, into: DataFolder) -> list[str]:
    """Extracts a backup, and returns the names of its files other than the database."""
    try:
        with opened_zip(path) as archive:
            names = [
                name for name in archive.namelist() if name != _DATABASE and not name.endswith("/")
            ]
            if unknown := [name for name in names if not _FILE_NAMES.fullmatch(name)]:
                raise StartError(
                    f"{path} holds {unknown[0]!r}, which this release does not store: "
                    "restore it with the release that wrote it"
                )
            for name in [_DATABASE, *names]:
                Path(archive.extract(name, _base_folder(into, name))).chmod(0o600)
    except (zipfile.BadZipFile, KeyError) as error:
        raise StartError(
            f"{path} is not a complete backup ({first_line(error)}): use another"
        ) from None
    return names


def _lock_tables(target: sa.Connection) -> None:
    """Locks the tables on Postgres.

    Appliances lock them in other orders, so each try gives up before that counts as a deadlock.
    """
    names = ", ".join(table.name for table in _TABLES)
    target.exec_driver_sql(f"SET LOCAL {IDLE_LIMIT} = 0; SET LOCAL lock_timeout = '300ms'")
    for tries_left in reversed(range(_LOCK_TRIES)):
        try:
            with target.begin_nested():
                target.exec_driver_sql(f"LOCK TABLE {names} IN EXCLUSIVE MODE")
            return
        except sa.exc.OperationalError as error:
            if error.connection_invalidated or not tries_left:
                raise


def _copy_tables(source: sa.Connection, target: sa.Connection) -> None:
    on_postgres = target.dialect.name == "postgresql"
    for table in _TABLES:
        target.execute(table.delete())
        rows = source.execute(table.select().execution_options(yield_per=500)).mappings()
        for chunk in rows.partitions():
            target.execute(table.insert(), [dict(row) for row in chunk])
        id_column = table.autoincrement_column
        if on_postgres and id_column is not None:
            sequence = sa.func.pg_get_serial_sequence(table.name, id_column.name)
            last = sa.func.coalesce(sa.func.max(id_column), 0)
            # With `is_called` false, the sequence's next value is the one that is set.
            target.execute(sa.select(sa.func.setval(sequence, last + 1, sa.false())))
