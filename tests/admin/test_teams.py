"""Tenants' limits, prices, statements and alerts, on a real server."""

import base64
import csv
import hashlib
import hmac
import io
import json
import socket
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction

import httpx
import pytest

from appliance.access.journal import Journal, Usage
from tests.support.server import ADMIN_KEY, bearer, command, send_and_hold, wait_for
from tests.support.webhooks import Receiver

PRICES = {"input": "0.15", "cached_input": "0.000007", "output": "600.1"}


def new_team(server, num_keys=1, **limits):
    tenant = server.create("/tenants", name=f"team/{uuid.uuid4().hex}", **limits)
    return tenant, *(server.new_key(tenant=tenant["name"]) for _ in range(num_keys))


def set_prices(server, prices):
    reply = server.admin.patch("/models/default", json={"prices": prices})
    assert reply.json()["prices"] == prices


@pytest.fixture
def priced(server):
    set_prices(server, PRICES)
    yield server
    set_prices(server, None)


def complete(server, key, **body):
    body = {"prompt": [7] * 40, "max_tokens": 3, "ignore_eos": True} | body
    return server.http.post("/v1/completions", json=body, headers=bearer(key["secret"]))


def cost_of(usage, prices):
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    counts = usage["prompt_tokens"] - cached, cached, usage["completion_tokens"]
    return sum(n * Fraction(p) for n, p in zip(counts, prices.values(), strict=True)) / 10**6


def test_a_tenants_life(server):
    name = server.new_key(tenant="made by a key")["tenant"]
    assert server.get(f"/tenants/{name}")["num_keys"] == 1
    assert server.admin.post("/tenants", json={"name": name}).status_code == 409
    assert server.admin.delete(f"/tenants/{name}").status_code == 409
    for bad in (
        {"spend_limit": -1},
        {"spend_limit": "NaN"},
        {"spend_limit": "1e-13"},
        {"alert_at": [80]},
        {"webhook_url": "file:///etc/passwd"},
        {"webhook_url": "https://xn--ls8h.invalid/x"},
        {"name": "other"},
    ):
        refusal = server.admin.patch(f"/tenants/{name}", json=bad)
        assert refusal.status_code == 400
        assert refusal.json()["error"]["param"].startswith(*bad)
    assert server.admin.post("/tenants", json={"name": "anonymous"}).status_code == 400
    tenant_id = server.admin.patch(f"/tenants/{name}", json={"spend_limit": "-0"}).json()["id"]
    assert server.get(f"/tenants/{name}")["spend_limit"] == "0"
    for bad in {"tenant": tenant_id}, {"tenant": ".."}, {"name": f"key_{0:016}"}:
        assert server.admin.post("/keys", json={"name": "bad"} | bad).status_code == 400

    tenant, key = new_team(server, token_budget=10, spend_limit=None)
    path = f"/tenants/{tenant['name']}"
    server.generate(key)
    assert server.generate(key).status_code == 429
    assert server.get(path)["is_refusing"]
    for _ in range(2):
        changed = server.admin.patch(path, json={"token_budget": 16}).json()
        assert (changed["budget_used"], changed["is_refusing"]) == (8, False)
    (entry,) = server.get("/audit", target=tenant["name"], action="tenant.update")["data"]
    assert entry["detail"] == "token_budget: 10 → 16"
    assert server.generate(key).status_code == 200
    server.admin.delete(f"/keys/{key['id']}")
    assert server.admin.delete(path).status_code == 204
    assert server.admin.get(path).status_code == 404
    assert server.get("/usage", tenant=tenant["name"], group_by="none")["data"][0]["requests"] == 2


def test_a_budget_that_is_set_later_counts_what_was_used_before(server):
    key = server.new_key(tenant=uuid.uuid4().hex)
    server.generate(key, 50, 10)
    server.admin.patch(f"/tenants/{key['tenant']}", json={"token_budget": 67})
    assert server.generate(key).headers["x-ratelimit-remaining-tokens"] == "7"


