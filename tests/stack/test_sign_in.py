"""Sign-in through a real OpenID Connect provider: the flow, its refusals, sessions and roles."""

import time
import uuid
from datetime import datetime
from types import SimpleNamespace

import httpx
import pytest

from tests.support.oidc import (
    ADMIN_GROUP,
    CLIENT_ID,
    CLIENT_SECRET,
    SESSION_COOKIE,
    Provider,
    authorize,
    error_of,
    new_client,
    sign_in,
    sign_in_page,
    signed_in,
)
from tests.support.server import Server, bearer, wait_for

pytestmark = pytest.mark.stack
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "ignore_eos": True}


@pytest.fixture(scope="module")
def provider():
    with Provider() as provider:
        yield provider


@pytest.fixture(scope="module")
def shared_server(endless, provider, tmp_path_factory):
    with Server(endless, tmp_path_factory.mktemp("sign-in"), *provider.flags) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    assert "Traceback" not in shared_server.log


@pytest.fixture
def client(server):
    with new_client(server) as client:
        yield client


def new_team(server, **fields):
    name = uuid.uuid4().hex
    team = SimpleNamespace(name=name, leads=f"{name}-leads", members=f"{name}-members")
    groups = {"lead_groups": [team.leads], "member_groups": [team.members]}
    server.create("/tenants", name=name, **groups, **fields)
    return team


def new_account(provider, *groups, **claims):
    login = uuid.uuid4().hex
    provider.set_account(login, groups, **claims)
    return login


@pytest.fixture
def team(server):
    return new_team(server)


@pytest.fixture
def member(provider, team):
    return new_account(provider, team.members)


def me(client):
    return client.get("/me").raise_for_status().json()


def new_key(client):
    return client.post("/keys", json={"name": uuid.uuid4().hex}).raise_for_status().json()


def switch(client, tenant):
    caller = client.post("/session", json={"tenant": tenant}).raise_for_status().json()
    client.headers["X-CSRF-Token"] = caller["csrf_token"]
    return caller


def begin(client, server, **options):
    return client.get(f"{server.admin_url}/auth/login", **options).headers["location"]


def status_with_cookie(server, secret):
    cookie = {"Cookie": f"{SESSION_COOKIE}={secret}"}
    return server.http.send(
        httpx.Request("GET", f"{server.admin_url}/admin/v1/me", headers=cookie)
    ).status_code


def test_groups_give_the_role_and_a_session_keeps_its_id(server, provider, team):
    answer = httpx.get(f"{server.admin_url}/auth/provider").json()
    assert answer == {"enabled": True, "has_session": False}
    for groups, scopes, roles in (
        ([team.members, "other"], ["inference", "member"], ["member"]),
        ([team.leads, team.members], ["inference", "tenant"], ["lead"]),
        ([ADMIN_GROUP], ["admin"], []),
    ):
        login = new_account(provider, *groups)
        with signed_in(server, login) as first, signed_in(server, login) as second:
            caller = me(first)
            assert (caller["scopes"], caller["id"]) == (scopes, me(second)["id"])
            assert caller["name"] == caller["person"]["name"] == f"{login}@example.com"
            assert caller["memberships"] == [{"tenant": team.name, "role": r} for r in roles]
            assert first.get("/status").status_code == (403 if roles else 200)
            assert first.get("/people").status_code == (403 if roles == ["member"] else 200)
        assert server.get("/keys", search=login)["data"] == []
    assert [server.get("/me")[n] for n in ("person", "csrf_token", "memberships")] == [None] * 3


def test_a_browser_signs_in_and_no_script_can_read_its_cookie(server, member):
    from tests.support.browser import chromium  # Playwright is installed only for these tests.

    with chromium() as browser:
        page = browser.new_page()
        # The provider is at 127.0.0.1, which makes the return to localhost a cross-site one.
        console = server.admin_url.replace("127.0.0.1", "localhost")
        page.goto(f"{console}/auth/login")
        sign_in_page(page, member)
        assert page.url.partition("#")[0] == f"{console}/"
        caller = page.evaluate("fetch('admin/v1/me').then((reply) => reply.json())")
        assert caller["name"] == f"{member}@example.com"
        assert page.evaluate("document.cookie") == ""
        (cookie,) = page.context.cookies(console)
        assert (cookie["name"], cookie["sameSite"]) == (SESSION_COOKIE, "Strict")


