"""What keys and metering cost a request, and how fast the admin API answers from a large database.

python ops/benchmarks/control_plane.py [POSTGRES_URL_OF_AN_EMPTY_DATABASE]
"""

import random
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from decimal import Decimal
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import sqlalchemy as sa
from serving import ADMIN_KEY, serving
from starlette.requests import Request

from admin.db import migrate
from admin.db.database import Database
from admin.keys.models import KeyRow
from admin.keys.publisher import KeyPublisher
from admin.tenants.models import TenantRow
from admin.usage.models import KEPT_FOR, SUMS, UsageRow, all_keys, per_tenant
from appliance.access.amounts import Prices
from appliance.access.calls import CallTable
from appliance.access.catalog import Catalog, Contents, publish
from appliance.access.journal import Journal
from appliance.access.keys import KeyRing, Scope, digest
from appliance.access.periods import FOREVER, Period
from appliance.access.quotas import QuotaTable
from appliance.config.telemetry import TelemetryConfig
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.generation import Generation
from appliance.frontend.generation.metering import Meter
from appliance.frontend.inputs.call_limits import CallLimits
from appliance.frontend.inputs.job import Job
from appliance.frontend.outputs.detokenizer import TextOptions
from appliance.protocol.request import Request as EngineRequest
from appliance.protocol.request import Sampling
from appliance.telemetry.metrics import HttpMetrics
from appliance.telemetry.traces import Tracing
from appliance.web.auth import Authenticator
from appliance.web.exchange import Exchange

TENANTS = 1000
KEYS = 10_000
DAYS = 365
ACTIVE_SHARE = 0.3  # Of the keys, on each day. Each then works in one random hour.
MODELS = "chat", "code"
LIMITS = dict.fromkeys(["requests_per_minute", "tokens_per_minute", "token_budget"], 10**9)
PRICES = Prices(Decimal("0.15"), Decimal("0.075"), Decimal("0.6"))


def fill(database: Database) -> None:
    """Inserts the tenants and their keys, all with every limit, and a year of usage."""
    now = time.time()
    limits: dict[str, Any] = {
        "revision": 0,
        "created_at": now,
        "max_concurrent": 100,
        "budget_period": "month",
    }
    limits |= LIMITS
    tenants: list[dict[str, Any]] = [
        {"id": f"tenant_{i:016x}", "number": KEYS + i + 1, "name": f"team {i}"}
        | {"spend_limit": "1000000", **limits}
        for i in range(TENANTS)
    ]
    keys = [
        {"id": f"key_{i:016x}", "number": i + 1, "name": f"app {i}", "digest": digest(f"sk-{i}")}
        | {"tenant": f"team {i % TENANTS}", "scopes": ["inference"], "prefix": "sk-", **limits}
        for i in range(KEYS)
    ]
    counts = Counter[tuple[str, int, str, str, str]]()  # By the ledger's primary key.
    for day in range(DAYS):
        moments = [min(Period.DAY.start(now) - 86400 * day + 3600 * h, now) for h in range(24)]
        starts = [
            [(p, p.start(moment)) for p in Period if now - moment <= KEPT_FOR.get(p, FOREVER)]
            for moment in moments
        ]
        for key in random.sample(keys, int(KEYS * ACTIVE_SHARE)):
            key_id, tenant, model = str(key["id"]), str(key["tenant"]), random.choice(MODELS)
            for period, start in random.choice(starts):
                counts[period.value, start, key_id, model, tenant] += 1
                counts[per_tenant(period), start, "", model, tenant] += 1
                counts[all_keys(period), start, "", model, ""] += 1
    columns = "period", "start", "key_id", "model", "tenant"
    rows = (
        dict(zip(columns, primary_key, strict=True)) | dict.fromkeys(SUMS, counts[primary_key])
        for primary_key in sorted(counts)
    )
    database.add(*(TenantRow(**tenant) for tenant in tenants))
    with database.engine.begin() as connection:
        connection.execute(sa.insert(KeyRow), keys)
        while chunk := list(islice(rows, 50_000)):
            connection.execute(sa.insert(UsageRow), chunk)
        if not database.file:  # Postgres does this by itself, in time.
            connection.exec_driver_sql("ANALYZE")
    print(f"{TENANTS:,} tenants; {KEYS:,} keys; {len(counts):,} usage rows")


