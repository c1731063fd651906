"""What keys and metering cost a request, and how fast the admin API answers from a large database.

python ops/benchmarks/control_plane.py [POSTGRES_URL_OF_AN_EMPTY_DATABASE]
"""

import json
import random
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from statistics import median

import sqlalchemy as sa
from serving import ADMIN_KEY, serving
from starlette.requests import Request

from admin.db import migrate
from admin.db.database import Database
from admin.keys.models import KeyRow
from admin.keys.publisher import KeyPublisher
from admin.usage.models import COUNTS, UsageRow, all_keys
from appliance.access.journal import Journal
from appliance.access.keys import KeyRing, Scope, digest
from appliance.access.periods import Period
from appliance.access.quotas import QuotaTable
from appliance.config.telemetry import TelemetryConfig
from appliance.frontend.generation.call import ApiCall
from appliance.frontend.generation.generation import Generation
from appliance.frontend.generation.metering import Meter
from appliance.frontend.inputs.job import Job
from appliance.frontend.outputs.detokenizer import TextOptions
from appliance.protocol.request import Request as EngineRequest
from appliance.protocol.request import Sampling
from appliance.telemetry.metrics import HttpMetrics
from appliance.telemetry.traces import Tracing
from appliance.web.auth import Authenticator
from appliance.web.exchange import Exchange

KEYS = 10_000
HOURLY_ROWS = 1_000_000
DAYS = 30
LIMITS = dict.fromkeys(["requests_per_minute", "tokens_per_minute", "token_budget"], 10**9)


def fill(database: Database) -> None:
    """Inserts the keys, each with usage in 100 random hours of the last 30 days."""
    now = time.time()
    keys = [
        {"id": f"key_{i:016x}", "number": i + 1, "name": f"team {i}", "digest": digest(f"sk-{i}")}
        | {"tenant": f"key_{i:016x}", "scopes": ["inference"], "revision": 0, "prefix": "sk-"}
        | {"created_at": now, "max_concurrent": 100, "budget_period": "month", **LIMITS}
        for i in range(KEYS)
    ]
    periods = [period for period in Period if period is not Period.MINUTE]
    # For each hour: the start of every period that contains it.
    starts = [
        [(period, period.start(now - 3600 * hours_ago)) for period in periods]
        for hours_ago in range(DAYS * 24)
    ]
    sums = Counter[tuple[str, int, str]]()  # By period, start and key.
    for key in keys:
        for hour in random.sample(starts, HOURLY_ROWS // KEYS):
            for period, start in hour:
                sums.update([(period.value, start, str(key["id"])), (all_keys(period), start, "")])
    rows = [
        {"period": period, "start": start, "key_id": key, "tenant": key, "model": "model"}
        | dict.fromkeys(COUNTS, count)
        for (period, start, key), count in sorted(sums.items())
    ]
    with database.write() as session:
        session.connection().execute(sa.insert(KeyRow), keys)
        session.connection().execute(sa.insert(UsageRow), rows)
        session.connection().exec_driver_sql("ANALYZE")
    print(f"{KEYS:,} keys; {len(rows):,} usage rows, {HOURLY_ROWS:,} of them hourly")


def timed(work: Callable[[], object], times: int) -> list[float]:
    """The milliseconds of each run, sorted."""
    durations = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        durations.append(1e3 * (time.perf_counter() - start))
    return sorted(durations)


def request_overhead(database: Database, folder: Path) -> None:
    """Times all that a frontend does for a key: look-up, quota, settlement and journal."""
    KeyPublisher(database, folder / "keys", []).sync()
    ring = KeyRing(folder / "keys")
    journal = Journal(folder / "spare-journal", folder)
    authenticator = Authenticator("data", ring, journal, max_body_bytes=0)
    meter = Meter(QuotaTable(folder / "quotas"), journal)
    jobs = [Job(EngineRequest(0, [1] * 128, Sampling(256)), TextOptions(), "m")]
    exchange = Exchange(
        {"headers": []}, HttpMetrics("data", ()), Tracing("front", TelemetryConfig())
    )
    caller = ring.find("sk-0", 0) or sys.exit()
    call = ApiCall(caller=caller, exchange=exchange, jobs=jobs, stream_interval=None, name="")
    generation = Generation(call, None, 0)

    def one_request() -> None:
        header = b"authorization", b"Bearer sk-%d" % random.randrange(KEYS)
        request = Request({"type": "http", "headers": [header]})
        authenticator.admit(request, [Scope.INFERENCE])
        reservation, _ = meter.reserve(ring.current(request.state.caller.id) or sys.exit(), jobs)
        meter.start(generation, reservation)
        meter.settle(reservation, generation)

    durations = timed(one_request, 30_000)
    p99 = durations[len(durations) * 99 // 100]
    print(f"a request: {median(durations):.3f} ms, p99 {p99:.3f} ms")


def queries(admin_url: str) -> None:
    since = datetime.fromtimestamp(time.time() - DAYS * 86400, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    month = datetime.now(UTC).strftime("%Y-%m-01")
    for path in [
        "keys",
        "keys?limit=1000",
        "keys?search=team+99",
        f"usage?since={month}",
        f"usage?since={since}",
        f"usage?since={since}&group_by=none",
        f"usage?since={since}&group_by=day",
        f"usage?since={since}&group_by=day&key_id=key_{7:016x}",
    ]:
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        request = urllib.request.Request(f"{admin_url}/admin/v1/{path}", headers=headers)

        def get(request: urllib.request.Request = request) -> None:
            assert json.load(urllib.request.urlopen(request))["data"]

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
