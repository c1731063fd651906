"""The data that each release stored opens with nothing lost."""

import pytest

from appliance import __version__
from tests.compat.releases import FLAGS, RELEASES, unpack
from tests.support.server import Server, bearer, wait_for
from tests.support.weights import probe

VOLATILE = {"residency", "last_used_at"}  # Not stored, or changed by reading.


def assert_holds(found, written):
    """A later release may answer with more fields."""
    if isinstance(written, dict):
        for name in written.keys() - VOLATILE:
            assert_holds(found[name], written[name])
    elif isinstance(written, list):
        for pair in zip(found, written, strict=True):
            assert_holds(*pair)
    else:
        assert found == written


def assert_answers(server, written, **more):
    label, tokens, logprobs = written
    assert probe(server, **more) == (label, tokens, pytest.approx(logprobs, abs=1e-4))


def assert_all_is_the_default_models(server, written):
    versions = written["admin"]["/weight-versions"]
    (active,) = [version["version"] for version in versions["data"] if version["active"]]
    models = server.get("/models")["data"]
    (model,) = [each for each in models if f"/models/{each['name']}" not in written["admin"]]
    assert (model["name"], model["is_default"], model["weight_version"]) == ("tiny", True, active)
    assert server.get("/adapters/style")["model"] == "tiny"
    for name in "default", "tiny":
        assert_holds(server.get("/weight-versions", model=name), versions)
    (usage,) = server.get("/usage", key_id=written["keys"]["counted"]["id"], model="tiny")["data"]
    assert (usage["model"], usage["requests"]) == ("tiny", 3)
    assert_answers(server, written["probes"]["style 2"], model="default:style")


def assert_tenants_have_their_usage(server):
    by_key = server.get("/usage", group_by="tenant,key_id")["data"]
    tenants = server.get("/tenants")["data"]
    named = {key["tenant"] for key in server.get("/keys")["data"] if key["tenant"] != key["id"]}
    assert named and named <= {tenant["name"] for tenant in tenants}
    for tenant in tenants:
        rows = [row for row in by_key if row["tenant"] == tenant["name"]]
        used = sum(row["prompt_tokens"] + row["completion_tokens"] for row in rows)
        assert tenant["budget_used"] == used
    assert any(tenant["budget_used"] for tenant in tenants)


def test_this_release_has_its_fixtures():
    assert (RELEASES / __version__).is_dir(), "run: python -m tests.compat.write_release"


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("postgres", marks=pytest.mark.stack)])
@pytest.mark.parametrize("release", sorted(path.name for path in RELEASES.iterdir()))
def test_a_releases_data_opens(release, kind, tmp_path, request):
    home = tmp_path / "home"
    stored = RELEASES / release / kind
    url = request.getfixturevalue("postgres").new_database() if kind == "postgres" else None
    written = unpack(stored, home, url)
    keys = written["keys"]
    probes = written["probes"]
    flags = [*FLAGS, "--import-root", home, *(["--database-url", url] if url else [])]
    with Server(home / "model", home, *flags, key=None) as server:
        for name in "api.key", "admin.key":
            assert (server.data / name).read_text() == (stored / "data" / name).read_text()
        wait_for(lambda: {model["status"] for model in server.get("/models")["data"]} == {"ready"})
        audit = written["admin"].pop("/audit")["data"]
        assert_holds(server.get("/audit")["data"][-len(audit) :], audit)
        for path, answer in written["admin"].items():
            assert_holds(server.admin.get(path).json(), answer)
        headers = bearer(keys["team"]["secret"])
        for path, answer in written["data"].items():
            assert_holds(server.http.get(path, headers=headers).json(), answer)
        follow_up = {"input": "And?", "previous_response_id": written["response"]}
        body = follow_up | {"max_output_tokens": 1}
        assert server.http.post("/v1/responses", json=body, headers=headers).status_code == 200
        assert server.generate(keys["revoked"]).status_code == 401

        # One of these was in the database, and all three are in the journal.
        usage = server.usage(keys["counted"])
        assert (usage["requests"], usage["prompt_tokens"], usage["completion_tokens"]) == (3, 15, 9)

        assert_tenants_have_their_usage(server)
        assert_all_is_the_default_models(server, written)
        assert_answers(server, probes["weights"])
        assert_answers(server, probes["style 2"], lora_path="style")
        assert server.admin.post("/adapters/style/rollback").status_code == 200
        assert_answers(server, probes["style 1"], lora_path="style")
        assert "Traceback" not in server.log and "WEIGHTS" not in server.log
