"""Maintenance commands that work straight on the database.

Run as `python -m admin.db.maintenance COMMAND [FILE] [SETTINGS]`.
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
from admin.db.database import Database, cause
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
from appliance.config.sources import parse_command_line, resolve_settings
from appliance.launch.host import make_data_folder

_APPLY_SECONDS = 5


def main(chore: str, *args: str) -> None:
    line = parse_command_line(args)
    files = []
    if chore != "check":  # Only `doctor` has a use for a model.
        files, line.others = line.others, []
    takes_file = chore in ("backup", "restore")
    if takes_file and len(files) != 1:
        raise StartError(f"{chore} takes one file, and the flags of `serve`, but got {len(files)}")
    if files and not takes_file:
        raise StartError(f"{chore} takes only flags: name the database with --database-url")
    settings, notes = resolve_settings(line, os.environ)
    for note in notes:
        print(note, file=sys.stderr)
    data = settings.folders
    is_new = not settings.database_url and not data.database.exists()
    if chore == "check" and is_new:
        print(f"{data.database} will be made on the first start")
        return
    if is_new and chore in ("backup", "recover"):
        raise StartError(f"{data.root} has no database: pass --data-dir or --database-url")
    make_data_folder(data.root)
    if chore == "restore":
        make_data_folder(data.shared, "--shared-dir")
    database = Database(settings.database)
    if chore == "check":
        print(f"{database} {'is current' if migrate.is_current(database) else 'will be migrated'}")
        return
    if chore == "backup" and not migrate.is_current(database):
        raise StartError(f"{database} is from an older release: back it up with that one")
    migrate.upgrade(database)
    if takes_file:  # Both write a backup, which must hold the responses that still wait.
        with database.read() as session:
            membership.check_folder(session, data)
        Responses(database, ResponseSpool(data.responses), settings.response_ttl).store_spooled()
    if chore == "upgrade":
        print(f"{database} is current")
    elif chore == "backup":
        backup.back_up(database, data, Path(files[0]))
        print(f"Saved {files[0]}. It holds the key files: keep it private.")
    elif chore == "restore":
        undo = data.root / f"before-restore-{time.time_ns() // 10**6}.zip"
        _await_nodes(
            database, backup.restore(database, data, Path(files[0]), undo, _entry("db.restore"))
        )
        print(f"Restored {files[0]}. What it replaced is in {undo}.")
    else:
        _recover(database, data)


def _recover(database: Database, data: DataFolder) -> None:
    secret = new_secret()
    with database.write() as session:
        revision = next_revision(session)
        # A local one ends when its file changes; one that was rotated or recovered would not.
        earlier = select(KeyRow).filter_by(name=ADMIN_KEY_NAME, local=False, is_admin=True)
        for row in session.exec(earlier.where(col(KeyRow.revoked_at).is_(None))):
            row.revoked_at, row.revision = time.time(), revision
        row = add_key(
            session, revision, ADMIN_KEY_NAME, [Scope.ADMIN], digest(secret), prefix(secret)
        )
        session.add(AuditRow.of(_entry("key.recover"), target=row.id))
        session.flush()
        write_private(data.admin_key, secret)
    _await_nodes(database, revision)
    print(f"Made an admin key, shown once and kept in {data.admin_key}:\n  {secret}")


def _entry(action: str) -> Audit:
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = str(os.getuid())
    return Audit(actor="host", action=action, port="host", actor_name=user, time=time.time())


def _await_nodes(database: Database, revision: int) -> None:
    deadline = time.monotonic() + _APPLY_SECONDS
    while True:
        with database.read() as session:
            behind = [node.id for node in online_nodes(session) if node.keys_revision < revision]
        if behind and time.monotonic() < deadline:
            time.sleep(0.1)
            continue
        if behind:
            print(f"Not yet applied by {', '.join(behind)}", file=sys.stderr)
        return


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except StartError as error:
        sys.exit(f"appliance: {error}")
    except (sa.exc.SQLAlchemyError, OSError) as error:
        sys.exit(f"appliance: {cause(error)}")