def test_keys_race_for_one_budget(server):
    tenant, *keys = new_team(server, 3, token_budget=200)
    with ThreadPoolExecutor(30) as pool:
        replies = list(pool.map(lambda n: server.generate(keys[n % 3], 10, 40), range(30)))
    assert sorted(reply.status_code for reply in replies) == [200] * 4 + [429] * 26
    assert server.get(f"/tenants/{tenant['name']}")["budget_used"] == 200


def test_a_tenants_other_limits_hold_for_its_keys_together(server):
    _, first, second = new_team(server, 2, requests_per_minute=1)
    assert server.generate(first).status_code == 200
    assert server.generate(second).json()["param"] == "requests_per_minute"
    _, first, second = new_team(server, 2, tokens_per_minute=60)
    assert server.generate(first, 50).status_code == 200
    assert server.generate(second, 50).json()["param"] == "tokens_per_minute"
    tenant, first, second = new_team(server, 2, max_concurrent=1)
    body = {"input_ids": [7], "sampling_params": {"max_new_tokens": 10**5, "ignore_eos": True}}
    with send_and_hold(server, body, first["secret"]):
        server.await_running(1)
        assert server.generate(second).json()["param"] == "max_concurrent"
    server.admin.patch(f"/tenants/{tenant['name']}", json={"models": ["other"]})
    server.admin.patch(f"/keys/{second['id']}", json={"models": ["default"]})
    assert server.http.get("/v1/models", headers=bearer(second["secret"])).json()["data"] == []
    wait_for(lambda: server.generate(second).status_code == 403)
    server.admin.patch(f"/tenants/{tenant['name']}", json={"models": ["tiny"]})
    assert server.generate(second).status_code == 200


@pytest.mark.parametrize("limit", ["token_budget", "tokens_per_minute"])
def test_a_request_with_no_length_locks_nobody_out(server, limit):
    key = server.new_key(**{limit: 100_000})
    body = {"input_ids": [7], "sampling_params": {"max_new_tokens": None, "ignore_eos": True}}
    with send_and_hold(server, body, key["secret"]):
        wait_for(lambda: server.state()["num_used_tokens"] > 16)
        assert server.generate(key, 10, 40).status_code == 200


@pytest.mark.parametrize("limit", [{"token_budget": 400}, {"spend_limit": "0.2"}])
def test_requests_with_no_length_share_a_budget_and_end_with_it(priced, limit):
    tenant, *keys = new_team(priced, 2, **limit)
    messages = [{"role": "user", "content": "a"}]
    body = {"messages": messages, "n": 2, "logprobs": True, "ignore_eos": True}

    def chat(key):
        return priced.http.post("/v1/chat/completions", json=body, headers=bearer(key["secret"]))

    priced.http.post("/pause_generation", json={"mode": "in_place"}, headers=bearer(ADMIN_KEY))
    with ThreadPoolExecutor(4) as pool:
        try:
            waiting = pool.map(chat, keys * 2)
            wait_for(lambda: len(priced.get("/requests")["data"]) == 4)
        finally:
            priced.http.post("/continue_generation", json={}, headers=bearer(ADMIN_KEY))
        replies = list(waiting)
    assert [reply.status_code for reply in replies] == [200] * 4
    usages = [reply.json()["usage"] for reply in replies]
    for reply, usage in zip(replies, usages, strict=True):
        choices = reply.json()["choices"]
        assert [choice["finish_reason"] for choice in choices] == ["length"] * 2
        assert sum(len(c["logprobs"]["content"]) for c in choices) == usage["completion_tokens"]
    used = priced.get(f"/tenants/{tenant['name']}")
    assert used["budget_used"] == sum(usage["total_tokens"] for usage in usages)
    assert Fraction(used["spent"]) == sum(cost_of(usage, PRICES) for usage in usages)
    if "token_budget" in limit:
        assert used["budget_used"] == 400
    else:
        assert 0 <= Decimal("0.2") - Decimal(used["spent"]) < Decimal("0.00061")
    assert priced.usage(keys[0])["aborted_requests"] == 0


