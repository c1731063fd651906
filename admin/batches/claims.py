"""Which appliance runs a batch: one at a time, for as long as it is heard from and can serve."""

import time
from collections.abc import Sequence

import sqlalchemy as sa
from sqlmodel import Session, col, select

from admin.batches.models import BatchRow
from admin.db.database import Database
from admin.files.service import Files
from admin.keys.models import KeyRow
from admin.keys.publisher import KeyPublisher
from admin.nodes.models import SERVING, NodeRow, seen_within
from appliance.config.admin import AdminConfig

_LONGEST_WAIT = 4


class Claims:
    def __init__(
        self,
        database: Database,
        files: Files,
        keys: KeyPublisher,
        config: AdminConfig,
        start_id: str,
    ) -> None:
        self.start_id = start_id
        self._database = database
        self._files = files
        self._keys = keys
        self._config = config
        self._free_since: dict[str, float] = {}

    def take(self, unfinished: Sequence[BatchRow]) -> set[str]:
        """The ids of those that are ours now."""
        ours = {batch.id for batch in unfinished if batch.runner == self.start_id}
        free, now = [batch for batch in unfinished if batch.id not in ours], time.monotonic()
        if free and self._config.is_in_fleet:
            with self._database.read() as session:
                free = self._open_to_us(session, free)
        free = [batch for batch in free if self._files.path(batch.input_file_id).exists()]
        self._free_since = {batch.id: self._free_since.get(batch.id, now) for batch in free}
        for batch in free:
            # A second for each that we have, so that an idler appliance comes first.
            wait = min(len(ours), _LONGEST_WAIT) * self._config.is_in_fleet
            if now - self._free_since[batch.id] >= wait:
                claim = sa.update(BatchRow).filter_by(id=batch.id, runner=batch.runner)
                with self._database.write() as session:
                    if session.exec(claim.values(runner=self.start_id)).rowcount:
                        ours.add(batch.id)
        return ours

    def _open_to_us(self, session: Session, batches: list[BatchRow]) -> list[BatchRow]:
        starts = {self.start_id, *(batch.runner for batch in batches if batch.runner)}
        online = select(NodeRow.start_id, NodeRow.state).where(seen_within(session))
        states = dict(session.exec(online.where(col(NodeRow.start_id).in_(starts))).all())
        if states.get(self.start_id) not in SERVING:
            return []
        strangers = select(KeyRow.id).where(  # These open only appliances with their flag or file.
            col(KeyRow.id).in_({batch.key_id for batch in batches}),
            col(KeyRow.local),
            col(KeyRow.revoked_at).is_(None),
            col(KeyRow.digest).not_in(self._keys.local_digests),
        )
        unknown = set(session.exec(strangers))
        return [
            batch
            for batch in batches
            if not (batch.runner and states.get(batch.runner) in SERVING)
            and batch.model in (None, self._config.served_name)
            and batch.key_id not in unknown
        ]
