"""The usage ledger, and the reports that are summed from it."""

import csv
import io
import random
import time
import uuid
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal

import pytest
import sqlalchemy as sa

from admin.fields import Paging
from admin.usage.ledger import add_usage
from admin.usage.query import UsageQuery
from admin.usage.service import UsageReports
from admin.workers.ingest import Ingester
from appliance.access.journal import Journal, Usage
from appliance.access.periods import Period
from tests.support.server import bearer


def test_the_ledger_equals_the_replies(server):
    key = server.new_key()
    expected = Counter()
    bodies = [
        {"prompt": "The quick brown fox", "n": 3},
        {"prompt": ["The quick brown fox", "A user"], "max_tokens": 5},
        {"prompt": "A", "stop": "A", "logit_bias": {35: 100}, "max_tokens": 300},
        {"prompt": "The dog", "max_tokens": 0, "echo": True, "logprobs": 1},
    ]
    for body in bodies:
        usage = server.http.post(
            "/v1/completions", json=body, headers=bearer(key["secret"])
        ).json()["usage"]
        del usage["completion_tokens_details"]
        expected.update(usage.pop("prompt_tokens_details") | usage, requests=1)
    (row,) = server.get("/usage", key_id=key["id"])["data"]
    assert (row["key_name"], row["model"], row["aborted_requests"]) == (key["name"], "tiny", 0)
    for name in "requests", "prompt_tokens", "cached_tokens", "completion_tokens":
        assert row[name] == expected[name] > 0
    assert server.get("/usage", key_id=key["id"], model="other")["data"] == []
    assert server.get("/usage", key_id=key["id"], until="2020-01-01")["data"] == []
    for query in (
        {"group_by": "colour"},
        {"group_by": "day,hour"},
        {"since": "2021-01-01", "until": "2020-01-01"},
    ):
        assert server.admin.get("/usage", params=query).status_code == 400


def test_a_name_that_looks_like_a_formula_stays_text_in_csv(server):
    key = server.new_key(name='=cmd|"a",b', tenant="@team")
    server.generate(key)
    query = {"format": "csv", "key_id": key["id"], "group_by": "key,tenant,day"}
    (row,) = csv.DictReader(io.StringIO(server.admin.get("/usage", params=query).text))
    assert (row["key_name"], row["tenant"], row["prompt_tokens"]) == ('\'=cmd|"a",b', "'@team", "5")
    assert row["time"].endswith("T00:00:00Z")


def test_any_range_and_grouping_equals_a_plain_sum(database, tmp_path):
    rng = random.Random(0)
    now = time.time()
    journal = Journal(tmp_path)
    ages = [rng.uniform(0, rng.choice([3600, 86400, 400 * 86400])) for _ in range(1500)]
    records = [
        Usage(
            time=now - age,
            key_id=rng.choice("abc"),
            tenant="t",
            model=rng.choice("xy"),
            prompt_tokens=rng.randint(1, 99),
            cached_tokens=0,
            completion_tokens=1,
        )
        for age in ages
    ]
    for record in records:
        journal.write(record)
    ingester = Ingester(database, tmp_path)
    ingester.ingest()
    ingester.prune()
    reports = UsageReports(database, ingester, "USD")

    def bound():
        period, days = rng.choice([(Period.MINUTE, 1.5), (Period.HOUR, 80), (Period.DAY, 420)])
        return period.start(now - rng.uniform(0, days) * 86400)

    for _ in range(120):
        since, until = sorted([bound(), bound()])
        since, until = rng.choice([since, since, None]), rng.choice([until, until, None])
        period = rng.choice([None, Period.DAY, Period.WEEK, Period.MONTH])
        expected = Counter()
        for record in records:
            if (since or 0) <= record.time < (until or now + 1) and record.model == "x":
                expected[record.key_id, period and period.start(record.time)] += (
                    record.prompt_tokens
                )
        times = [moment and datetime.fromtimestamp(moment, UTC) for moment in (since, until)]
        query = UsageQuery.parse({"model": "x"}, *times, ["key_id", period or ""])
        found = {}
        cursor = 0
        while cursor is not None:
            page = reports.page(query, Paging(150, int(cursor)))
            found |= {
                (row.key_id, row.time and row.time.timestamp()): row.prompt_tokens
                for row in page.data
            }
            cursor = page.next_cursor
        assert found == expected, (since, until, period)
        (total,) = reports.page(UsageQuery.parse({"model": "x"}, *times, []), Paging(1, 0)).data
        assert total.prompt_tokens == expected.total()

    def requests(*bounds):
        return reports.page(UsageQuery.parse({}, *bounds, []), Paging(1, 0)).data[0].requests

    for age in 1000.5, 300_000, 9_000_000:  # Ranges that meet at any moment share nothing.
        moment = datetime.fromtimestamp(now - age, UTC)
        assert requests(None, moment) + requests(moment, None) == len(records)
    with database.engine.connect() as connection:
        oldest = connection.scalar(sa.text("SELECT min(start) FROM usage WHERE period = 'minute'"))
    assert oldest > now - 3 * 86400