def test_the_request_has_pkce_and_cookies_are_secure_behind_https(server, client, member):
    https = {"X-Forwarded-Proto": "https"}
    started = client.get(f"{server.admin_url}/auth/login", headers=https)
    url = httpx.URL(started.headers["location"])
    assert (url.params["response_type"], url.params["code_challenge_method"]) == ("code", "S256")
    assert url.params["scope"] == "openid email profile groups"
    callback = authorize(client, url, member)
    assert callback.startswith("https://")
    cookie = {"Cookie": started.headers["set-cookie"].partition(";")[0]}
    finished = client.get(callback.replace("https", "http", 1), headers=https | cookie)
    assert error_of(finished) is None
    for line in started.headers["set-cookie"], *finished.headers.get_list("set-cookie"):
        assert "; Secure" in line and "; HttpOnly" in line


@pytest.mark.parametrize(
    ("faults", "code", "cause"),
    [
        ({"claims": {"iss": "https://other.invalid"}}, "invalid_response", "iss"),
        ({"claims": {"aud": "another-client"}}, "invalid_response", "aud"),
        ({"claims": {"aud": [CLIENT_ID, "b"], "azp": "b"}}, "invalid_response", "azp"),
        ({"claims": {"nonce": "another"}}, "invalid_response", "nonce"),
        ({"claims": {"nonce": None}}, "invalid_response", "nonce"),
        ({"claims": {"exp": 1_000_000_000}}, "expired", "ExpiredToken"),
        ({"claims": {"exp": None}}, "invalid_response", "exp"),
        ({"signature": "unpublished"}, "invalid_response", "BadSignature"),
        ({"signature": "none"}, "invalid_response", "UnsupportedAlgorithm"),
        ({"signature": "HS256"}, "invalid_response", "UnsupportedAlgorithm"),
        ({"userinfo": {"sub": "another"}}, "invalid_response", "another subject"),
        ({"userinfo": {"groups": {"a": 1}}}, "invalid_response", "not a list"),
        ({"discovery": {"issuer": "https://other.invalid"}}, "invalid_response", "--oidc-issuer"),
        ({"discovery": {"jwks_uri": None}}, "invalid_response", "jwks_uri"),
    ],
)
def test_a_wrong_answer_starts_no_session(server, provider, client, member, faults, code, cause):
    advertised = {"id_token_signing_alg_values_supported": ["RS256", "HS256", "none"]}
    with provider.altering(**{"discovery": advertised} | faults):
        assert sign_in(client, server.admin_url, member) == code
    assert client.get("/me").status_code == 401
    assert cause in server.log.rpartition("A sign-in failed")[2].partition("\n")[0]


def test_a_callback_works_once_and_only_in_its_own_browser(server, client, member):
    callback = authorize(client, begin(client, server), member)
    attempt = client.cookies["appliance_sign_in"]
    with new_client(server) as other:
        assert error_of(other.get(callback)) == "expired"
        begin(other, server)
        assert error_of(other.get(callback)) == "invalid_response"
        # With this browser's own state, the code still lacks its PKCE verifier.
        own_state = httpx.URL(begin(other, server)).params["state"]
        with new_client(server) as third:
            stolen = httpx.URL(authorize(third, begin(third, server), member))
        assert error_of(other.get(stolen.copy_set_param("state", own_state))) == "expired"
        assert other.get("/me").status_code == 401
    for state in "wrong", "", "é":
        wrong = httpx.URL(callback).copy_set_param("state", state)
        assert error_of(client.get(wrong)) == "invalid_response"
    assert error_of(client.get(callback)) is None
    assert error_of(client.get(callback)) == "expired"
    replayed = client.get(callback, headers={"Cookie": f"appliance_sign_in={attempt}"})
    assert error_of(replayed) == "expired"
    assert SESSION_COOKIE not in replayed.cookies


