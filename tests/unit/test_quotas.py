"""Reservations against a key and its tenant, in tokens and in money, without a server."""

import multiprocessing
import random
from decimal import Decimal

import pytest
from msgspec.structs import replace

from appliance.access.accounts import Account
from appliance.access.amounts import Amount, Prices
from appliance.access.keys import Key
from appliance.access.periods import Period
from appliance.access.quotas import QuotaTable
from appliance.access.rate_limits import OverLimitError
from tests.unit.test_access import at

PRICES = Prices(Decimal("0.15"), Decimal("0.075"), Decimal("0.6"))
TOKEN = PRICES.upper_bound(0, 1)


def keys_of(count, key_limits=None, **limits):
    tenant = Account(id="tenant_1", number=1, name="team", **limits)
    fields = {
        "tenant": "team",
        "tenant_account": tenant,
        "scopes": frozenset(),
        **(key_limits or {}),
    }
    return [Key(id=f"k{n}", number=n + 2, name="", **fields) for n in range(count)]


def refusal(table, key, amount, now=0):
    with pytest.raises(OverLimitError) as caught:
        table.reserve(key, amount, amount, now)
    return caught.value


def spend(table, key, amount, now=0):
    table.settle(table.reserve(key, amount, amount, now), amount, now)


def test_a_refusal_by_the_tenant_takes_nothing_from_the_key(tmp_path):
    table = QuotaTable(tmp_path / "table")
    first, second = keys_of(2, {"token_budget": 80}, token_budget=100)
    spend(table, first, Amount(70))
    over = refusal(table, second, Amount(70))
    assert "this key's tenant has 30 left of a budget of 100" in str(over)
    assert over.headers["x-ratelimit-remaining-tokens"] == "30"
    assert "this key has 10 left of a budget of 80" in str(refusal(table, first, Amount(11)))
    spend(table, replace(second, tenant_account=None), Amount(80))


def test_a_budget_refuses_until_the_month_ends_or_it_is_raised(tmp_path):
    table, now = QuotaTable(tmp_path / "table"), at("2028-02-29 23:59")
    (key,) = keys_of(1, spend_limit=Decimal("0.00006"), budget_period=Period.MONTH)
    tenant = key.tenant_account
    spend(table, key, TOKEN * 90, now)
    assert not table.is_refusing(tenant, now)
    over = refusal(table, key, TOKEN * 11, now)
    assert (over.limit, over.code) == ("spend_limit", "insufficient_quota")
    assert over.headers["Retry-After"] == "60"
    assert "can cost 0.0000066, but this key's tenant has 0.000006 left" in str(over)
    assert table.is_refusing(tenant, now)
    assert not table.is_refusing(replace(tenant, spend_limit=Decimal(1)), now)
    assert not table.is_refusing(tenant, now + 60)
    spend(table, key, TOKEN * 100, now + 60)


def test_replies_that_grow_past_the_rate_make_later_requests_wait(tmp_path):
    table = QuotaTable(tmp_path / "table")
    (key,) = keys_of(1, tokens_per_minute=60)
    running = [table.reserve(key, Amount(10), Amount(999), 0) for _ in range(3)]
    assert [reservation.ceiling.tokens for reservation in running] == [60, 50, 40]
    for reservation in running:
        assert table.extend(reservation, Amount(1), 30, 30, 0) == 30
        table.settle(reservation, Amount(40), 0)
    assert refusal(table, key, Amount(10)).headers["Retry-After"] == "70"
    assert refusal(table, key, Amount(10), 69).limit == "tokens_per_minute"
    spend(table, key, Amount(10), 70)


def race(path, key, seed, totals):
    """Runs requests of both kinds, several at a time, until the budget is spent."""
    table, rng = QuotaTable(path), random.Random(seed)
    running, total, is_spent = [], Amount(), False
    while running or not is_spent:
        if len(running) < 4 and not is_spent:
            needed = PRICES.upper_bound(rng.randint(1, 20), 1)
            try:
                running.append(table.reserve(key, needed, needed + TOKEN * 500, 0))
            except OverLimitError as over:
                is_spent = over.code == "insufficient_quota"
        if running and rng.random() < 0.7:
            table.extend(rng.choice(running), TOKEN, 1, 50, 0)
        elif running:
            ended = running.pop(0)
            table.settle(ended, ended.amount, 0)
            total += ended.amount
    totals.put((total.tokens, total.cost))


@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@pytest.mark.parametrize("limit", [{"token_budget": 100_000}, {"spend_limit": Decimal("0.05")}])
def test_racing_processes_never_pass_a_tenants_budget(tmp_path, limit):
    context = multiprocessing.get_context("fork")
    keys, totals = keys_of(4, **limit), context.SimpleQueue()
    racers = [
        context.Process(target=race, args=(tmp_path / "table", key, key.number, totals))
        for key in keys
    ]
    for racer in racers:
        racer.start()
    for racer in racers:
        racer.join()
    assert [racer.exitcode for racer in racers] == [0] * 4
    total = sum((Amount(*totals.get()) for _ in racers), Amount())
    budget = keys[0].tenant_account.budget
    assert total.fits(budget) and not (total + PRICES.upper_bound(20, 1)).fits(budget)
    local = QuotaTable(tmp_path / "table").local_amounts()["tenant_1"]
    assert (local.reserved, local.settled) == (Amount(), total)


def test_a_row_holds_the_reservations_of_every_frontend(tmp_path, monkeypatch):
    monkeypatch.setattr("psutil.pid_exists", lambda pid: True)
    (key,) = keys_of(1, token_budget=2**53)
    large = Amount(2**31, Decimal("123456789.123456789012"))
    spend(QuotaTable(tmp_path / "table"), key, large * 1000, at("2028-01-01"))
    for pid in range(4_000_000, 4_000_064):
        monkeypatch.setattr("os.getpid", lambda pid=pid: pid)
        table = QuotaTable(tmp_path / "table")
        table.reserve(key, large, large, at("2028-01-01"))
    monkeypatch.undo()
    monkeypatch.setattr("psutil.pid_exists", lambda pid: True)
    assert table.local_amounts()["tenant_1"].reserved == large * 64


def test_no_request_takes_what_a_growing_reply_needs_and_rows_run_beside_live_work(tmp_path):
    table = QuotaTable(tmp_path / "table")
    first, second = keys_of(2, token_budget=1000)
    growing = table.reserve(first, Amount(10), Amount(5000), 0)
    assert refusal(table, second, Amount(496)).limit == "token_budget_reserved"
    live = table.reserve(second, Amount(400), Amount(400), 0)
    row = table.reserve(first, Amount(10), Amount(5000), 0, is_offline=True)
    assert (row.amount, row.is_growing) == (Amount(10), True)
    table.shrink(row, Amount(5))
    for reservation in growing, row:
        table.settle(reservation, Amount(), 0)
    spend(table, first, Amount(600))
    table.settle(live, Amount(), 0)
    assert table.local_amounts()["tenant_1"].reserved == Amount()
