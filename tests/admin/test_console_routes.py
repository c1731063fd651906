"""The calls behind the console: live requests, the chat proxy, pauses, and its files."""

import socket

import httpx
import pytest
from msgspec.json import encode

from tests.support.server import bearer, endless_body, events, read_to_end, send_and_hold, wait_for

CHAT = {"messages": [{"role": "user", "content": "a private word"}], "ignore_eos": True}


def live(server, key):
    return [one for one in server.get("/requests")["data"] if one["key_id"] == key["id"]]


def test_a_live_request_is_listed_and_aborted_and_then_among_the_slowest(server):
    key = server.new_key()
    first, second = (send_and_hold(server, endless_body(9), key["secret"]) for _ in range(2))
    wait_for(lambda: [one["completion_tokens"] > 30 for one in live(server, key)] == [True] * 2)
    one, other = live(server, key)
    assert (one["state"], one["key_name"], one["prompt_tokens"]) == ("running", key["name"], 9)
    assert server.get("/requests", limit=1)["total"] == 2
    assert [server.admin.delete(f"/requests/{one['id']}").status_code] == [204]
    wait_for(lambda: [left["id"] for left in live(server, key)] == [other["id"]])
    assert server.admin.delete(f"/requests/{one['id']}").status_code == 404
    server.admin.delete(f"/requests/{other['id']}")
    assert all('"abort"' in read_to_end(connection) for connection in (first, second))

    slowest = server.get("/requests", state="slowest")["data"]
    assert [r["total_ms"] for r in slowest] == sorted(
        (r["total_ms"] for r in slowest), reverse=True
    )
    (ended,) = [request for request in slowest if request["id"] == one["id"]]
    stages = sum(ended[f"{stage}_ms"] for stage in ("tokenize", "queue", "prefill", "decode"))
    assert (ended["state"], ended["total_ms"]) == ("aborted", pytest.approx(stages, abs=0.1))
    latency = server.get("/latency")
    assert 0 < latency["first_token_ms"]["p50"] < latency["total_ms"]["p95"]
    assert server.get("/audit", search=one["id"].upper())["data"][-1]["outcome"] == "success"


@pytest.mark.parametrize("stream", [True, False])
def test_the_chat_proxy_uses_the_callers_key_and_aborts_at_a_disconnect(server, stream):
    key = server.new_key(requests_per_minute=2)
    url = httpx.URL(server.admin_url)
    body = CHAT | {"stream": stream, "max_tokens": 3}
    reply = server.admin.post("/chat/completions", json=body, headers=bearer(key["secret"]))
    last = events(reply)[-1] if stream else reply.json()
    assert last["choices"][0]["finish_reason"] == "length"
    assert server.usage(key)["completion_tokens"] == 3
    with socket.create_connection((url.host, url.port)) as connection:
        data = encode(body | {"max_tokens": 100_000})
        head = (
            f"POST /admin/v1/chat/completions HTTP/1.1\r\nHost: x\r\nX-API-Key: {key['secret']}\r\n"
        )
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        assert "private" not in str(wait_for(lambda: live(server, key)))
    server.wait_until_idle()
    refused = server.admin.post("/chat/completions", json=body, headers=bearer(key["secret"]))
    assert (refused.status_code, "retry-after" in refused.headers) == (429, True)


def test_a_pause_holds_requests_until_it_is_lifted(server):
    key = server.new_key()
    assert server.admin.post("/generation/pause").json()["paused"]
    with send_and_hold(server, endless_body(), key["secret"]):
        assert wait_for(lambda: live(server, key))[0]["state"] == "queued"
        assert not server.admin.post("/generation/resume").json()["paused"]
        wait_for(lambda: live(server, key)[0]["state"] == "running")
        server.admin.post("/generation/pause")
        assert live(server, key)[0]["state"] == "paused"
        server.admin.post("/generation/resume")
    server.wait_until_idle()


def test_usage_can_put_the_largest_first_and_names_a_key_that_is_its_own_tenant(server):
    many, large = server.new_key(), server.new_key(tenant="large")
    for key, prompt in (many, 5), (many, 5), (large, 90):
        server.generate(key, prompt)
    for order, expected in (
        ("tokens", ["large", many["name"]]),
        ("requests", [many["name"], "large"]),
    ):
        rows = server.get("/usage", group_by="tenant", order=order, limit=1000)["data"]
        assert [
            row["tenant_name"] for row in rows if row["tenant"] in ("large", many["id"])
        ] == expected


def test_the_consoles_files_are_public_under_a_strict_policy_and_lead_nowhere_else(server):
    with httpx.Client(base_url=server.admin_url) as http:
        script = http.get("/console/main.js")
        policy = script.headers["content-security-policy"]
        assert "frame-ancestors 'none'" in policy and "unsafe" not in policy and "*" not in policy
        assert (
            http.get(
                "/console/main.js", headers={"If-None-Match": script.headers["etag"]}
            ).status_code
            == 304
        )
        for path in "/console/..%2Fpages.py", "/console/%2Fetc%2Fhostname", "/console/":
            assert http.get(path).status_code == 404
        preflight = {"Origin": "http://elsewhere.test", "Access-Control-Request-Method": "POST"}
        assert (
            "access-control-allow-origin"
            not in http.options("/admin/v1/keys", headers=preflight).headers
        )