def test_a_rotated_signing_key_is_used_at_once(server, provider, client, member):
    for _ in range(2):
        assert sign_in(client, server.admin_url, member) is None
        provider.rotate_key()


def test_names_and_groups_come_from_the_token_and_else_from_userinfo(server, provider, team):
    login = new_account(provider, team.members, email=None, preferred_username="ann")
    with provider.altering(claims={"groups": team.leads}), signed_in(server, login) as ann:
        assert (me(ann)["name"], me(ann)["scopes"]) == ("ann", ["inference", "tenant"])
    provider.set_account(login, [team.members], email="two\nlines")
    with signed_in(server, login) as ann:
        assert (me(ann)["name"], me(ann)["scopes"]) == (login, ["inference", "member"])


def test_groups_that_a_provider_leaves_out_for_their_number_end_no_key(
    server, provider, client, member
):
    sign_in(client, server.admin_url, member)
    key = new_key(client)
    provider.set_account(member, None)
    with provider.altering(claims={"_claim_names": {"groups": "src1"}}):
        assert sign_in(client, server.admin_url, member) == "invalid_response"
    assert server.generate(key).status_code == 200


def test_strangers_are_refused_and_audited(server, provider, client):
    assert sign_in(client, server.admin_url, "nobody") == "denied"
    login = new_account(provider, "sales")
    assert sign_in(client, server.admin_url, login) == "no_group"
    assert client.get("/me").status_code == 401
    (entry,) = server.get("/audit", search=login)["data"]
    assert (entry["action"], entry["outcome"]) == ("session.sign_in", "refused")
    assert (entry["actor_name"], "sales" in entry["detail"]) == (f"{login}@example.com", True)
    assert server.get("/people", search=login)["data"] == []


def test_a_dead_provider_stops_only_new_sign_ins(server, provider, client, member):
    with signed_in(server, member) as session:
        callback = authorize(client, begin(client, server), member)
        with provider.down():
            assert error_of(client.get(callback)) == "provider_unreachable"
            assert sign_in(client, server.admin_url, member) == "provider_unreachable"
            assert server.generate(new_key(session)).status_code == 200
            assert server.get("/me")["scopes"] == ["admin"]
    assert sign_in(client, server.admin_url, member) is None


def test_a_change_needs_the_sessions_own_csrf_token(server, member):
    with signed_in(server, member) as session, signed_in(server, member) as other:
        del session.headers["X-CSRF-Token"]
        calls = "POST /keys", "DELETE /session", "POST /session", "POST /chat/completions"
        for token in None, b"", "é".encode(), other.headers["X-CSRF-Token"]:
            headers = {} if token is None else {"X-CSRF-Token": token}
            for call in calls:
                reply = session.request(*call.split(), json={"name": "a"}, headers=headers)
                assert (reply.status_code, reply.json()["error"]["code"]) == (
                    403,
                    "invalid_csrf_token",
                )
        assert session.get("/keys").json()["data"] == []


def test_a_sessions_secret_works_only_as_the_admin_ports_cookie(server, client, member):
    sign_in(client, server.admin_url, member)
    secret, key = client.cookies[SESSION_COOKIE], new_key(client)
    data_port = f"{server.url}/v1/models"
    assert client.get(data_port).status_code == 401  # A browser sends it to every port.
    for url in data_port, "/me":
        for headers in bearer(secret), {"X-API-Key": secret}, bearer("wrong"):
            assert client.get(url, headers=headers).status_code == 401
    for token in "", " ", "0" * 32:
        headers = {"X-Relayed-Session": f"{token} {secret}".strip()}
        assert client.get(data_port, headers=headers).status_code == 401
    assert client.get("/me", headers=bearer(key["secret"])).json()["id"] == key["id"]
    assert [status_with_cookie(server, s) for s in (secret, key["secret"])] == [200, 401]
    everything = [server.log, server.http.get("/server_info").text, server.get("/audit")]
    everything += [path.read_bytes() for path in server.data.rglob("*") if path.is_file()]
    assert secret not in str(everything) and CLIENT_SECRET not in str(everything)


