"""Periods, quotas, the key file and the journal, without a server."""

import asyncio
import errno
import os
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from appliance.access import journal
from appliance.access.accounts import Account
from appliance.access.amounts import Amount
from appliance.access.calls import CallTable
from appliance.access.keys import Key, KeyRing, digest, publish_all, publish_changes
from appliance.access.periods import Period
from appliance.access.quotas import LocalAmounts, QuotaTable
from appliance.access.rate_limits import OverLimitError
from appliance.config.errors import StartError
from appliance.launch import host

KEY = Key(
    id="k",
    number=3,
    name="name",
    tenant="tenant",
    scopes=frozenset(),
    digests={digest("secret"): None},
)


def at(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("period", "start", "end"),
    [
        (Period.MONTH, "2028-02-01", "2028-03-01"),
        (Period.WEEK, "2028-02-28", "2028-03-06"),
        (Period.DAY, "2028-02-29", "2028-03-01"),
        (Period.HOUR, "2028-02-29 23:00", "2028-03-01"),
    ],
)
def test_periods_follow_the_calendar(period, start, end):
    now = at("2028-02-29 23:59:59.5")
    assert (period.start(now), period.end(now)) == (at(start), at(end))


def reserve(table, key, tokens, now, wanted=None, **options):
    return table.reserve(key, Amount(tokens), Amount(wanted or tokens), now, **options)


def ceiling(table, key, now):
    return reserve(table, key, 1, now, wanted=999).ceiling.tokens


def refusal(table, key, tokens, now):
    with pytest.raises(OverLimitError) as caught:
        reserve(table, key, tokens, now)
    return caught.value.limit, int(caught.value.headers["Retry-After"])


def test_a_budget_renews_with_its_period_and_may_change_it(tmp_path):
    table, now = QuotaTable(tmp_path / "table"), at("2028-02-28 23:00")
    key = replace(KEY, token_budget=100, budget_period=Period.DAY)
    table.settle(reserve(table, key, 90, now), Amount(70), now)
    assert refusal(table, key, 31, now) == ("token_budget", 3600)
    table.settle(reserve(table, key, 100, now + 3600), Amount(100), now + 3600)
    monthly = replace(key, token_budget=200, budget_period=Period.MONTH)
    assert ceiling(QuotaTable(tmp_path / "table"), monthly, now + 3600) == 30


def test_rates_refill_evenly_and_a_refusal_takes_nothing(tmp_path):
    table = QuotaTable(tmp_path / "table")
    key = replace(KEY, tokens_per_minute=120)
    reserve(table, key, 100, 1000)
    assert refusal(table, key, 40, 1000) == ("tokens_per_minute", 10)
    reserve(table, key, 40, 1010)
    assert ceiling(table, key, 1031) == 42


def test_a_call_counts_for_its_key_and_its_tenant_or_for_neither(tmp_path):
    def refused(accounts, now):
        with pytest.raises(OverLimitError) as caught:
            table.begin(accounts, now)
        return caught.value.limit, int(caught.value.headers["Retry-After"])

    table = CallTable(tmp_path / "table")
    key = replace(KEY, requests_per_minute=2)
    tenant = Account(id="t", number=4, name="tenant", max_concurrent=1, requests_per_minute=9)
    assert table.begin([key, tenant], 1000)["x-ratelimit-remaining-requests"] == "1"
    assert refused([key, tenant], 1000) == ("max_concurrent", 1)
    table.end([key, tenant])
    table.begin([key, tenant], 1010)
    assert refused([key], 1010) == ("requests_per_minute", 20)
    table.begin([key], 1031)


