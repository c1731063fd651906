"""Sign-in over time: lapses, restarts with other flags, a provider that hangs, and a fleet."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support.oidc import (
    ADMIN_GROUP,
    SESSION_COOKIE,
    Provider,
    authorize,
    error_of,
    new_client,
    sign_in,
    signed_in,
)
from tests.support.server import Server, wait_for

pytestmark = pytest.mark.long
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}


@pytest.fixture
def provider():
    with Provider() as provider:
        provider.set_account("ann", ["searchers"])
        provider.set_account("root", [ADMIN_GROUP])
        yield provider


def add_team(server):
    server.create("/tenants", name="search", member_groups=["searchers"])


def new_key(client, name="laptop"):
    return client.post("/keys", json={"name": name}).raise_for_status().json()


def cookie_of(client):
    return {"Cookie": f"{SESSION_COOKIE}={client.cookies[SESSION_COOKIE]}"}


def status_of(server, cookie):
    return httpx.get(f"{server.admin_url}/admin/v1/me", headers=cookie).status_code


def test_sessions_expire_and_keys_lapse_until_the_next_sign_in(tiny, provider, tmp_path):
    flags = "--oidc-session-ttl", 4, "--oidc-key-ttl", 6, "--open-inference"
    with Server(tiny, tmp_path, *provider.flags, *flags) as server:
        add_team(server)
        with signed_in(server, "ann") as ann:
            key, cookie = new_key(ann), cookie_of(ann)
        assert (server.generate(key).status_code, status_of(server, cookie)) == (200, 200)
        wait_for(lambda: status_of(server, cookie) == 401, 10)
        wait_for(lambda: server.generate(key).status_code == 401, 10)
        assert "sign-in to the console renews" in server.generate(key).text
        refusal = server.get("/audit", actor=key["id"])["data"][0]
        assert (refusal["actor_name"], refusal["tenant"]) == ("laptop (ann@example.com)", "search")
        with signed_in(server, "ann"):
            assert (server.generate(key).status_code, status_of(server, cookie)) == (200, 401)


def test_a_restart_ends_what_its_flags_no_longer_allow(tiny, provider, tmp_path):
    with Server(tiny, tmp_path, *provider.flags) as server:
        add_team(server)
        with signed_in(server, "ann") as ann, signed_in(server, "root") as root:
            key, cookies = new_key(ann), [cookie_of(ann), cookie_of(root)]
    with (
        provider.down("hang"),
        Server(tiny, tmp_path, *provider.flags, "--oidc-admin-group", "others") as server,
        new_client(server) as client,
        ThreadPoolExecutor() as pool,
    ):
        hanging = pool.submit(sign_in, client, server.admin_url, "ann")
        assert [status_of(server, cookie) for cookie in cookies] == [200, 401]
        assert server.generate(key).status_code == 200
        assert hanging.result() == "provider_unreachable"
    with Provider() as second:
        second.set_account("ann", ["searchers"])  # The same subject, and another person.
        with Server(tiny, tmp_path, *second.flags) as server, signed_in(server, "ann") as ann:
            assert (status_of(server, cookies[0]), server.generate(key).status_code) == (401, 401)
            first_key, key, cookie = key, new_key(ann), cookie_of(ann)
            assert len(server.get("/people", search="ann")["data"]) == 2
    with Server(tiny, tmp_path) as server:
        assert (status_of(server, cookie), server.generate(key).status_code) == (401, 401)
        assert server.get(f"/keys/{key['id']}")["lapses_at"] < key["lapses_at"]
        answer = httpx.get(f"{server.admin_url}/auth/provider").json()
        assert answer == {"enabled": False, "has_session": False}
        assert httpx.get(f"{server.admin_url}/auth/login").status_code == 404
    with Server(tiny, tmp_path, *provider.flags) as server:
        assert server.generate(first_key).status_code == 401
        with signed_in(server, "ann"):
            assert [server.generate(each).status_code for each in (first_key, key)] == [200, 401]


def test_a_fleet_behind_a_proxy_with_a_prefix_shares_sign_ins(tiny, provider, postgres, tmp_path):
    console = "http://127.0.0.1:1/llm"  # The test plays the proxy, and never calls this.
    flags = [*provider.flags, "--console-url", console, "--shared-dir", tmp_path / "shared"]
    flags += ["--database-url", postgres.new_database(), "--tokenizer-worker-num", 2]
    with (
        Server(tiny, tmp_path / "a", *flags) as a,
        Server(tiny, tmp_path / "b", *flags) as b,
        new_client(a) as client,
    ):
        add_team(a)
        started = client.get(f"{a.admin_url}/auth/login")
        callback = authorize(client, started.headers["location"], "ann")
        assert callback.startswith(f"{console}/auth/callback?")
        attempt = {"Cookie": started.headers["set-cookie"].partition(";")[0]}
        finished = client.get(callback.replace(console, b.admin_url), headers=attempt)
        assert error_of(finished) is None
        assert httpx.URL(callback).join(finished.headers["location"]) == f"{console}/"
        assert all("Path=/llm/;" in line for line in finished.headers.get_list("set-cookie"))

        client.headers.update(cookie_of(client))
        caller = client.get("/me").raise_for_status().json()  # On the other one, with no wait.
        client.headers["X-CSRF-Token"] = caller["csrf_token"]
        key = new_key(client)
        assert a.get("/people", tenant="search")["data"][0]["num_keys"] == 1
        postgres.stop()
        try:
            assert client.get("/me").json() == caller
            assert client.post("/chat/completions", json=CHAT).status_code == 200
        finally:
            postgres.start()
        no_groups = {"member_groups": []}
        wait_for(lambda: b.admin.patch("/tenants/search", json=no_groups).status_code == 200)
        wait_for(lambda: client.get("/me").status_code == a.generate(key).status_code == 401)
        assert "Traceback" not in a.log + b.log
