"""Watches tenants' budgets, and records each threshold that one reaches."""

import time
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import sqlalchemy as sa
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from sqlmodel import Session, col, select

from admin.alerts.models import IDENTITY, AlertOut, AlertRow
from admin.db.database import Database
from admin.fields import Page, Paging, new_id
from admin.tenants.models import HAS_BUDGET, TenantRow
from admin.usage.budgets import Budgets
from admin.usage.models import UsageRow, per_tenant
from admin.usage.spending import tenant_spending
from appliance.access.amounts import plain
from appliance.access.periods import Period

_KEPT_SECONDS = 92 * 86400  # After that, an alert is deleted unless its period still runs.


class _BudgetUse(NamedTuple):
    """One budget of one tenant, in its current period."""

    tenant: str
    budget: str
    period: Period
    period_start: int
    limit: Decimal
    used: Decimal
    reached: list[float]  # Of the tenant's `alert_at`.
    has_webhook: bool


class Alerts:
    """The budget alerts of all tenants. Every appliance watches, and the first to see one wins."""

    def __init__(self, database: Database, budgets: Budgets) -> None:
        self._database = database
        self._budgets = budgets
        self._uses: list[_BudgetUse] = []

    def watch(self) -> None:
        """Reads what each budget has left, and records the thresholds that are new."""
        now = time.time()
        with self._database.read() as session:
            self._uses = list(self._read_uses(session, now))
            starts = {use.period_start for use in self._uses if use.reached}
            query = sa.select(*(getattr(AlertRow, name) for name in IDENTITY))
            query = query.where(col(AlertRow.period_start).in_(starts))
            recorded = {tuple(row) for row in session.connection().execute(query)}
        reached = {
            (
                use.tenant,
                use.budget,
                use.period.value,
                use.period_start,
                plain(use.limit),
                share,
            ): use
            for use in self._uses
            for share in use.reached
        }
        rows = [
            dict(zip(IDENTITY, identity, strict=True)) | _new_fields(use, now)
            for identity, use in sorted(reached.items())
            if identity not in recorded
        ]
        if rows:
            with self._database.write() as session:
                insert = self._database.insert(AlertRow).on_conflict_do_nothing()
                session.connection().execute(insert, rows)

    def current(self, tenant: str | None, paging: Paging) -> Page[AlertOut]:
        """The alerts whose period still runs, and whose budget has not been changed."""
        now = time.time()
        starts = {period.value: period.start(now) for period in Period}
        token_budget = sa.cast(TenantRow.token_budget, sa.String)
        limit = sa.case(
            (col(AlertRow.budget) == "spend_limit", TenantRow.spend_limit), else_=token_budget
        )
        query = select(AlertRow).join(TenantRow, col(TenantRow.name) == AlertRow.tenant)
        query = query.where(
            AlertRow.limit == limit,
            AlertRow.period == sa.func.coalesce(TenantRow.budget_period, Period.LIFE.value),
            AlertRow.period_start == sa.case(starts, value=col(AlertRow.period)),
        )
        if tenant:
            query = query.where(AlertRow.tenant == tenant)
        with self._database.read() as session:
            rows, cursor = paging.fetch(session, query, AlertRow.number)
        return Page(data=[*map(AlertOut.model_validate, rows)], next_cursor=cursor)

    def gauges(self) -> Iterator[Metric]:
        """The budgets as `watch` last saw them, so that a scrape needs no database."""
        limit, used, alert = (
            GaugeMetricFamily(f"appliance_tenant_budget_{name}", text, labels=["tenant", "budget"])
            for name, text in (
                ("limit", "A tenant's budget, in tokens or in money."),
                ("used", "What a tenant has used of a budget in its current period."),
                ("alert", "The highest share in `alert_at` that a budget has reached, or 0."),
            )
        )
        for use in self._uses:
            labels = [use.tenant, use.budget]
            limit.add_metric(labels, float(use.limit))
            used.add_metric(labels, float(use.used))
            alert.add_metric(labels, max(use.reached, default=0))
        yield from (limit, used, alert)

    def prune(self) -> None:
        is_old = col(AlertRow.created_at) < time.time() - _KEPT_SECONDS
        with self._database.write() as session:
            session.exec(
                sa.delete(AlertRow).where(is_old, col(AlertRow.period) != Period.LIFE.value)
            )

    def _read_uses(self, session: Session, now: float) -> Iterator[_BudgetUse]:
        tenants = session.exec(select(TenantRow).where(HAS_BUDGET)).all()
        spending = tenant_spending(session, now, None, {tenant.period for tenant in tenants})
        for tenant in tenants:
            amount = spending.of(tenant.name, tenant.period)
            start = tenant.period.start(now)
            budgets = {"token_budget": Decimal(amount.tokens), "spend_limit": amount.cost}
            for budget, used in budgets.items():
                if getattr(tenant, budget) is None:
                    continue
                limit = Decimal(getattr(tenant, budget))
                is_exhausted = self._is_exhausted(session, tenant, start, used, limit)
                reached = [
                    share
                    for share in tenant.alert_at
                    if is_exhausted or used >= limit * Decimal(str(share))
                ]
                yield _BudgetUse(
                    tenant=tenant.name,
                    budget=budget,
                    period=tenant.period,
                    period_start=start,
                    limit=limit,
                    used=used,
                    reached=reached if used else [],
                    has_webhook=tenant.webhook_url is not None,
                )

    def _is_exhausted(
        self, session: Session, tenant: TenantRow, start: int, used: Decimal, limit: Decimal
    ) -> bool:
        """Whether a budget refuses requests, and has under 5% left, or under an average one's use.

        Requests are refused before they pass a budget, so few budgets ever reach all of it. They
        also reserve more than they use, when a prompt is cached or a reply ends early.
        """
        if 2 * used <= limit or not self._budgets.is_refusing(tenant.id):
            return False
        requests = select(sa.func.sum(UsageRow.requests))
        requests = requests.filter_by(
            period=per_tenant(tenant.period), start=start, tenant=tenant.name
        )
        left = limit - used
        return 20 * left < limit or left * int(session.exec(requests).one() or 0) < used


def _new_fields(use: _BudgetUse, now: float) -> dict[str, Any]:
    return {
        "id": new_id("alert"),
        "used": plain(use.used),
        "created_at": now,
        "delivery": "pending" if use.has_webhook else "none",
        "attempts": 0,
        "next_attempt_at": 0 if use.has_webhook else None,
    }