def test_the_playground_is_live_traffic_within_the_tenants_limits(server, provider):
    team = new_team(server, requests_per_minute=2)  # Offline traffic has no such limit.
    with signed_in(server, new_account(provider, team.members)) as session:
        replies = [session.post("/chat/completions", json=CHAT) for _ in range(3)]
        assert [reply.status_code for reply in replies] == [200, 200, 429]
        caller = me(session)
    assert server.usage(caller)["completion_tokens"] == 6
    refusal = server.get("/audit", actor=caller["person"]["id"])["data"][0]
    assert (refusal["outcome"], refusal["tenant"]) == ("refused", team.name)


def test_signing_out_ends_that_secret_alone_and_is_audited(server, team, member):
    with signed_in(server, member) as session, signed_in(server, member) as other:
        secret, person = session.cookies[SESSION_COOKIE], me(session)["person"]
        new_key(session)
        assert session.delete("/session").status_code == 204
        assert SESSION_COOKIE not in session.cookies
        assert (status_with_cookie(server, secret), other.get("/me").status_code) == (401, 200)
    entries = server.get("/audit", actor=person["id"])["data"]
    actions = ["session.sign_out", "key.create", "session.sign_in", "session.sign_in"]
    assert [entry["action"] for entry in entries] == actions
    assert {(e["actor_name"], e["tenant"]) for e in entries} == {(person["name"], team.name)}
    assert server.admin.delete("/session").status_code == 404


def test_the_eleventh_browser_signs_the_first_out(server, client, member):
    secrets = []
    for _ in range(11):
        sign_in(client, server.admin_url, member)
        secrets.append(client.cookies[SESSION_COOKIE])
    assert [status_with_cookie(server, secret) for secret in secrets] == [401] + [200] * 10


def test_a_switch_goes_to_ones_own_tenants_and_adds_no_time(server, provider, client, team):
    led, foreign = new_team(server), new_team(server)
    sign_in(client, server.admin_url, new_account(provider, team.members, led.leads))
    assert me(client)["tenant"] == led.name
    for tenant in foreign.name, "unknown", None:
        assert client.post("/session", json={"tenant": tenant}).status_code == 403
    secret = client.cookies[SESSION_COOKIE]
    time.sleep(1)
    reply = client.post("/session", json={"tenant": team.name})
    assert reply.json() == me(client)
    assert (me(client)["tenant"], me(client)["scopes"]) == (team.name, ["inference", "member"])
    assert int(reply.headers["set-cookie"].split("Max-Age=")[1].partition(";")[0]) < 3600
    assert status_with_cookie(server, secret) == 401


def test_a_sign_in_renews_keys_and_ends_those_of_teams_that_were_left(
    server, provider, client, team
):
    left = new_team(server)
    login = new_account(provider, team.members, left.members)
    with signed_in(server, login) as old:
        switch(old, team.name)
        kept = new_key(old)
        switch(old, left.name)
        lost = new_key(old)
        lapses_at = datetime.fromisoformat(kept["lapses_at"])
        assert lapses_at.timestamp() == pytest.approx(time.time() + 30 * 86400, abs=600)
        provider.set_account(login, [team.members])
        assert sign_in(client, server.admin_url, login) is None
        assert old.get("/me").status_code == 401
    assert [server.generate(key).status_code for key in (kept, lost)] == [200, 401]
    assert datetime.fromisoformat(server.get(f"/keys/{kept['id']}")["lapses_at"]) > lapses_at
    assert server.get("/audit", target=lost["id"])["data"][0]["tenant"] == left.name

    first_id = me(client)["id"]
    provider.set_account(login, [])
    assert sign_in(client, server.admin_url, login) == "no_group"
    assert [client.get("/me").status_code, server.generate(kept).status_code] == [401, 401]
    secret = client.cookies[SESSION_COOKIE]
    provider.set_account(login, [team.members])
    assert sign_in(client, server.admin_url, login) is None
    assert me(client)["id"] == first_id
    assert [status_with_cookie(server, secret), server.generate(kept).status_code] == [401, 401]