def test_a_lowered_budget_ends_a_reply_with_no_length(server):
    tenant, key = new_team(server, token_budget=10**6)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(server.generate, key, 5, None)
        server.await_running(1)
        server.admin.patch(f"/tenants/{tenant['name']}", json={"token_budget": 0})
        assert reply.result(60).json()["meta_info"]["finish_reason"]["type"] == "length"
    assert server.usage(key)["completion_tokens"] < 10_000


@pytest.mark.long
def test_unread_reports_hold_up_nobody_else(server):
    key, other = server.new_key(), server.new_key()
    journal = Journal(server.data / "journal")
    for number in range(12_000):
        names = {"key_id": key["id"], "tenant": key["id"], "model": f"{number // 1000:200}"}
        counts = {"prompt_tokens": 1, "cached_tokens": 0, "completion_tokens": 1}
        journal.write(Usage(time=1e9, user=f"{number % 1000:256}", **names, **counts))
    url = httpx.URL(server.admin_url)
    head = "GET /admin/v1/me/usage?group_by=user,model&format=csv HTTP/1.1\r\nHost: x\r\n"
    with ExitStack() as stack:
        for _ in range(20):
            reader = stack.enter_context(socket.create_connection((url.host, url.port)))
            reader.sendall(f"{head}Authorization: Bearer {key['secret']}\r\n\r\n".encode())
        assert server.http.get("/v1/me/usage", headers=bearer(other["secret"])).status_code == 200
        assert server.admin.delete(f"/keys/{key['id']}").status_code == 204
    assert server.usage(key)["requests"] == 12_000


def test_a_spend_limit_needs_a_price(server):
    _, key = new_team(server, spend_limit=5)
    refusal = complete(server, key)
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, "model_not_priced")
    assert server.http.get("/v1/models", headers=bearer(key["secret"])).json()["data"] == []
    for bad in {"input": 1}, {"input": -1, "output": 1}, {"input": "1e-7", "output": 1}:
        assert server.admin.patch("/models/default", json={"prices": bad}).status_code == 400


def test_the_statement_is_the_replies_at_the_prices_of_their_time(priced):
    tenant, *keys = new_team(priced, 2)
    dearer = {"input": "1000000000", "cached_input": "0.1", "output": "0"}
    expected = dict.fromkeys((key["name"] for key in keys), 0)
    for prices in PRICES, dearer:
        set_prices(priced, prices)
        for key in keys:
            usage = complete(priced, key, n=2).json()["usage"]
            expected[key["name"]] += cost_of(usage, prices)
    assert usage["prompt_tokens_details"]["cached_tokens"]
    path = f"/statements/{datetime.now(UTC):%Y-%m}"
    statement = priced.get(path, tenant=tenant["id"])
    assert {line["key_name"]: Fraction(line["cost"]) for line in statement["data"]} == expected
    assert Fraction(statement["total"]["cost"]) == sum(expected.values())
    text = priced.admin.get(path, params={"tenant": tenant["name"], "format": "csv"}).text
    lines = list(csv.DictReader(io.StringIO(text)))
    assert {line["key_name"]: Fraction(line["cost"]) for line in lines} == expected
    assert {(line["tenant_name"], line["currency"]) for line in lines} == {(tenant["name"], "USD")}
    assert priced.get("/statements/2020-02")["total"]["cost"] == "0"
    assert priced.admin.get("/statements/2020-13").status_code == 400


