"""The transaction in which keys and tenants change."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa
from sqlmodel import Session

from admin.db.database import Database
from admin.keys.publisher import KeyPublisher
from admin.keys.store import next_revision
from admin.workers.ingest import Ingester


class KeyChanges:
    """Commits a change to keys or tenants, and publishes it before the caller goes on."""

    def __init__(self, database: Database, publisher: KeyPublisher, ingester: Ingester) -> None:
        self._database = database
        self._publisher = publisher
        self._ingester = ingester

    @contextmanager
    def transaction(self) -> Iterator[tuple[Session, int]]:
        """A transaction, and the revision that its changed rows must get.

        Change several keys in the order of their ids, in which usage locks them too.
        """
        with suppress(sa.exc.SQLAlchemyError, OSError):  # Nothing may stand in a revoke's way.
            self._ingester.ingest()  # So that the audit log is in order of time.
        with self._database.write() as session:
            yield session, next_revision(session)
        self._publisher.sync()