def test_a_lost_role_ends_its_sessions_at_the_next_sign_in(server, provider, client, team):
    for group in ADMIN_GROUP, team.leads:
        login = new_account(provider, group, team.members)
        with signed_in(server, login) as before:
            provider.set_account(login, [team.members])
            sign_in(client, server.admin_url, login)
            assert before.get("/me").status_code == 401
            assert me(client)["scopes"] == ["inference", "member"]


def test_a_change_of_a_tenants_groups_holds_at_once(server, provider, client, team, member):
    def change(**groups):
        server.admin.patch(f"/tenants/{team.name}", json=groups).raise_for_status()

    sign_in(client, server.admin_url, member)
    key = new_key(client)
    other = server.create("/tenants", name=uuid.uuid4().hex, member_groups=[team.members])["name"]
    assert {each["tenant"] for each in me(client)["memberships"]} == {team.name, other}
    assert server.admin.delete(f"/tenants/{other}").status_code == 204
    change(lead_groups=[team.members])
    assert me(client)["memberships"] == [{"tenant": team.name, "role": "lead"}]
    assert me(client)["scopes"] == ["inference", "tenant"]
    change(lead_groups=[])
    assert [client.get("/me").status_code, server.generate(key).status_code] == [401, 200]
    sign_in(client, server.admin_url, member)
    change(member_groups=["others"])
    assert [client.get("/me").status_code, server.generate(key).status_code] == [401, 401]


def test_a_lead_lists_and_revokes_people_in_their_own_tenant_only(server, provider, client, team):
    other = new_team(server)
    login = new_account(provider, team.members, other.members)
    sign_in(client, server.admin_url, login)
    person = switch(client, other.name)["person"]["id"]
    elsewhere = new_key(client)
    switch(client, team.name)
    keys = [new_key(client), new_key(client)]
    with (
        signed_in(server, new_account(provider, team.leads)) as lead,
        signed_in(server, new_account(provider, other.members)) as outsider,
        signed_in(server, new_account(provider, ADMIN_GROUP, team.members)) as admin,
    ):
        assert switch(admin, team.name)["scopes"] == ["admin"]
        listed = {each["id"]: each["num_keys"] for each in lead.get("/people").json()["data"]}
        assert listed == {person: 2, me(lead)["person"]["id"]: 0}
        assert [p["num_keys"] for p in server.get("/people", search=login.upper())["data"]] == [3]
        for unreached in me(outsider)["person"]["id"], me(admin)["person"]["id"], "person_0":
            assert lead.delete(f"/people/{unreached}/keys").status_code == 404
        for method, path in ("GET", "/people"), ("DELETE", f"/people/{person}/keys"):
            assert lead.request(method, path, params={"tenant": other.name}).status_code == 403
        assert lead.delete(f"/people/{person}/keys").status_code == 204
        assert client.get("/me").status_code == 401
        assert [server.generate(k).status_code for k in (*keys, elsewhere)] == [401, 401, 200]
        assert switch(admin, None)["tenant"] != team.name
        assert admin.delete(f"/people/{person}/keys").status_code == 204
    assert server.generate(elsewhere).status_code == 401


def test_a_refusal_of_a_persons_own_key_names_them(server, client, member):
    sign_in(client, server.admin_url, member)
    key = client.post("/keys", json={"name": "laptop", "token_budget": 1}).json()
    assert server.generate(key).status_code == 429
    (entry,) = wait_for(lambda: server.get("/audit", actor=key["id"])["data"])
    assert entry["actor_name"] == f"laptop ({member}@example.com)"


def test_malformed_calls_to_the_public_routes_get_a_code(server, client):
    url = f"{server.admin_url}/auth/callback"
    for query in {}, {"code": "\0"}, {"error": "a\nb\0", "error_description": "x" * 5000}:
        state = httpx.URL(begin(client, server)).params["state"]
        assert error_of(client.get(url, params=query | {"state": state})) is not None
    for cookie in "", "1.a", f"1000000000.{'a' * 43}":
        reply = client.get(url, headers={"Cookie": f"appliance_sign_in={cookie}", "Host": "["})
        assert error_of(reply) == "expired"
    assert "\0" not in server.log
