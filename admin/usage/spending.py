"""Reads from the ledger what keys and tenants have used in the current periods."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import sqlalchemy as sa
from sqlmodel import Session, col

from admin.usage.models import UsageRow, join_cost, per_tenant
from appliance.access.accounts import Spent
from appliance.access.amounts import NOTHING, Amount
from appliance.access.periods import Period


class Spending:
    """The sums of some keys by their ids, or of some tenants by their names."""

    def __init__(
        self, session: Session, now: float, column: Any, values: Any, labels: Mapping[Period, str]
    ) -> None:
        self._spent: defaultdict[str, Spent] = defaultdict(dict)
        tokens = col(UsageRow.prompt_tokens) + col(UsageRow.completion_tokens)
        sums = map(sa.func.sum, (tokens, UsageRow.cost_micros, UsageRow.cost_picos))
        query = sa.select(column, *sums).group_by(column)
        if values is not None:
            query = query.where(column.in_(values))
        for period, label in labels.items():
            start = period.start(now)
            rows = session.connection().execute(query.filter_by(period=label, start=start))
            for name, total, micros, picos in rows:
                amount = Amount(int(total), join_cost(int(micros), int(picos)))
                self._spent[name][period] = start, amount

    def of(self, name: str, period: Period) -> Amount:
        _, amount = self._spent[name].get(period, (0, NOTHING))
        return amount

    def by_period(self, name: str) -> Spent:
        return self._spent[name]


def key_spending(
    session: Session, now: float, ids: Any, periods: Iterable[Period] = Period
) -> Spending:
    """The spending in each period that contains `now`. `ids` is a list, a subquery or None."""
    labels = {period: period.value for period in periods}
    return Spending(session, now, col(UsageRow.key_id), ids, labels)


def tenant_spending(
    session: Session, now: float, names: Any, periods: Iterable[Period] = Period
) -> Spending:
    """As `key_spending`, for all the keys that each tenant has had."""
    labels = {period: per_tenant(period) for period in periods}
    return Spending(session, now, col(UsageRow.tenant), names, labels)
