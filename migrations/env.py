"""Alembic's entry point. From a shell: APPLIANCE_DATABASE_URL=... alembic COMMAND."""

import os

import sqlalchemy as sa
from alembic import context

from admin.db.database import Database
from admin.db.tables import METADATA


def run(connection: sa.Connection) -> None:
    """Runs the migrations on a connection."""
    # Batch mode, since SQLite alters a table by copying it.
    context.configure(connection, target_metadata=METADATA, render_as_batch=True)
    with context.begin_transaction():
        context.run_migrations()


if given := context.config.attributes.get("connection"):
    run(given)
else:
    with Database(os.environ["APPLIANCE_DATABASE_URL"]).write() as session:
        run(session.connection())
