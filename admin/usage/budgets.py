"""Keeps the quota table in step with the usage ledger, and with other appliances' reservations.

The ledger has usage that no frontend of ours has settled: that of other appliances, of batch rows,
and of requests whose frontend died. The table is raised to the ledger's sum and never added to, so
nothing can count twice.
"""

import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import sqlalchemy as sa
from sqlmodel import Session, col, or_, select

from admin.db.database import Database, database_time
from admin.keys.models import KeyRow
from admin.nodes.models import NodeRow, seen_within
from admin.usage.models import HoldRow, current_spending
from admin.workers.ingest import Ingester
from appliance.access.keys import Key, KeyRing
from appliance.access.quotas import LocalTokens, QuotaTable
from appliance.config.paths import Paths

_PEER_TOKENS_TTL_SECONDS = 10  # Unless refreshed, others' reservations then no longer count.
_MAX_COMMIT_SECONDS = 15  # From a row's `counted_at` to its commit.
_KEYS_PER_QUERY = 5000


class _LedgerTotal(NamedTuple):
    """The tokens that the ledger has for a key, in the budget's period that contains `now`."""

    key: Key
    tokens: int
    now: float


class Budgets:
    """The synchronizer of token budgets between the quota table and the database."""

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
        self._published_holds: dict[str, int] | None = None  # Our reserved tokens, by key id.
        self._peer_holds: dict[str, int] = {}  # The other appliances', as last read.
        self._read_at = 0.0
        self._read_revision = 0

    def sync(self, keys_revision: int) -> None:
        """Ingests our usage, publishes our reservations, and reads the others' into the table.

        A writer stores usage before it drops the reservation, and a reader reads the other way
        round. So a request whose reservation was published is always seen as one or the other.
        """
        if not (self._has_peers or self._find_peers()):
            self._ingester.ingest()
            with self._database.read() as session:
                read_at = database_time(session)
                self._catch_up(session, self._changed_keys(session))
            self._read_at = read_at
            self._read_revision = keys_revision
            return
        local = self._table.local_tokens()
        self._ingester.ingest()
        busy = self._keys_with_budget(key_id for key_id, tokens in local.items() if tokens.reserved)
        self._publish_holds({key.id: local[key.id].reserved for key in busy})
        with self._database.read() as session:
            self._read_peers(session, local, keys_revision)

    def catch_up(self, key_id: str) -> None:
        """Makes the key's budget count all that is in the ledger now."""
        if self._keys_with_budget([key_id]):
            self._ingester.ingest()
            with self._database.read() as session:
                self._catch_up(session, [key_id])

    def _catch_up(self, session: Session, key_ids: Iterable[str]) -> None:
        for total in self._ledger_totals(session, key_ids):
            self._table.catch_up(total.key, total.tokens, total.now)

    def _find_peers(self) -> bool:
        with self._database.read() as session:
            other = col(NodeRow.start_id) != self._start_id
            query = select(NodeRow.id).where(other, seen_within(session)).limit(1)
            self._has_peers = session.exec(query).first() is not None
        return self._has_peers

    def _publish_holds(self, holds: dict[str, int]) -> None:
        if holds == self._published_holds:
            return
        self._published_holds = None  # Should the write fail, the next call repeats it.
        with self._database.write() as session:
            session.exec(sa.delete(HoldRow).filter_by(start_id=self._start_id))
            session.add_all(
                HoldRow(start_id=self._start_id, key_id=key_id, tokens=tokens)
                for key_id, tokens in holds.items()
            )
        self._published_holds = holds

    def _read_peers(
        self, session: Session, local: Mapping[str, LocalTokens], keys_revision: int
    ) -> None:
        read_at = database_time(session)
        start_id = col(HoldRow.start_id)
        online = select(NodeRow.start_id).where(seen_within(session))
        sums = select(HoldRow.key_id, sa.func.sum(HoldRow.tokens)).group_by(col(HoldRow.key_id))
        sums = sums.where(start_id != self._start_id, start_id.in_(online))
        peer_holds = {key_id: int(tokens) for key_id, tokens in session.exec(sums)}
        key_ids = {*self._changed_keys(session), *peer_holds, *self._peer_holds}
        for total in self._ledger_totals(session, key_ids):
            self._table.sync_with_peers(
                total.key,
                ledger_tokens=total.tokens,
                settled_tokens=local.get(total.key.id, LocalTokens()).settled,
                peer_tokens=peer_holds.get(total.key.id, 0),
                now=total.now,
                expires_at=total.now + _PEER_TOKENS_TTL_SECONDS,
            )
        self._peer_holds = peer_holds
        self._read_at = read_at
        self._read_revision = keys_revision

    def _changed_keys(self, session: Session) -> list[str]:
        """The ids of the keys with a budget that were charged or edited since the last read."""
        has_changed = or_(
            col(KeyRow.counted_at) > self._read_at - _MAX_COMMIT_SECONDS,
            col(KeyRow.revision) > self._read_revision,
        )
        query = select(KeyRow.id).where(col(KeyRow.token_budget).is_not(None), has_changed)
        return list(session.exec(query))

    def _ledger_totals(self, session: Session, key_ids: Iterable[str]) -> Iterator[_LedgerTotal]:
        keys = self._keys_with_budget(key_ids)
        for first in range(0, len(keys), _KEYS_PER_QUERY):
            chunk = keys[first : first + _KEYS_PER_QUERY]
            now = time.time()
            periods = {key.budget_period for key in chunk}
            spending = current_spending(session, now, [key.id for key in chunk], periods)
            tokens = {(spent.key_id, spent.period): spent.tokens for spent in spending}
            for key in chunk:
                yield _LedgerTotal(key, tokens.get((key.id, key.budget_period), 0), now)

    def _keys_with_budget(self, key_ids: Iterable[str]) -> list[Key]:
        with self._ring_lock:
            keys = [self._ring.current(key_id) for key_id in key_ids]
        return [key for key in keys if key and key.token_budget is not None]
