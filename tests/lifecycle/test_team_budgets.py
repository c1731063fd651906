"""A tenant's budget with several frontends, through a crash, and at a month's end."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx
import pytest

from tests.support.ledger import TimedStream
from tests.support.server import Server, bearer, wait_for
from tests.unit.test_access import at

pytestmark = pytest.mark.long
CLOCK = """import time
now = time.time
def shifted():
    with open({path!r}) as offset:
        return now() + float(offset.read())
time.time = shifted
"""


@pytest.fixture(scope="module")
def server(endless, tmp_path_factory):
    """Two frontends, a price of 1 for each token, and a clock that `set_clock` moves."""
    folder = tmp_path_factory.mktemp("teams")
    offset = folder / "offset"
    (folder / "sitecustomize.py").write_text(CLOCK.format(path=str(offset)))

    def set_clock(text):
        offset.with_suffix(".new").write_text(str(at(text) - time.time()))
        offset.with_suffix(".new").replace(offset)

    set_clock("2031-01-31 23:00")
    paths = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    with Server(endless, folder, "--tokenizer-worker-num", 2, env={"PYTHONPATH": paths}) as server:
        server.admin.patch("/models/default", json={"prices": {"input": 10**6, "output": 10**6}})
        server.set_clock = set_clock
        yield server
        assert "Traceback" not in server.log


@pytest.mark.parametrize("limit", ["token_budget", "spend_limit"])
def test_keys_that_race_through_both_frontends_spend_the_budget_and_no_more(server, limit):
    server.create("/tenants", name=limit, **{limit: 3000})
    keys = [server.new_key(tenant=limit) for _ in range(4)]

    def spend(number):
        """Each call has a connection of its own, and every other caller names no length."""
        params = {"max_new_tokens": 20 if number % 2 else None, "ignore_eos": True}
        body = {"input_ids": [7] * 10, "sampling_params": params}
        headers, total = bearer(keys[number % 4]["secret"]), 0
        while True:
            reply = httpx.post(f"{server.url}/generate", json=body, headers=headers, timeout=120)
            if "insufficient_quota" in reply.text:
                return total
            if reply.status_code != 429:
                total += 10 + reply.json()["meta_info"]["completion_tokens"]

    with ThreadPoolExecutor(12) as pool:
        total = sum(pool.map(spend, range(12)))
    tenant = server.get(f"/tenants/{limit}")
    assert 3000 - 11 < total <= 3000
    assert (tenant["budget_used"], tenant["spent"]) == (total, str(total))


def test_what_a_dead_frontend_served_counts_against_the_tenant_with_its_cost(server):
    server.create("/tenants", name="crash", spend_limit=200_000)
    key, other = (server.new_key(tenant="crash") for _ in range(2))
    stream = TimedStream(server, key)
    wait_for(lambda: stream.delivered() > 20)
    fronts = {name: child for name, child in server.children().items() if "front" in name}
    for name, child in fronts.items():
        server.kill(name, child)
    wait_for(lambda: all(map(server.restarts, fronts)))
    spent = wait_for(lambda: Decimal(server.get("/tenants/crash")["spent"]))
    assert spent >= TimedStream.PROMPT_TOKENS + stream.finish(server)
    left = f"has {200_000 - spent} left"
    wait_for(lambda: left in server.generate(other, 1, 150_000, n=2).text)


def test_budgets_alerts_and_statements_begin_again_with_the_month(server):
    server.create("/tenants", name="monthly", spend_limit=30, budget_period="month")
    key = server.new_key(tenant="monthly", token_budget=30, budget_period="month")

    def alerts():
        found = server.get("/alerts", tenant="monthly")["data"]
        return [(alert["period_start"][:10], alert["threshold"]) for alert in found]

    server.set_clock("2031-01-31 23:58")
    assert server.generate(key, 20, 10).status_code == 200
    refusal = server.generate(key)
    assert refusal.status_code == 429 and 60 < int(refusal.headers["Retry-After"]) <= 120
    wait_for(lambda: alerts() == [("2031-01-01", 1), ("2031-01-01", 0.8)])
    server.set_clock("2031-02-01 00:00")
    for path in "/tenants/monthly", f"/keys/{key['id']}":
        renewed = server.get(path)
        assert (renewed["budget_used"], renewed["is_refusing"]) == (0, False)
    assert alerts() == []
    assert server.generate(key, 20, 5).status_code == 200
    wait_for(lambda: alerts() == [("2031-02-01", 0.8)])
    totals = [server.get(f"/statements/2031-0{n}", tenant="monthly")["total"] for n in (1, 2)]
    assert [total["cost"] for total in totals] == ["30", "25"]