def test_usage_by_the_user_that_a_request_names(server):
    key = server.new_key()
    messages = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "model": "tiny"}
    for path, body in (
        ("/v1/chat/completions", messages | {"user": "ann\0"}),
        ("/v1/chat/completions", messages),
        ("/v1/messages", messages | {"metadata": {"user_id": "ann"}}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 16, "safety_identifier": "=b"}),
    ):
        assert server.http.post(path, json=body, headers=bearer(key["secret"])).status_code == 200
    own = server.http.get("/v1/me/usage?group_by=user", headers=bearer(key["secret"])).json()
    assert [(row["user"], row["requests"]) for row in own["data"]] == [("=b", 1), ("ann", 2)]
    (row,) = server.get("/usage", tenant=key["id"], user="ann", group_by="day")["data"]
    assert row["requests"] == 2


def test_each_alert_arrives_once_with_a_signature_and_after_a_failure(server):
    with Receiver(307) as receiver:
        tenant, key = new_team(server, token_budget=100, webhook_url=receiver.url)
        secret = base64.b64decode(tenant["webhook_secret"].removeprefix("whsec_"))

        def alerts():
            found = server.get("/alerts", tenant=tenant["name"])["data"]
            return [(alert["threshold"], alert["delivery"]) for alert in found]

        assert server.generate(key, 200).status_code == 429  # Too large, which is no alert.
        for _ in range(3):
            server.generate(key, 25, 3)
        wait_for(lambda: alerts() == [(0.8, "delivered")])
        server.generate(key, 2, 1)
        assert server.get(f"/tenants/{tenant['name']}")["budget_used"] == 87
        assert server.generate(key, 25, 3).status_code == 429
        wait_for(lambda: alerts() == [(1, "delivered"), (0.8, "delivered")])
    for headers, body in receiver.calls:
        signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
        signature = base64.b64encode(hmac.new(secret, signed, hashlib.sha256).digest()).decode()
        assert headers["webhook-signature"] == f"v1,{signature}"
    refused, *events = [json.loads(body)["data"] for _, body in receiver.calls]
    assert refused == events[0]
    assert [(event["threshold"], event["used"]) for event in events] == [(0.8, "84"), (1, "87")]
    metrics = server.admin.get(f"{server.admin_url}/metrics").text
    assert f'budget_alert{{budget="token_budget",tenant="{tenant["name"]}"}} 1.0' in metrics
    seen = server.log + str(server.get("/audit", search=tenant["name"])) + metrics
    viewer = bearer(server.new_key(scopes=["metrics"])["secret"])
    seen += server.admin.get("/tenants", headers=viewer).raise_for_status().text
    assert "url-token" not in seen
    assert tenant["webhook_secret"] not in seen + str(server.get(f"/tenants/{tenant['name']}"))
    server.admin.patch(f"/tenants/{tenant['name']}", json={"token_budget": 1000})
    assert alerts() == []


@pytest.mark.long
def test_the_commands(server):
    def run(*args):
        done = command(*args, "--url", server.admin_url, "--key", ADMIN_KEY)
        assert done.returncode == 0, done.stderr
        return done.stdout

    assert "600.1" in run("models", "price", "default", "--input", "0.15", "--output", "600.1")
    run("tenants", "create", "by/hand", "--spend-limit", "7.50", "--lead-group", "a")
    changed = json.loads(run("tenants", "update", "by/hand", "--clear", "lead-groups", "--json"))
    assert (changed["spend_limit"], changed["lead_groups"]) == ("7.5", [])
    key = server.new_key(tenant="by/hand")
    server.generate(key, 10, 10)
    assert "0.0060025 USD" in run("statement", "--tenant", "by/hand")
    assert ",0.0060025,USD," in run("statement", "--tenant", "by/hand", "--csv")
    assert "0.0060025" in run("tenants", "list", "--search", "hand")
    run("keys", "revoke", key["name"])
    run("tenants", "delete", "by/hand")
    run("models", "price", "default", "--clear")
    assert server.get("/models/default")["prices"] is None
