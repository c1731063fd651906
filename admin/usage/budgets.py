"""Keeps the quota table in step with the ledger, and with other appliances' reservations.

The ledger has usage that no frontend of ours has settled: that of other appliances, of batch rows,
and of requests whose frontend died. The table is raised to the ledger's sum and never added to, so
nothing can count twice.
"""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping

import sqlalchemy as sa
from sqlmodel import Session, col, or_, select

from admin.db.database import Database, common_time
from admin.keys.models import KeyRow
from admin.nodes.models import NodeRow, seen_within
from admin.usage.models import HoldRow, current_spending
from admin.workers.ingest import Ingester
from appliance.access.keys import Key, KeyRing
from appliance.access.quotas import QuotaTable, Share
from appliance.config.paths import Paths

_BELIEVED_SECONDS = 10  # Without news for this long, others' reservations no longer count.
_COMMIT_SECONDS = 15  # The most from a row's `counted_at` to its commit.
_KEYS_AT_ONCE = 5000


class Budgets:
    def __init__(
        self, database: Database, ingester: Ingester, paths: Paths, is_in_fleet: bool
    ) -> None:
        self._database = database
        self._ingester = ingester
        self._ring = KeyRing(paths.keys)
        self._ring_lock = threading.Lock()
        self._table = QuotaTable(paths.quotas)
        self._start_id = paths.start_id
        self._has_peers = is_in_fleet
        self._told: dict[str, int] | None = None
        self._heard: dict[str, int] = {}
        self._read_at = 0.0
        self._read_revision = 0

    def exchange(self, keys_revision: int) -> None:
        """Stores our usage too. The order keeps each request, once it has been told of, in sight.

        A writer stores usage before it drops the reservation, and a reader reads the other way.
        """
        if not (self._has_peers or self._find_peers()):
            self._ingester.ingest()
            with self._database.read() as session:
                read_at = common_time(session)
                self._catch_up(session, self._changed_keys(session))
            self._read_at, self._read_revision = read_at, keys_revision
            return
        shares = self._table.shares()
        self._ingester.ingest()
        busy = self._budgeted(key_id for key_id, share in shares.items() if share.reserved)
        self._tell({key.id: shares[key.id].reserved for key in busy})
        with self._database.read() as session:
            self._listen(session, shares, keys_revision)

    def catch_up(self, key_id: str) -> None:
        """Makes the key's budget count all that is in the ledger now."""
        if self._budgeted([key_id]):
            self._ingester.ingest()
            with self._database.read() as session:
                self._catch_up(session, [key_id])

    def _catch_up(self, session: Session, key_ids: Iterable[str]) -> None:
        for key, stored, now in self._spending(session, key_ids):
            self._table.catch_up(key, stored, now)

    def _find_peers(self) -> bool:
        with self._database.read() as session:
            other = col(NodeRow.start_id) != self._start_id
            query = select(NodeRow.id).where(other, seen_within(session)).limit(1)
            self._has_peers = session.exec(query).first() is not None
        return self._has_peers

    def _tell(self, holds: dict[str, int]) -> None:
        if holds == self._told:
            return
        self._told = None
        with self._database.write() as session:
            session.exec(sa.delete(HoldRow).filter_by(start_id=self._start_id))
            session.add_all(
                HoldRow(start_id=self._start_id, key_id=key, tokens=tokens)
                for key, tokens in holds.items()
            )
        self._told = holds

    def _listen(self, session: Session, shares: Mapping[str, Share], revision: int) -> None:
        read_at, start = common_time(session), col(HoldRow.start_id)
        online = select(NodeRow.start_id).where(seen_within(session))
        sums = select(HoldRow.key_id, sa.func.sum(HoldRow.tokens)).group_by(col(HoldRow.key_id))
        sums = sums.where(start != self._start_id, start.in_(online))
        heard = {key: int(tokens) for key, tokens in session.exec(sums)}
        key_ids = {*self._changed_keys(session), *heard, *self._heard}
        for key, stored, now in self._spending(session, key_ids):
            settled = shares.get(key.id, Share()).settled
            until = now + _BELIEVED_SECONDS
            self._table.learn(key, stored, settled, heard.get(key.id, 0), now, until)
        self._heard, self._read_at, self._read_revision = heard, read_at, revision

    def _changed_keys(self, session: Session) -> list[str]:
        """The ids of the keys with a budget that were charged or edited since the last look."""
        has_news = or_(
            col(KeyRow.counted_at) > self._read_at - _COMMIT_SECONDS,
            col(KeyRow.revision) > self._read_revision,
        )
        query = select(KeyRow.id).where(col(KeyRow.token_budget).is_not(None), has_news)
        return list(session.exec(query))

    def _spending(
        self, session: Session, key_ids: Iterable[str]
    ) -> Iterator[tuple[Key, int, float]]:
        """Each key that has a budget, its tokens in the ledger for the period, and the time."""
        keys = self._budgeted(key_ids)
        for first in range(0, len(keys), _KEYS_AT_ONCE):
            some, now = keys[first : first + _KEYS_AT_ONCE], time.time()
            ids, periods = [key.id for key in some], {key.budget_period for key in some}
            stored = {(k, p): n for k, p, _, n in current_spending(session, now, ids, periods)}
            for key in some:
                yield key, stored.get((key.id, key.budget_period), 0), now

    def _budgeted(self, key_ids: Iterable[str]) -> list[Key]:
        with self._ring_lock:
            keys = [self._ring.current(key_id) for key_id in key_ids]
        return [key for key in keys if key and key.token_budget is not None]
