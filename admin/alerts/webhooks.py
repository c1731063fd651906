"""Sends each alert to its tenant's webhook, and tries again until that takes it."""

import asyncio
import logging
import time
from typing import NamedTuple

import httpx
import msgspec
import sqlalchemy as sa
from sqlmodel import col, select

from admin.alerts.models import AlertEvent, AlertRow
from admin.alerts.signing import signed_headers
from admin.db.database import Database, database_time
from admin.tenants.models import TenantRow

log = logging.getLogger(__name__)
_RETRY_SECONDS = 1, 5, 30, 120, 600, 3600, 4 * 3600, 12 * 3600
_TIMEOUT_SECONDS = 10
_CLAIM_SECONDS = 60  # Another appliance then takes over, should this one have died.
_AT_ONCE = 32


class _Delivery(NamedTuple):
    """An alert that this appliance has claimed, and where it goes."""

    alert: AlertRow
    url: str | None  # None if the webhook was removed meanwhile.
    secret: str | None


class Webhooks:
    """The sender of the alerts that are due. A receiver may get one twice, with the same id."""

    def __init__(self, database: Database, currency: str) -> None:
        self._database = database
        self._currency = currency

    async def reconcile(self) -> None:
        if deliveries := await asyncio.to_thread(self._claim):
            async with await asyncio.to_thread(httpx.AsyncClient, timeout=None) as http:
                errors = await asyncio.gather(*(self._send(http, each) for each in deliveries))
            for delivery, error in zip(deliveries, errors, strict=True):
                await asyncio.to_thread(self._record, delivery, error)

    def _claim(self) -> list[_Delivery]:
        query = select(AlertRow, TenantRow.webhook_url, TenantRow.webhook_secret)
        query = query.join(TenantRow, col(TenantRow.name) == AlertRow.tenant)
        with self._database.read() as session:
            now = database_time(session)
            query = query.where(col(AlertRow.next_attempt_at) <= now).order_by(col(AlertRow.number))
            due = [_Delivery(*row) for row in session.exec(query.limit(_AT_ONCE))]
        claimed = []
        for delivery in due:
            alert = delivery.alert
            claim = sa.update(AlertRow).filter_by(
                id=alert.id, next_attempt_at=alert.next_attempt_at
            )
            with self._database.write() as session:
                if session.exec(claim.values(next_attempt_at=now + _CLAIM_SECONDS)).rowcount:
                    claimed.append(delivery)
        return claimed

    async def _send(self, http: httpx.AsyncClient, delivery: _Delivery) -> str | None:
        """Returns why the alert did not arrive, without the URL, which may hold a token."""
        if not (delivery.url and delivery.secret):
            return "the webhook was removed"
        event = AlertEvent.model_validate(delivery.alert)
        data = event.model_dump(mode="json") | {"currency": self._currency}
        body = msgspec.json.encode(
            {"type": "budget.alert", "timestamp": data["created_at"], "data": data}
        )
        headers = signed_headers(delivery.secret, event.id, int(time.time()), body)
        headers["content-type"] = "application/json"
        try:
            async with (
                asyncio.timeout(_TIMEOUT_SECONDS),
                http.stream("POST", delivery.url, content=body, headers=headers) as reply,
            ):
                return None if reply.is_success else f"the webhook answered {reply.status_code}"
        except Exception as error:  # An odd host's name raises errors of other libraries too.
            return f"the webhook did not answer ({type(error).__name__})"

    def _record(self, delivery: _Delivery, error: str | None) -> None:
        alert = delivery.alert
        retries = error and delivery.url and alert.attempts < len(_RETRY_SECONDS)
        if error:
            log.warning("Cannot send the alert %s of %r: %s", alert.id, alert.tenant, error)
        with self._database.write() as session:
            retry_at = database_time(session) + _RETRY_SECONDS[alert.attempts] if retries else None
            update = sa.update(AlertRow).filter_by(id=alert.id)
            session.exec(
                update.values(
                    delivery="pending" if retries else "failed" if error else "delivered",
                    delivery_error=error,
                    attempts=alert.attempts + 1,
                    next_attempt_at=retry_at,
                )
            )
