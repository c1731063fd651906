"""Keeps the quota table in step with the usage ledger, and with other appliances' reservations.

The ledger has usage that no frontend of ours has settled: that of other appliances, of batch rows,
and of requests whose frontend died. The table is raised to the ledger's sum and never added to, so
nothing can count twice.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from typing import NamedTuple

import sqlalchemy as sa
from sqlmodel import Session, col, or_, select

from admin.db.database import Database, database_time
from admin.keys.models import KeyRow
from admin.nodes.models import NodeRow, seen_within
from admin.tenants.models import HAS_BUDGET, TenantRow
from admin.usage.models import HoldRow
from admin.usage.spending import key_spending, tenant_spending
from admin.workers.ingest import Ingester
from appliance.access.accounts import Account
from appliance.access.amounts import NOTHING, Amount
from appliance.access.keys import Key, KeyRing
from appliance.access.quotas import LocalAmounts, QuotaTable
from appliance.config.paths import Paths

_PEER_HOLDS_TTL_SECONDS = 10  # Unless refreshed, others' reservations then no longer count.
_MAX_COMMIT_SECONDS = 15  # From a row's `counted_at` to its commit.
_ACCOUNTS_PER_QUERY = 5000


class _LedgerTotal(NamedTuple):
    """What the ledger has for an account, in the budget's period that contains `now`."""

    account: Account
    amount: Amount
    now: float


class Budgets:
    """The synchronizer of keys' and tenants' budgets between the quota table and the database."""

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
        self._published_holds: dict[str, Amount] | None = None  # Ours, by account id.
        self._peer_holds: dict[str, Amount] = {}  # The other appliances', as last read.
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
                self._catch_up(session, self._changed_accounts(session))
            self._read_at = read_at
            self._read_revision = keys_revision
            return
        local = self._table.local_amounts()
        self._ingester.ingest()
        busy = self._with_budget(id_ for id_, amounts in local.items() if amounts.reserved.tokens)
        self._publish_holds({account.id: local[account.id].reserved for account in busy})
        with self._database.read() as session:
            self._read_peers(session, local, keys_revision)

    def catch_up(self, key_id: str) -> None:
        """Makes the budgets of the key and its tenant count all that is in the ledger now."""
        with self._ring_lock:
            key = self._ring.current(key_id)
        if key and any(account.has_budget for account in key.accounts):
            self._ingester.ingest()
            with self._database.read() as session:
                self._catch_up(session, [account.id for account in key.accounts])

    def is_refusing(self, account_id: str) -> bool:
        """Whether a budget is spent, or has too little left for its last request to this server."""
        accounts = self._with_budget([account_id])
        return any(self._table.is_refusing(account, time.time()) for account in accounts)

    def _catch_up(self, session: Session, account_ids: Iterable[str]) -> None:
        for total in self._ledger_totals(session, account_ids):
            self._table.catch_up(total.account, total.amount, total.now)

    def _find_peers(self) -> bool:
        with self._database.read() as session:
            other = col(NodeRow.start_id) != self._start_id
            query = select(NodeRow.id).where(other, seen_within(session)).limit(1)
            self._has_peers = session.exec(query).first() is not None
        return self._has_peers

    def _publish_holds(self, holds: dict[str, Amount]) -> None:
        if holds == self._published_holds:
            return
        self._published_holds = None  # Should the write fail, the next call repeats it.
        with self._database.write() as session:
            session.exec(sa.delete(HoldRow).filter_by(start_id=self._start_id))
            session.add_all(
                HoldRow(
                    start_id=self._start_id, key_id=id_, tokens=held.tokens, cost=str(held.cost)
                )
                for id_, held in holds.items()
            )
        self._published_holds = holds

    def _read_peers(
        self, session: Session, local: Mapping[str, LocalAmounts], keys_revision: int
    ) -> None:
        read_at = database_time(session)
        start_id = col(HoldRow.start_id)
        online = select(NodeRow.start_id).where(seen_within(session))
        holds = select(HoldRow).where(start_id != self._start_id, start_id.in_(online))
        peer_holds: defaultdict[str, Amount] = defaultdict(Amount)
        for hold in session.exec(holds):
            peer_holds[hold.key_id] += Amount(hold.tokens, Decimal(hold.cost))
        account_ids = {*self._changed_accounts(session), *peer_holds, *self._peer_holds}
        for total in self._ledger_totals(session, account_ids):
            self._table.sync_with_peers(
                total.account,
                in_ledger=total.amount,
                settled=local.get(total.account.id, LocalAmounts()).settled,
                peer_reserved=peer_holds.get(total.account.id, NOTHING),
                now=total.now,
                expires_at=total.now + _PEER_HOLDS_TTL_SECONDS,
            )
        self._peer_holds = peer_holds
        self._read_at = read_at
        self._read_revision = keys_revision

    def _changed_accounts(self, session: Session) -> list[str]:
        """The ids of the accounts with a budget that were charged or edited since the last read."""
        key_has_changed = or_(
            col(KeyRow.counted_at) > self._read_at - _MAX_COMMIT_SECONDS,
            col(KeyRow.revision) > self._read_revision,
        )
        tenant_has_changed = or_(
            col(TenantRow.name).in_(select(KeyRow.tenant).where(key_has_changed)),
            col(TenantRow.revision) > self._read_revision,
        )
        keys = select(KeyRow.id).where(col(KeyRow.token_budget).is_not(None), key_has_changed)
        tenants = select(TenantRow.id).where(HAS_BUDGET, tenant_has_changed)
        return [*session.exec(keys), *session.exec(tenants)]

    def _ledger_totals(
        self, session: Session, account_ids: Iterable[str]
    ) -> Iterator[_LedgerTotal]:
        accounts = self._with_budget(account_ids)
        keys: dict[str, Account] = {each.id: each for each in accounts if isinstance(each, Key)}
        tenants = {each.name: each for each in accounts if not isinstance(each, Key)}
        for read_spending, named in (key_spending, keys), (tenant_spending, tenants):
            names = list(named)
            for first in range(0, len(names), _ACCOUNTS_PER_QUERY):
                chunk = names[first : first + _ACCOUNTS_PER_QUERY]
                now = time.time()
                periods = {named[name].budget_period for name in chunk}
                spending = read_spending(session, now, chunk, periods)
                for name in chunk:
                    account = named[name]
                    yield _LedgerTotal(account, spending.of(name, account.budget_period), now)

    def _with_budget(self, account_ids: Iterable[str]) -> list[Account]:
        with self._ring_lock:
            accounts = [self._ring.account(account_id) for account_id in account_ids]
        return [account for account in accounts if account and account.has_budget]
