"""Flushes and filters know a tenant by the name that people see."""

import json
import uuid

import pytest

from tests.support.server import bearer, command

PROMPT = list(range(10, 70))


@pytest.fixture
def name():
    return f"my-app-{uuid.uuid4().hex[:8]}"


def cached(server, key):
    return server.generate(key, PROMPT).json()["meta_info"]["cached_tokens"]


def flush(server, tenant):
    return server.admin.post("/cache-flushes", json={"tenant": tenant})


def test_a_keys_own_tenant_is_flushed_by_the_keys_name(server, name):
    key, other = server.new_key(name=name), server.new_key()
    admin = bearer(server.admin_key)
    body = {"tenant": name}
    flags = "--url", server.admin_url, "--key", server.admin_key
    ways = (
        lambda: flush(server, name).raise_for_status(),
        lambda: flush(server, key["id"]).raise_for_status(),
        lambda: server.http.get("/flush_cache", params=body, headers=admin).raise_for_status(),
        lambda: server.http.post("/flush_cache", json=body, headers=admin).raise_for_status(),
        lambda: command("cache", "flush", "--tenant", name, *flags).check_returncode(),
    )
    assert [cached(server, key), cached(server, other)] == [0, 0]
    for way in ways:
        way()
        assert [cached(server, key), cached(server, other)] == [0, 59]
        record = server.get("/cache-flushes")["data"][0]
        assert (record["tenant"], record["tenant_name"]) == (key["id"], name)
        assert record["tokens_freed"] >= 60


def test_a_flush_refuses_a_name_that_does_not_exist(server, name):
    member = server.new_key(name=name, tenant="a team")  # Its name is no tenant's.
    cached(server, member)
    before = server.get("/cache-flushes")
    admin = bearer(server.admin_key)
    for field, value in ("tenant", "a taem"), ("tenant", name), ("adapter", "a taem"):
        for reply in (
            server.admin.post("/cache-flushes", json={field: value}),
            server.http.post("/flush_cache", params={field: value}, headers=admin),
        ):
            assert (reply.status_code, reply.json()["error"]["param"]) == (400, field)
    for query, body in ({"tenant": ""}, None), ({"tenant": "a team"}, {"tenant": "anonymous"}):
        reply = server.http.post("/flush_cache", params=query, json=body, headers=admin)
        assert reply.status_code == 400
    assert (server.get("/cache-flushes"), cached(server, member)) == (before, 59)
    assert flush(server, "anonymous").status_code == 201


def test_filters_know_a_keys_own_tenant_by_the_keys_name(server, name):
    key, other = server.new_key(name=name), server.new_key()
    row = {"custom_id": "a", "body": {"prompt": "hi", "max_tokens": 1}}
    for one in key, other:
        server.generate(one)
        client = server.openai.with_options(api_key=one["secret"])
        file = client.files.create(file=("rows", json.dumps(row).encode()), purpose="batch")
        client.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        )
    for path, field in ("/keys", "id"), ("/usage", "key_id"), ("/batches", "key_id"):
        for tenant in name, key["id"]:
            assert {row[field] for row in server.get(path, tenant=tenant)["data"]} == {key["id"]}
        assert server.get(path, tenant="a taem")["data"] == []


def test_a_new_key_joins_no_private_tenant_by_name_which_is_then_ambiguous(server, name):
    private, member = server.new_key(name=name), server.new_key(tenant=name)
    moved = server.admin.patch(f"/keys/{server.new_key()['id']}", json={"tenant": name}).json()
    assert member["tenant"] == moved["tenant"] == name
    assert [cached(server, private), cached(server, member)] == [0, 0]
    filters = [
        server.admin.get(p, params={"tenant": name}) for p in ("/keys", "/usage", "/batches")
    ]
    for reply in flush(server, name), *filters:
        assert reply.status_code == 409
        assert private["id"] in reply.json()["error"]["message"]
    assert flush(server, private["id"]).status_code == 201
    assert [cached(server, private), cached(server, member)] == [0, 59]
    server.admin.patch(f"/keys/{private['id']}", json={"name": f"{name}-2"})
    assert flush(server, name).status_code == 201
    assert [cached(server, private), cached(server, member)] == [59, 0]


def test_a_tenant_outlasts_its_keys(server, name):
    first, leaver = server.new_key(name=name), server.new_key(tenant=f"{name}-team")
    assert [cached(server, first), cached(server, leaver)] == [0, 0]
    server.admin.delete(f"/keys/{first['id']}")
    server.admin.patch(f"/keys/{leaver['id']}", json={"tenant": None})
    for tenant in name, f"{name}-team":
        assert flush(server, tenant).json()["tokens_freed"] >= 60
        assert server.get("/usage", tenant=tenant)["data"][0]["requests"] == 1
    second = server.new_key(name=name)
    assert flush(server, name).json()["tenant"] == second["id"]
    assert server.admin.get("/usage", params={"tenant": name}).status_code == 409
