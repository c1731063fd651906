"""What a team's lead can see and change, and what any key can read of itself."""

import re
import uuid
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx
import pytest

from tests.support.server import bearer, wait_for

# A new route that takes the `tenant` scope fails the walk until it is here, and so is tried below.
LEADS_ROUTES = {
    "get": "/me /me/limits /me/usage /keys /keys/{key_id} /tenants /tenants/{name} /usage "
    "/statements/{month} /audit /alerts /people",
    "post": "/keys /keys/{key_id}/rotate /session",
    "patch": "/keys/{key_id}",
    "delete": "/keys/{key_id} /session /people/{person_id}/keys",
}


@pytest.fixture
def team(server):
    limits = {"requests_per_minute": 100, "token_budget": 1000, "budget_period": "day"}
    hook = {"webhook_url": "http://hook.invalid/url-token", "alert_at": []}
    name = server.create("/tenants", name=uuid.uuid4().hex, models=["tiny"], **limits, **hook)[
        "name"
    ]
    key = server.new_key(tenant=name, scopes=["tenant"])
    with httpx.Client(base_url=server.admin.base_url, headers=bearer(key["secret"])) as lead:
        yield SimpleNamespace(name=name, key=key, lead=lead)


def test_no_route_shows_or_changes_anything_of_another_tenant(server, team):
    mark = f"secret{uuid.uuid4().hex}"
    other = server.create("/tenants", name=f"{mark}-team", token_budget=10)
    theirs = server.new_key(name=f"{mark}-key", tenant=other["name"])
    body = {"prompt": [7] * 6, "max_tokens": 3, "ignore_eos": True, "user": f"{mark}-user"}
    for status in 200, 429:
        reply = server.http.post("/v1/completions", json=body, headers=bearer(theirs["secret"]))
        assert reply.status_code == status
    moved = server.new_key(tenant=other["name"])
    server.admin.patch(f"/keys/{moved['id']}", json={"tenant": team.name})
    server.generate(moved)
    wait_for(lambda: server.get("/alerts", tenant=other["name"])["data"])
    before = server.get(f"/keys/{theirs['id']}"), server.get(f"/tenants/{other['name']}")
    values = {"key_id": theirs["id"], "month": f"{datetime.now(UTC):%Y-%m}"}
    queries = {
        "tenant": [other["name"], other["id"], theirs["name"]],
        "key_id": [theirs["id"]],
        "actor": [theirs["id"]],
        "target": [theirs["id"], other["name"]],
        "name": [theirs["name"]],
        "search": [mark],
        "user": [f"{mark}-user"],
        "group_by": ["tenant,key_id,user", "tenant"],
        "format": ["csv"],
    }
    document = httpx.get(f"{server.admin_url}/openapi.json").json()
    for template, operations in document["paths"].items():
        path = re.sub(r"{(\w+)}", lambda name: values.get(name[1], other["name"]), template)
        for method, operation in operations.items():
            is_leads = template.removeprefix("/admin/v1") in LEADS_ROUTES.get(method, "").split()
            assert is_leads == ("tenant" in operation["x-scopes"]), (method, template)
            if not operation["x-scopes"]:
                continue
            names = [
                each["name"] for each in operation.get("parameters", ()) if each["in"] == "query"
            ]
            tries = [{}, *({name: value} for name in names for value in queries.get(name, ()))]
            body = {"name": "mine", "tenant": other["name"]} if template.endswith("keys") else {}
            for query in tries:
                reply = team.lead.request(method, server.admin_url + path, params=query, json=body)
                if not is_leads or method != "get":
                    assert reply.status_code in ((403, 404) if is_leads else (403,)), (method, path)
                elif reply.is_success and template != "/admin/v1/audit":
                    assert not re.search(f"{mark}|{theirs['id']}|url-token", reply.text), (
                        path,
                        query,
                    )
                elif reply.is_success:  # It has the lead's own refused calls, with what they named.
                    others = [row for row in reply.json()["data"] if row["actor"] != team.key["id"]]
                    assert not re.search(f"{mark}|{theirs['id']}|url-token", str(others)), query
                else:
                    assert reply.status_code in (403, 404), (path, query, reply.text)
    assert before == (server.get(f"/keys/{theirs['id']}"), server.get(f"/tenants/{other['name']}"))
    (total,) = team.lead.get("/usage", params={"group_by": "none"}).json()["data"]
    assert total["requests"] == 1
    assert team.lead.post("/keys", json={"name": theirs["name"]}).status_code == 201
    answers = [team.lead.get(f"/tenants/{name}").json() for name in (other["name"], "nobody")]
    assert answers[0] == answers[1]