def test_a_record_counts_once_through_crashes_and_torn_lines(database, tmp_path, monkeypatch):
    ingester = Ingester(database, tmp_path)
    line = (  # As the first release wrote it.
        b'{"type":"usage","time":1800000000.5,"key_id":"k","tenant":"t","model":"m",'
        b'"prompt_tokens":3,"cached_tokens":1,"completion_tokens":2}\n'
    )
    (tmp_path / "dead-frontend.jsonl").write_bytes(line + b"\xff damaged\n" + line + line[:30])

    def crash(*_, **__):
        raise KeyboardInterrupt

    for target in "sqlmodel.Session.merge", "pathlib.Path.unlink":  # Before the commit, and after.
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(target, crash)
            ingester.ingest()
    (total,) = (
        UsageReports(database, ingester, "USD")
        .page(UsageQuery.parse({}, None, None, []), Paging(1, 0))
        .data
    )
    assert (total.requests, total.prompt_tokens) == (2, 6)
    assert not list(tmp_path.glob("*.jsonl"))


def charge(database, **fields):
    defaults = {"time": time.time(), "key_id": "k", "tenant": "t", "model": "m", "cached_tokens": 0}
    usages = fields.pop("each", [{}])
    records = [Usage(prompt_tokens=1, completion_tokens=1, **defaults | fields | u) for u in usages]
    with database.write() as session:
        add_usage(database, session, records)


def report(database, folder, *group_by, **filters):
    reports = UsageReports(database, Ingester(database, folder), "USD")
    return reports.page(UsageQuery.parse(filters, None, None, group_by), Paging(2000, 0)).data


def test_costs_stay_exact_past_what_a_float_or_one_integer_holds(database, tmp_path):
    cost = Decimal("999999999.999999999999")
    for _ in range(3):
        charge(database, cost=cost, each=[{"key_id": "a"}, {"key_id": "b"}])
    assert [row.cost for row in report(database, tmp_path, "key_id")] == [3 * cost] * 2
    assert [row.cost for row in report(database, tmp_path, "tenant")] == [6 * cost]


def test_a_tenants_users_past_the_bound_are_summed_as_others(database, tmp_path):
    for first in 0, 600:
        charge(database, each=[{"user": f"u{n}"} for n in range(first, first + 600)])
    charge(database, each=[{"user": "u5"}, {"user": "late"}, {"user": "late", "tenant": "other"}])
    requests = {row.user: row.requests for row in report(database, tmp_path, "user", tenant="t")}
    assert (len(requests), requests["(others)"], requests["u5"]) == (1001, 201, 2)
    assert [row.user for row in report(database, tmp_path, "user", tenant="other")] == ["late"]


def test_tenants_with_one_name_are_told_apart(server):
    name = uuid.uuid4().hex
    ids = []
    for _ in range(2):
        key = server.new_key(name=name)
        server.generate(key)
        server.admin.delete(f"/keys/{key['id']}")
        ids.append(key["id"])
    query = {"format": "csv", "group_by": "tenant,key_id"}
    rows = csv.DictReader(io.StringIO(server.admin.get("/usage", params=query).text))
    shown = {row["tenant_name"] for row in rows if row["key_name"] == name}
    assert shown == {f"{name} ({key_id})" for key_id in ids}
