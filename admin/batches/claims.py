"""Decides which appliance runs a batch: one at a time, while it is online and can serve."""

import time
from collections.abc import Sequence

import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.batches.models import BatchRow
from admin.db.database import Database
from admin.files.service import Files
from admin.keys.models import KeyRow
from admin.keys.publisher import KeyPublisher
from admin.models.deployments import Deployments
from admin.nodes.models import SERVING, NodeRow, seen_within
from appliance.config.admin import AdminConfig

_MAX_WAIT_SECONDS = 4


class Claims:
    """The claims of this appliance on batches, which are stored in their `runner` column."""

    def __init__(
        self,
        database: Database,
        files: Files,
        keys: KeyPublisher,
        deployments: Deployments,
        config: AdminConfig,
        start_id: str,
    ) -> None:
        self.start_id = start_id
        self._database = database
        self._files = files
        self._keys = keys
        self._deployments = deployments
        self._config = config
        self._unclaimed_since: dict[str, float] = {}

    def take(self, unfinished: Sequence[BatchRow]) -> set[str]:
        """Claims the batches that nobody runs, and returns the ids of all that are ours now."""
        now = time.monotonic()
        ours = {batch.id for batch in unfinished if batch.runner == self.start_id}
        candidates = [batch for batch in unfinished if batch.id not in ours]
        if candidates and self._config.is_in_fleet:
            with self._database.read() as session:
                candidates = self._claimable(session, candidates)
        candidates = [
            batch for batch in candidates if self._files.path(batch.input_file_id).exists()
        ]
        self._unclaimed_since = {
            batch.id: self._unclaimed_since.get(batch.id, now) for batch in candidates
        }
        for batch in candidates:
            # In a fleet, wait a second for each that we have, so that an idler appliance is first.
            wait_seconds = min(len(ours), _MAX_WAIT_SECONDS) if self._config.is_in_fleet else 0
            if now - self._unclaimed_since[batch.id] >= wait_seconds:
                claim = sa.update(BatchRow).filter_by(id=batch.id, runner=batch.runner)
                with self._database.write() as session:
                    if session.exec(claim.values(runner=self.start_id)).rowcount:
                        ours.add(batch.id)
        return ours

    def _claimable(self, session: Session, batches: list[BatchRow]) -> list[BatchRow]:
        """The batches that have no live runner, and whose model and key work here."""
        start_ids = {self.start_id, *(batch.runner for batch in batches if batch.runner)}
        online = select(NodeRow.start_id, NodeRow.state).where(seen_within(session))
        states = dict(session.exec(online.where(col(NodeRow.start_id).in_(start_ids))).all())
        if states.get(self.start_id) not in SERVING:
            return []
        # A key from a flag or a file works only on the appliances that were started with it.
        other_local_keys = select(KeyRow.id).where(
            col(KeyRow.id).in_({batch.key_id for batch in batches}),
            col(KeyRow.local),
            col(KeyRow.revoked_at).is_(None),
            col(KeyRow.digest).not_in(self._keys.local_digests),
        )
        unknown = set(session.exec(other_local_keys))
        return [
            batch
            for batch in batches
            if not (batch.runner and states.get(batch.runner) in SERVING)
            and batch.model in (None, self._config.served_name, *self._deployments.stored)
            and batch.key_id not in unknown
        ]