def test_peers_spending_counts_for_good_and_their_reservations_until_they_expire(tmp_path):
    def sync(ledger_tokens, settled_tokens, now):
        table.sync_with_peers(
            key,
            in_ledger=Amount(ledger_tokens),
            settled=Amount(settled_tokens),
            peer_reserved=Amount(200),
            now=now,
            expires_at=now + 10,
        )

    table = QuotaTable(tmp_path / "table")
    key = replace(KEY, token_budget=1000)
    table.settle(reserve(table, key, 100, 0), Amount(100), 0)
    running = reserve(table, key, 50, 0)
    assert table.local_amounts() == {"k": LocalAmounts(reserved=Amount(50), settled=Amount(100))}
    table.settle(
        running, Amount(50), 0
    )  # Too late for the database's 400, for all that admin knows.
    sync(ledger_tokens=400, settled_tokens=100, now=0)
    assert refusal(table, key, 351, 1)[0] == "token_budget_reserved"
    sync(ledger_tokens=450, settled_tokens=150, now=1)
    sync(ledger_tokens=0, settled_tokens=150, now=1)  # A sync never lowers what was spent.
    assert refusal(table, key, 351, 10)[0] == "token_budget_reserved"
    assert refusal(table, key, 551, 11)[0] == "token_budget"
    assert reserve(table, key, 550, 11).amount == Amount(550)


def test_the_key_ring_follows_appends_rewrites_and_half_written_lines(tmp_path):
    path = tmp_path / "keys"
    ring = KeyRing(path)
    assert not ring.is_loaded
    publish_all(path, [KEY])
    assert ring.find("secret", 0) == KEY
    publish_changes(path, [replace(KEY, digests={})])
    complete = path.read_bytes()
    os.truncate(path, len(complete) - 5)
    assert ring.find("secret", 0) == KEY
    with path.open("ab") as file:
        file.write(complete[-5:])
    assert (ring.find("secret", 0), ring.current("k")) == (None, None)
    publish_all(path, [replace(KEY, expires_at=5)])
    assert (ring.find("secret", 4).id, ring.find("secret", 5)) == ("k", None)


def test_the_journal_coalesces_a_flood_and_outlasts_a_full_disk(tmp_path, monkeypatch):
    writer, write = journal.Journal(tmp_path), os.write

    def full(file, data):
        if not os.fstat(file).st_size:
            return write(file, data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    async def run():
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", full)
            for number in range(1000):
                writer.write_coalesced(audit(number), "refused")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(writer.run(), 1.5)

    asyncio.run(run())
    (segment,) = tmp_path.glob("*.jsonl")
    records, _, is_closed = journal.read_segment(segment, 0)
    assert (len(records), sum(record.count for record in records), is_closed) == (21, 1000, False)


def audit(number):
    return journal.Audit(actor="unknown", action="call", port="data", target=f"{number}")


def disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def journaled(folder):
    (segment,) = folder.glob("*.jsonl")
    return journal.read_segment(segment, 0).records


def stop(writer):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(writer.run(), 0.01))


@pytest.mark.parametrize("refused", ["os.write", "pathlib.Path.rename"])
def test_the_journal_catches_up_at_its_first_write_with_free_space(
    tmp_path, monkeypatch, caplog, refused
):
    writer = journal.Journal(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(refused, disk_full)
        for number in range(5):
            writer.write(audit(number))
    writer.write(audit(5))
    assert journaled(tmp_path) == [audit(number) for number in range(6)]
    assert len(caplog.records) == 1


def test_a_journal_that_stops_writes_what_waited_or_counts_the_loss(tmp_path, monkeypatch, caplog):
    writer = journal.Journal(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", disk_full)
        writer.write(audit(0))
        writer.write(audit(1))
        stop(writer)
    assert "2 usage and audit records are lost" in caplog.text
    caplog.clear()
    stop(writer)
    assert journaled(tmp_path) == [audit(0), audit(1)]
    assert not caplog.records


def test_too_little_shared_memory_names_the_setting(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=1 << 20))
    with pytest.raises(StartError, match="shm_size"), host.runtime_folder():
        pass


def test_offline_work_is_never_shortened_by_reservations_and_leaves_half_of_the_budget(tmp_path):
    table = QuotaTable(tmp_path / "quotas")
    key = replace(KEY, token_budget=1000, max_concurrent=1)
    first, second = (reserve(table, key, 10, 0, wanted=250, is_offline=True) for _ in range(2))
    with pytest.raises(OverLimitError) as caught:
        reserve(table, key, 10, 0, wanted=250, is_offline=True)
    assert caught.value.limit == "token_budget_reserved"
    live = reserve(table, key, 500, 0)
    for reservation in first, second, live:
        table.settle(reservation, reservation.amount - Amount(20), 0)
    last = reserve(table, key, 10, 0, wanted=250, is_offline=True)
    assert (last.amount.tokens, last.ceiling.tokens) == (10, 60)
