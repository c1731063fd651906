"""Maintenance commands that work directly on the database, with or without a server.

Run as `python -m admin.db.maintenance COMMAND [FILE] [FLAGS]`.
"""

import getpass
import os
import sys
import time
from pathlib import Path

import sqlalchemy as sa
from sqlmodel import col, select

from admin.audit.models import AuditRow
from admin.db import backup, migrate
from admin.db.database import Database, driver_message
from admin.keys.models import KeyRow
from admin.keys.store import add_key, next_revision
from admin.nodes import membership
from admin.nodes.models import online_nodes
from admin.responses.service import Responses
from appliance.access.journal import Audit
from appliance.access.keys import Scope, digest, new_secret, prefix
from appliance.access.response_spool import ResponseSpool
from appliance.config.admin import ADMIN_KEY_NAME
from appliance.config.errors import StartError
from appliance.config.paths import DataFolder
from appliance.config.private_files import write_private
from appliance.config.settings import Settings
from appliance.config.sources import parse_command_line, resolve_settings
from appliance.launch.host import make_data_folder

_APPLY_SECONDS = 5


def main(command: str, *args: str) -> None:
    """Runs `check`, `upgrade`, `backup`, `restore` or `recover`."""
    settings, files = _parse_arguments(command, args)
    data = settings.folders
    is_new = not settings.database_url and not data.database.exists()
    if is_new and command == "check":
        print(f"{data.database} will be made on the first start")
        return
    if is_new and command in ("backup", "recover"):
        raise StartError(f"{data.root} has no database: pass --data-dir or --database-url")
    make_data_folder(data.root)
    if command == "restore":
        make_data_folder(data.shared, "--shared-dir")
    database = Database(settings.database)
    if command == "check":
        print(f"{database} {'is current' if migrate.is_current(database) else 'will be migrated'}")
    elif command == "upgrade":
        migrate.upgrade(database)
        print(f"{database} is current")
    elif command == "backup":
        _back_up(database, settings, files[0])
    elif command == "restore":
        _restore(database, settings, files[0])
    else:
        _recover(database, data)


def _parse_arguments(command: str, args: tuple[str, ...]) -> tuple[Settings, list[str]]:
    """The settings, and the file that `backup` and `restore` take among the flags."""
    line = parse_command_line(args)
    files = []
    if command != "check":  # Only for `doctor` is a word without a flag the model.
        files = line.others
        line.others = []
    takes_file = command in ("backup", "restore")
    if takes_file and len(files) != 1:
        raise StartError(
            f"{command} takes one file, and the flags of `serve`, but got {len(files)}"
        )
    if files and not takes_file:
        raise StartError(f"{command} takes only flags: name the database with --database-url")
    settings, notes = resolve_settings(line, os.environ)
    for note in notes:
        print(note, file=sys.stderr)
    return settings, files


def _back_up(database: Database, settings: Settings, file: str) -> None:
    if not migrate.is_current(database):
        raise StartError(f"{database} is from an older release: back it up with that one")
    _prepare_backup(database, settings)
    backup.back_up(database, settings.folders, Path(file))
    print(f"Saved {file}. It holds the key files: keep it private.")


def _restore(database: Database, settings: Settings, file: str) -> None:
    _prepare_backup(database, settings)  # A restore first backs up what it replaces.
    data = settings.folders
    undo = data.root / f"before-restore-{time.time_ns() // 10**6}.zip"
    revision = backup.restore(database, data, Path(file), undo, _audit_entry("db.restore"))
    _wait_for_nodes(database, revision)
    print(f"Restored {file}. What it replaced is in {undo}.")


def _prepare_backup(database: Database, settings: Settings) -> None:
    """Migrates the database, and stores the responses that still wait in the spool."""
    migrate.upgrade(database)
    data = settings.folders
    with database.read() as session:
        membership.check_folder(session, data)
    Responses(database, ResponseSpool(data.responses), settings.response_ttl).store_spooled()


def _recover(database: Database, data: DataFolder) -> None:
    """Makes a new admin key, in place of one that was lost."""
    migrate.upgrade(database)
    secret = new_secret()
    with database.write() as session:
        revision = next_revision(session)
        # A local one ends when its file changes; one that was rotated or recovered would not.
        earlier = select(KeyRow).filter_by(name=ADMIN_KEY_NAME, local=False, is_admin=True)
        for row in session.exec(earlier.where(col(KeyRow.revoked_at).is_(None))):
            row.revoked_at = time.time()
            row.revision = revision
        row = add_key(
            session,
            revision,
            name=ADMIN_KEY_NAME,
            scopes=[Scope.ADMIN],
            digest=digest(secret),
            prefix=prefix(secret),
        )
        session.add(AuditRow.of(_audit_entry("key.recover"), target=row.id, target_name=row.name))
        session.flush()
        write_private(data.admin_key, secret)
    _wait_for_nodes(database, revision)
    print(f"Made an admin key, shown once and kept in {data.admin_key}:\n  {secret}")


def _audit_entry(action: str) -> Audit:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return Audit(actor="host", action=action, port="host", actor_name=user, time=time.time())


def _wait_for_nodes(database: Database, revision: int) -> None:
    """Waits a few seconds for the online appliances to apply a revision of the keys."""
    deadline = time.monotonic() + _APPLY_SECONDS
    while True:
        with database.read() as session:
            behind = [node.id for node in online_nodes(session) if node.keys_revision < revision]
        if not behind:
            return
        if time.monotonic() >= deadline:
            print(f"Not yet applied by {', '.join(behind)}", file=sys.stderr)
            return
        time.sleep(0.1)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except StartError as error:
        sys.exit(f"appliance: {error}")
    except (sa.exc.SQLAlchemyError, OSError) as error:
        sys.exit(f"appliance: {driver_message(error)}")
