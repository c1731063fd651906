"""Ties a fleet's shared folder to one database.

Appliances on any other database would delete the folder's files as unused.
"""

import secrets

from sqlmodel import Session, select

from admin.db.database import Database
from admin.keys.models import RevisionRow
from admin.nodes.models import online_nodes
from appliance.config.errors import StartError
from appliance.config.paths import DataFolder
from appliance.config.private_files import write_private


def join(database: Database, data: DataFolder) -> None:
    """Checks that the shared folder belongs to this database, or marks it so if it is new."""
    with database.write() as session:
        head = session.exec(select(RevisionRow).with_for_update()).one()
        if _folder_fleet_id(data) not in (None, head.fleet_id):
            raise StartError(
                f"{data.shared} belongs to another database than {database}: check --database-url "
                f"and --shared-dir, or delete {data.fleet_id} if that database has gone"
            )
        check_folder(session, data)
        head.fleet_id = head.fleet_id or secrets.token_hex(8)
    if not _folder_fleet_id(
        data
    ):  # After the commit, so that no folder names an id that was never stored.
        write_private(data.fleet_id, head.fleet_id)


def adopt(session: Session, data: DataFolder) -> None:
    """Makes this database the shared folder's, as a restore does."""
    if fleet_id := _folder_fleet_id(data):
        session.exec(select(RevisionRow)).one().fleet_id = fleet_id


def check_folder(session: Session, data: DataFolder) -> None:
    """Refuses a shared folder other than that of the fleet that runs on this database."""
    members = [node.id for node in online_nodes(session) if node.in_fleet]
    if members and _folder_fleet_id(data) != session.exec(select(RevisionRow.fleet_id)).one():
        raise StartError(
            f"{data.shared} is not the folder that {members[0]} shares: "
            "mount that one, and name it with --shared-dir"
        )


def _folder_fleet_id(data: DataFolder) -> str | None:
    try:
        return data.fleet_id.read_text().strip()
    except FileNotFoundError:
        return None