def timed(work: Callable[[], object], times: int) -> list[float]:
    """The milliseconds of each run, sorted."""
    durations = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        durations.append(1e3 * (time.perf_counter() - start))
    return sorted(durations)


def request_overhead(database: Database, folder: Path) -> None:
    """Times all that a frontend does for a key: look-up, limits, prices, settlement, journal."""
    KeyPublisher(database, folder / "keys", []).sync()
    ring = KeyRing(folder / "keys")
    journal = Journal(folder / "spare-journal", folder)
    authenticator = Authenticator("data", ring, journal, max_body_bytes=0)
    meter = Meter(QuotaTable(folder / "quotas"), journal, ring)
    call_limits = CallLimits(CallTable(folder / "calls"))
    jobs = [Job(EngineRequest(0, [1] * 128, Sampling(256)), TextOptions(), "m", prices=PRICES)]
    exchange = Exchange(
        {"headers": []}, HttpMetrics("data", ()), Tracing("front", TelemetryConfig())
    )
    caller = ring.find("sk-0", 0) or sys.exit()
    call = ApiCall(caller=caller, exchange=exchange, jobs=jobs, stream_interval=None, name="")
    generation = Generation(call, None, 0)
    generation.choices[0].prompt_tokens = 128
    generation.choices[0].tokens += [1] * 100
    publish(folder / "catalog", Contents(prices={"m": PRICES}))
    catalog = Catalog(folder / "catalog")

    def one_request() -> None:
        header = b"authorization", b"Bearer sk-%d" % random.randrange(KEYS)
        request = Request({"type": "http", "headers": [header]})
        authenticator.admit(request, [Scope.INFERENCE])
        call_limits.admit(request.state.caller, exchange)
        catalog.read()
        reservation, _ = meter.reserve(ring.current(request.state.caller.id) or sys.exit(), jobs)
        meter.start(generation, reservation)
        meter.settle(reservation, generation)
        exchange.cleanups.close()

    durations = timed(one_request, 30_000)
    p99 = durations[len(durations) * 99 // 100]
    print(f"a request: {median(durations):.3f} ms, p99 {p99:.3f} ms")


def queries(admin_url: str) -> None:
    month, year = (
        datetime.fromtimestamp(Period.DAY.start(time.time()) - days * 86400, UTC).date()
        for days in (30, DAYS)
    )
    statement = f"statements/{month:%Y-%m}"
    for path in [
        "keys",
        "keys?limit=1000",
        "keys?search=app+99",
        "tenants",
        "tenants?limit=1000",
        statement,
        f"{statement}?tenant=team+7",
        f"{statement}?format=csv",
        f"usage?since={month}",
        f"usage?since={year}",
        f"usage?since={year}&group_by=tenant&order=cost",
        f"usage?since={year}&group_by=key_id&order=cost",
        f"usage?since={year}&group_by=none",
        f"usage?since={year}&group_by=day",
        f"usage?since={year}&group_by=day&tenant=team+7",
        f"usage?since={year}&group_by=day&key_id=key_{7:016x}",
        f"usage?since={year}&group_by=key_id&tenant=team+7",
    ]:
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        request = urllib.request.Request(f"{admin_url}/admin/v1/{path}", headers=headers)

        def get(request: urllib.request.Request = request) -> None:
            assert b'"data":[]' not in urllib.request.urlopen(request).read()

        print(f"{median(timed(get, 7)):5.0f} ms  {path}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        url = sys.argv[1] if len(sys.argv) > 1 else f"sqlite:///{folder}/appliance.db"
        database = Database(url)
        migrate.upgrade(database)
        fill(database)
        request_overhead(database, Path(folder))
        with serving("--device", "cpu", "--database-url", url) as (_, admin_url):
            queries(admin_url)


if __name__ == "__main__":
    main()
