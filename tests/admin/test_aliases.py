"""Aliases: what they select, who may use them, and moving them under load."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

import pytest

from tests.support.adapters import adapted, save_adapter
from tests.support.server import ADMIN_KEY, Server, bearer, command, wait_for

PROMPT = list(range(5, 45))
BODY = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def root(endless, tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    save_adapter(endless, root / "one", 0, target_modules="all-linear")
    return root


@pytest.fixture(scope="module")
def expected(endless, root):
    folders = {"base": None, "one": root / "one"}
    tokens = {name: adapted(endless, folder).greedy(PROMPT, 8) for name, folder in folders.items()}
    assert tokens["base"] != tokens["one"]
    return tokens


@pytest.fixture(scope="module")
def shared_server(endless, root, new_url, tmp_path_factory):
    flags = ["--database-url", new_url(), "--served-model-name", "base", "--import-root", root]
    with Server(endless, tmp_path_factory.mktemp("aliases"), *flags) as server:
        server.create("/adapters", name="one", source="one")
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    for row in shared_server.get("/aliases")["data"]:
        assert shared_server.admin.delete(f"/aliases/{row['alias']}").status_code == 204
    assert "Traceback" not in shared_server.log


def point(server, alias, model):
    response = server.admin.put(f"/aliases/{alias}", json={"model": model})
    assert response.status_code == 200, response.text
    return response.json()


def complete(server, model, key=None, **fields):
    headers = bearer(key["secret"]) if key else {}
    body = BODY | {"model": model} | fields
    return server.http.post("/v1/completions", json=body, headers=headers)


def tokens(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["token_ids"]


def listed(server, key):
    cards = server.http.get("/v1/models", headers=bearer(key["secret"])).json()["data"]
    return [card["id"] for card in cards]


def test_an_alias_selects_its_model_until_it_is_moved_or_deleted(server, expected):
    assert point(server, "openai/gpt-4o", "default")["model"] == "base"
    reply = complete(server, "openai/gpt-4o")
    assert (tokens(reply), reply.json()["model"]) == (expected["base"], "openai/gpt-4o")
    point(server, "openai/gpt-4o", "one")
    assert tokens(complete(server, "openai/gpt-4o")) == expected["one"]
    assert server.openai.models.retrieve("openai/gpt-4o").id == "openai/gpt-4o"
    assert server.admin.delete("/aliases/openai/gpt-4o").status_code == 204
    assert complete(server, "openai/gpt-4o").status_code == 404
    entries = [e for e in server.get("/audit")["data"] if e["target"] == "openai/gpt-4o"]
    assert [(entry["action"], entry["detail"]) for entry in entries] == [
        ("alias.delete", "was one"),
        ("alias.set", "one, and was default"),
        ("alias.set", "default"),
    ]


def test_a_key_may_use_an_alias_that_it_lists_or_whose_model_it_lists(server, expected):
    by_alias, by_model = (server.new_key(models=[name]) for name in ("chat", "base"))
    point(server, "chat", "base")
    assert (listed(server, by_alias), listed(server, by_model)) == (["chat"], ["base", "chat"])
    for key in by_alias, by_model:
        assert tokens(complete(server, "chat", key)) == expected["base"]
        assert complete(server, "chat", key, lora_path="one").status_code == 403
    assert complete(server, "base", by_alias).status_code == 403
    point(server, "chat", "one")
    assert tokens(complete(server, "chat", by_alias)) == expected["one"]
    assert complete(server, "one", by_alias).status_code == 403
    assert (complete(server, "chat", by_model).status_code, listed(server, by_model)) == (
        403,
        ["base"],
    )

    def models_used():
        rows = server.get("/usage", key_id=by_alias["id"], group_by="model")["data"]
        return {row["model"] for row in rows if row["requests"]}

    wait_for(lambda: models_used() == {"base", "one"})


def test_no_name_means_two_things_and_no_alias_loses_its_model(server):
    point(server, "chat", "one")
    for alias, model, status in [
        ("base", "one", 409),
        ("default", "one", 409),
        ("one", "base", 409),
        ("new", "chat", 400),
        ("new", "missing", 400),
        ("%20new", "base", 400),
    ]:
        assert server.admin.put(f"/aliases/{alias}", json={"model": model}).status_code == status
    assert server.admin.post("/adapters", json={"name": "chat", "source": "one"}).status_code == 409
    refusal = server.admin.delete("/adapters/one")
    assert (refusal.status_code, "'chat'" in refusal.text) == (409, True)
    assert server.get("/adapters/one")["status"] == "ready"
    assert server.admin.delete("/aliases/new").status_code == 404
    manager = bearer(server.new_key(scopes=["adapters"])["secret"])
    moved = server.admin.put("/aliases/chat", json={"model": "base"}, headers=manager)
    assert moved.status_code == 403
    assert [(a["alias"], a["model"]) for a in server.get("/aliases")["data"]] == [("chat", "one")]


def test_moving_an_alias_under_load_fails_no_request_and_mixes_no_models(server, expected):
    point(server, "chat", "base")
    outputs = []
    is_done = threading.Event()

    def ask():
        while not is_done.is_set():
            outputs.append(tokens(complete(server, "chat")))

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(ask) for _ in range(4)]
        try:
            for _, model in zip(range(6), cycle(["one", "base"]), strict=False):
                point(server, "chat", model)
                assert tokens(complete(server, "chat")) == expected[model]
        finally:
            is_done.set()
    for client in clients:
        client.result()
    assert {*map(tuple, outputs)} == {*map(tuple, expected.values())}


@pytest.mark.long
def test_an_alias_is_in_a_backup_and_follows_a_base_model_that_is_renamed(
    endless, expected, tmp_path
):
    def run(*words):
        key = ["--key", ADMIN_KEY] if words[0] == "aliases" else []
        result = command(*words, *key, "--data-dir", server.data)
        assert result.returncode == 0, result.stderr
        return result.stdout

    with Server(endless, tmp_path, "--served-model-name", "old") as server:
        run("aliases", "set", "chat", "old")
    run("db", "backup", tmp_path / "saved.zip")
    with Server(endless, tmp_path, "--served-model-name", "new") as server:
        (row,) = json.loads(run("aliases", "list", "--json"))["data"]
        assert (row["alias"], row["model"]) == ("chat", "new")
        assert tokens(complete(server, "chat")) == expected["base"]
        run("aliases", "delete", "chat")
        assert complete(server, "chat").status_code == 404
        run("db", "restore", tmp_path / "saved.zip")
        wait_for(lambda: complete(server, "chat").status_code == 200)
