"""Keys through the admin API: secrets, changes, revocation, and each route's scope."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import httpx
import pytest

from tests.support.server import bearer, endless_body, read_to_end, send_and_hold, wait_for


def soon(seconds):
    return (datetime.now(UTC) + timedelta(seconds=seconds)).isoformat()


def test_a_secret_is_shown_once_and_stored_nowhere(server):
    key = server.new_key()
    assert (key["scopes"], key["tenant"], key["last_used_at"]) == (["inference"], key["id"], None)
    assert key["secret"].startswith(key["prefix"])
    assert server.generate(key).status_code == 200
    shown = server.get(f"/keys/{key['id']}")
    assert datetime.fromisoformat(shown["last_used_at"]) >= datetime.fromisoformat(
        shown["created_at"]
    )
    everything = [shown, *map(server.get, ["/keys", "/audit", "/usage", "/status"]), server.log]
    everything += [server.http.get("/server_info").text]
    everything += [path.read_bytes() for path in server.data.rglob("*") if path.is_file()]
    for secret in key["secret"], "test-key", "test-admin-key", "pg-s3cret":
        assert secret not in str(everything)


def test_a_patch_changes_only_what_it_names_and_holds_at_once(server):
    key = server.new_key(models=["other"], max_concurrent=4, weight=2)
    assert server.generate(key).status_code == 403
    assert server.http.get("/v1/models", headers=bearer(key["secret"])).json()["data"] == []
    changed = server.admin.patch(
        f"/keys/{key['id']}", json={"models": ["tiny"], "max_concurrent": None}
    ).json()
    assert (changed["models"], changed["max_concurrent"], changed["weight"]) == (["tiny"], None, 2)
    assert server.generate(key).status_code == 200


def test_a_revoked_key_fails_at_once_and_its_requests_end(server):
    key, bystander = server.new_key(), server.new_key()
    with send_and_hold(server, endless_body(), bystander["secret"]):
        stream = send_and_hold(server, endless_body(stream=True), key["secret"])
        unstreamed = send_and_hold(server, endless_body(stream=False), key["secret"])
        server.await_running(3)
        assert server.admin.delete(f"/keys/{key['id']}").status_code == 204
        assert server.generate(key).status_code == 401
        assert read_to_end(unstreamed).startswith("HTTP/1.1 401")
        assert "revoked" in read_to_end(stream)[-300:]
        server.await_running(1)
    wait_for(lambda: server.usage(key)["aborted_requests"] == 2)  # Once the engine has answered.
    assert server.admin.get(f"/keys/{key['id']}").status_code == 404
    assert server.new_key(name=key["name"])["tenant"] != key["tenant"]


def test_rotation_and_expiry(server):
    first = server.new_key(token_budget=1000)

    def rotate(**body):
        return server.admin.post(f"/keys/{first['id']}/rotate", json=body or None).json()

    second = rotate(grace_seconds=600)
    assert [server.generate(key).status_code for key in (first, second)] == [200, 200]
    retried = rotate(grace_seconds=600)
    assert [server.generate(key).status_code for key in (first, second, retried)] == [200, 200, 200]
    third = rotate()
    assert [server.generate(key).status_code for key in (first, retried, third)] == [401, 401, 200]
    assert (third["id"], third["budget_used"]) == (first["id"], 40)
    fourth = rotate(grace_seconds=0.5)
    expiring = server.new_key(expires_at=soon(2))
    wait_for(
        lambda: server.generate(third).status_code == server.generate(expiring).status_code == 401,
        10,
    )
    assert server.generate(fourth).status_code == 200


def test_the_last_admin_key_cannot_be_removed_in_any_way(server):
    (last,) = server.get("/keys", name="admin-api-key")["data"]
    path = f"/keys/{last['id']}"
    temporary = server.new_key(scopes=["admin"], expires_at=soon(600))
    assert last["prefix"] == ""
    assert server.admin.delete(path).status_code == 409
    for change in {"scopes": ["metrics"]}, {"expires_at": soon(5)}:
        assert server.admin.patch(path, json=change).status_code == 409
    assert server.admin.post(f"{path}/rotate").status_code == 409
    (given,) = server.get("/keys", name="api-key")["data"]
    assert server.admin.patch(f"/keys/{given['id']}", json={"scopes": ["admin"]}).status_code == 409
    assert server.get(path) == last
    assert server.admin.delete(f"/keys/{temporary['id']}").status_code == 204


def test_only_one_of_many_concurrent_creates_gets_a_name(server):
    with ThreadPoolExecutor(6) as pool:
        replies = list(
            pool.map(lambda _: server.admin.post("/keys", json={"name": "race"}), range(6))
        )
    assert sorted(reply.status_code for reply in replies) == [201] + [409] * 5


def test_lists_page_newest_first_and_search_takes_text_as_text(server):
    names = [f"page_{i}%' OR 1=1 東京" for i in range(5)]
    for name in names:
        server.new_key(name=name)
    seen = []
    query = {"search": "%' or 1=1", "limit": 2}
    while True:
        page = server.get("/keys", **query)
        seen += [key["name"] for key in page["data"]]
        if not page["next_cursor"]:
            break
        query["cursor"] = page["next_cursor"]
        server.new_key(name=f"newer {time.time_ns()}%' OR 1=1")
    assert seen == names[::-1]


BAD_FIELDS = {
    "name": [None, "", " ", "a\nb", "a\0", "x" * 257, 5],
    "scopes": [[], ["root"], "admin", None],
    "tenant": ["\x1b[2J"],
    "models": ["tiny", [""]],
    "expires_at": ["2001-01-01T00:00:00Z", "soon", "9999-12-31T23:59:59-23:00"],
    "requests_per_minute": [0, -1, 1.5, True, 2**70],
    "token_budget": [-1],
    "budget_period": ["fortnight", []],
    "weight": [0, float("nan"), None],
    "max_concurent": [1],
}


def test_bad_input_gets_the_standard_error_body_and_changes_nothing(server):
    key = server.new_key()
    before = server.get("/keys", limit=1000)
    for field, values in BAD_FIELDS.items():
        for value in values:
            for method, path in ("POST", "/keys"), ("PATCH", f"/keys/{key['id']}"):
                response = server.admin.request(
                    method, path, content=json.dumps({"name": "n", field: value})
                )
                assert response.status_code == 400, (method, field, value)
                assert response.json().keys() == {"error"}
                assert response.json()["error"].keys() == {"message", "type", "param", "code"}
                assert response.json()["error"]["param"].startswith(field)
    for path in (
        "/keys?limit=0",
        "/keys?cursor=x",
        "/usage?key=x",
        "/usage?group_by=minute&since=2020-01-01",
        "/keys?search=%00",
        "/keys/%00",
        "/audit?since=never",
    ):
        assert server.admin.get(path).status_code == 400
    assert server.get("/keys", cursor=3_000_000_000)["data"]
    assert server.admin.delete("/keys/a%00b").status_code == 400
    assert server.get("/audit", action="key.revoke")["data"][0]["outcome"] == "refused"
    assert server.get("/keys", limit=1000) == before


PUBLIC = {"/health", "/health_generate", "/ready", "/liveness", "/ping"}
SCOPES = {
    "inference": "/generate /v1/ /model_info /get_model_info /encode /classify "
    "/rerank /v2/rerank /score /version "
    "/open_session /close_session "
    "/tokenize /detokenize /parse_function_call /separate_reasoning /vertex_generate /invocations "
    "/server_info /get_server_info /abort_request /get_weight_version /get_load "
    "/admin/v1/me /admin/v1/chat/",
    "weights": "/flush_cache /admin/v1/cache-flushes /abort_request /admin/v1/weight- "
    "/update_weight /clear_hicache_storage_backend /hicache/ "
    "/init_weights /destroy_weights /begin_weight /end_weight /get_weight /weights_checker /pause_ "
    "/continue_ /hold_ /release_ /resume_ /v1/loads /get_load /model_info /get_model_info "
    "/version /server_info /get_server_info /admin/v1/me /admin/v1/generation /admin/v1/requests/",
    "metrics": "/admin/v1/alerts /admin/v1/statements/ "
    "/admin/v1/status /admin/v1/usage /admin/v1/nodes /metrics /v1/loads /get_load "
    "/admin/v1/me /admin/v1/latency /admin/v1/requests$ /admin/v1/batches$",
    "adapters": "/admin/v1/me /admin/v1/adapters /load_lora_adapter /unload_lora_adapter "
    "/v1/load_lora_adapter /v1/unload_lora_adapter",
}


@pytest.mark.parametrize("port", ["url", "admin_url"])
def test_every_route_wants_a_key_with_its_scope(server, port):
    keys = {scope: server.new_key(scopes=[scope])["secret"] for scope in SCOPES}
    public = PUBLIC | ({"/metrics"} if port == "url" else {"/auth/provider"})
    with httpx.Client(base_url=getattr(server, port)) as http:
        for path, methods in http.get("/openapi.json").json()["paths"].items():
            for method in methods:
                for headers in (
                    {},
                    bearer("wrong"),
                    {"X-API-Key": "test-ke"},
                    {"X-Relayed-Key-Id": "anonymous"},
                ):
                    status = http.request(method, path, headers=headers, content=b"{").status_code
                    assert status == (200 if path in public else 401), (method, path)
                for scope, secret in keys.items():
                    status = http.request(
                        method, path, headers=bearer(secret), content=b"{"
                    ).status_code
                    allowed = path in public or f"{path}$".startswith(tuple(SCOPES[scope].split()))
                    allowed |= path.startswith("/v1/me/")
                    reads_tenants = path.startswith("/admin/v1/tenants") and method == "get"
                    allowed |= reads_tenants and scope == "metrics"
                    lists_models = path.startswith(("/admin/v1/models", "/admin/v1/devices"))
                    allowed |= lists_models and method == "get" and scope != "inference"
                    if allowed and (scope in ("adapters", "admin") or "lora_adapter" not in path):
                        assert status not in (401, 403), (scope, method, path)
                    else:
                        assert status == 403, (scope, method, path)