def test_a_lead_manages_the_teams_inference_keys(server, team):
    lead = team.lead
    key = lead.post("/keys", json={"name": "app", "token_budget": 1000}).json()
    path = f"/keys/{key['id']}"
    assert (key["tenant"], key["scopes"]) == (team.name, ["inference"])
    assert lead.post("/keys", json={"name": "app"}).status_code == 409
    assert lead.patch(path, json={"tenant": None, "name": "site"}).json()["tenant"] == team.name
    rotated = lead.post(f"{path}/rotate", json={"grace_seconds": 60}).json()
    assert rotated["grace_ends_at"] and server.generate(rotated).status_code == 200
    stronger = server.new_key(tenant=team.name, scopes=["inference", "weights"])
    assert [each["id"] for each in lead.get("/keys").json()["data"]] == [key["id"]]
    for other in stronger, team.key:
        assert lead.post(f"/keys/{other['id']}/rotate").status_code == 404
    assert lead.delete(path).status_code == 204
    entries = lead.get("/audit", params={"target": "site"}).json()["data"]
    assert [entry["action"] for entry in entries] == ["key.revoke", "key.rotate", "key.update"]
    assert entries[-1]["detail"] == 'name: "app" → "site"'
    assert lead.get(f"/tenants/{team.name}").json()["budget_used"] == 8


def test_a_lead_raises_nothing_above_the_tenants_limits(server, team):
    key = server.new_key(tenant=team.name, weight=5)
    for fields in (
        {"scopes": ["inference", "admin"]},
        {"scopes": ["tenant"]},
        {"requests_per_minute": 101},
        {"token_budget": 1001, "budget_period": "hour"},
        {"weight": 1.5},
        {"models": ["tiny", "other"]},
    ):
        made = team.lead.post("/keys", json={"name": "new"} | fields)
        changed = team.lead.patch(f"/keys/{key['id']}", json=fields)
        for reply in made, changed:
            assert (reply.status_code, reply.json()["error"]["param"]) == (403, next(iter(fields)))
    monthly = {"token_budget": 5000, "budget_period": "month"}
    assert team.lead.patch(f"/keys/{key['id']}", json=monthly).json()["weight"] == 5
    assert team.lead.patch(f"/keys/{key['id']}", json={"budget_period": "day"}).status_code == 403
    assert server.admin.post("/keys", json={"name": "a", "scopes": ["tenant"]}).status_code == 400
    assert server.admin.post("/keys", json={"name": "a", "scopes": ["member"]}).status_code == 400


def test_any_key_reads_its_own_limits_and_usage(server, team):
    key, other = (server.new_key(tenant=team.name, token_budget=50) for _ in range(2))
    for each in key, other:
        server.generate(each)
    for base in f"{server.url}/v1", f"{server.admin_url}/admin/v1":
        with httpx.Client(base_url=base, headers=bearer(key["secret"])) as own:
            limits = own.get("/me/limits").json()
            assert (limits["key"]["token_budget"], limits["key"]["budget_used"]) == (50, 8)
            assert (limits["tenant"]["token_budget"], limits["tenant"]["budget_used"]) == (1000, 16)
            assert "webhook_url" not in limits["tenant"]
            assert [row["key_id"] for row in own.get("/me/usage").json()["data"]] == [key["id"]]
            assert own.get("/me/usage", params={"key_id": other["id"]}).status_code == 400


def test_a_call_whose_body_comes_after_its_keys_revocation_makes_nothing(server, team):
    def body():
        yield b'{"name": '
        assert team.lead.get("/me").status_code == 200  # By now, the call's key has been checked.
        server.admin.delete(f"/keys/{team.key['id']}")
        yield b'"too late"}'

    assert team.lead.post("/keys", content=body()).status_code == 401
    assert server.get("/keys", name="too late")["data"] == []
