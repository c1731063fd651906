"""Several models behind one URL and one key."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from tests.support.adapters import adapted, save_adapter
from tests.support.added_models import (
    BODY,
    PROMPT,
    complete,
    engine_of,
    save_models,
    statuses,
    under_load,
)
from tests.support.metrics import scrape, value
from tests.support.models import Reference
from tests.support.server import Server, bearer, wait_for


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("root")


@pytest.fixture(scope="module")
def expected(root, tiny):
    tokens = save_models(root) | {"base": Reference(tiny).greedy(PROMPT, 8)}
    assert len({*map(tuple, tokens.values())}) == 3
    return tokens


@pytest.fixture(scope="module")
def server(tiny, root, expected, tmp_path_factory):
    listed = json.dumps({"name": "embedder", "source": str(root / "bert")})
    flags = ["--served-model-name", "base", "--import-root", root, "--models", listed]
    with Server(tiny, tmp_path_factory.mktemp("models"), *flags) as server:
        added = server.create("/models", name="team/qwen", source="qwen", aliases=["gpt-4o"])
        assert (added["status"], added["kind"], added["aliases"]) == (
            "ready",
            "generation",
            ["gpt-4o"],
        )
        yield server
        assert "Traceback" not in server.log
        assert "WARNING engine" not in server.log


def refused(response, status, *phrases):
    assert response.status_code == status, response.text
    for phrase in phrases:
        assert phrase in response.json()["error"]["message"]


def test_each_route_chooses_by_model(server, root, expected):
    assert complete(server, "base") == complete(server, "default") == expected["base"]
    assert complete(server, "team/qwen") == complete(server, "gpt-4o") == expected["qwen"]
    params = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
    for model, name in (
        ({}, "base"),
        ({"model": "gpt-4o"}, "qwen"),
        ({"model": "base"}, "base"),
    ):
        reply = server.post("/generate", input_ids=PROMPT, sampling_params=params, **model)
        assert reply["output_ids"] == expected[name]
    messages = [{"role": "user", "content": "Hello"}]

    def texts(model):
        options = {"model": model, "temperature": 0}
        chat = server.post("/v1/chat/completions", messages=messages, max_tokens=6, **options)
        message = server.post("/v1/messages", messages=messages, max_tokens=6, **options)
        stored = server.openai.responses.create(input="Hello", max_output_tokens=6, **options)
        assert server.openai.responses.retrieve(stored.id).model == model
        return {
            chat["choices"][0]["message"]["content"],
            message["content"][0]["text"],
            stored.output_text,
        }

    assert len(texts("team/qwen")) == 1
    assert texts("team/qwen") != texts("base")
    (data,) = server.post("/v1/embeddings", model="embedder", input=PROMPT)["data"]
    assert len(data["embedding"]) == AutoModel.from_pretrained(root / "bert").config.hidden_size
    refused(server.http.post("/v1/completions", json=BODY | {"model": "embedder"}), 400, "embed")
    for path, body in (
        ("/v1/completions", BODY),
        ("/tokenize", {"prompt": "a"}),
        ("/generate", {"text": "a"}),
    ):
        refused(server.http.post(path, json=body | {"model": "nobody"}), 404, "'team/qwen'")


def test_a_batchs_rows_go_to_their_models(server, expected):
    rows = [{"custom_id": name, "body": BODY | {"model": name}} for name in ("base", "gpt-4o")]
    data = "\n".join(map(json.dumps, rows)).encode()
    file = server.openai.files.create(file=("rows.jsonl", data), purpose="batch")
    batch = server.openai.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    )
    output = wait_for(lambda: server.openai.batches.retrieve(batch.id).output_file_id)
    lines = map(json.loads, server.openai.files.content(output).text.splitlines())
    tokens = {
        line["custom_id"]: line["response"]["body"]["choices"][0]["token_ids"] for line in lines
    }
    assert tokens == {"base": expected["base"], "gpt-4o": expected["qwen"]}


def test_keys_usage_and_metrics_go_by_model(server):
    key = server.new_key(models=["team/qwen"])
    headers = bearer(key["secret"])
    listed = server.http.get("/v1/models", headers=headers).json()["data"]
    assert [card["id"] for card in listed] == ["team/qwen", "gpt-4o"]
    assert [card.id for card in server.openai.models.list()] == [
        "base",
        "embedder",
        "team/qwen",
        "gpt-4o",
    ]
    counter = "sglang:num_requests_total"
    before = value(scrape(server), counter, model_name="team/qwen", is_streaming="false")
    complete(server, "gpt-4o", headers=headers)
    for path, body in (
        ("/v1/completions", BODY),
        ("/tokenize", {"prompt": "a", "model": "embedder"}),
    ):
        refused(server.http.post(path, json=body, headers=headers), 403, "may not use")
    (row,) = server.get("/usage", key_id=key["id"], group_by="model")["data"]
    assert (row["model"], row["completion_tokens"]) == ("team/qwen", 8)
    samples = scrape(server)
    assert value(samples, counter, model_name="team/qwen", is_streaming="false") == before + 1
    for name in "base", "team/qwen", "embedder":
        assert value(samples, "appliance_memory_bytes", model_name=name, use="weights") > 0
    (device,) = server.get("/devices")["data"]
    assert device["models"] == {m["name"]: m["memory_bytes"] for m in server.get("/models")["data"]}
    assert sum(device["models"].values()) <= device["total_bytes"]


def test_adapters_weights_flushes_and_profiles_go_by_model(server, root, expected):
    save_adapter(root / "qwen", root / "tuned", target_modules="all-linear")
    adapter = server.create("/adapters", name="tuned", source="tuned", model="team/qwen")
    assert (adapter["model"], adapter["status"]) == ("team/qwen", "ready")
    tuned = adapted(root / "qwen", root / "tuned").greedy(PROMPT, 8)
    assert (
        complete(server, "tuned")
        == complete(server, "team/qwen:tuned")
        == tuned
        != expected["qwen"]
    )
    refused(server.http.post("/v1/completions", json=BODY | {"lora_path": "tuned"}), 400, "tuned")
    refused(server.admin.delete("/models/team/qwen"), 409, "'tuned'")
    assert server.admin.delete("/adapters/tuned").status_code == 204

    shutil.copytree(root / "qwen", root / "next")
    tensors = load_file(root / "qwen/model.safetensors")
    tensors["lm_head.weight"] = -tensors["lm_head.weight"]
    save_file(tensors, root / "next/model.safetensors")
    server.admin.post("/models/team/qwen/sleep").raise_for_status()  # The update wakes it.
    server.create("/weight-versions", model="team/qwen", version="v2", model_path="next")
    assert complete(server, "team/qwen") == Reference(root / "next").greedy(PROMPT, 8)
    assert complete(server, "base") == expected["base"]
    assert [each["version"] for each in server.get("/weight-versions")["data"]] == ["default"]
    back = server.admin.post("/weight-versions/default/activate", params={"model": "team/qwen"})
    assert back.status_code == 200, back.text
    assert complete(server, "team/qwen") == expected["qwen"]

    assert server.create("/cache-flushes", model="embedder")["tokens_freed"] == 0
    assert server.create("/cache-flushes", model="team/qwen")["tokens_freed"] >= len(PROMPT) - 15
    complete(server, "team/qwen")
    assert server.create("/cache-flushes", model="base")["tokens_freed"] > 0
    assert server.create("/cache-flushes")["tokens_freed"] > 0
    refused(server.admin.post("/cache-flushes", json={"model": "nobody"}), 400, "nobody")

    profile = server.create("/profiles", model="team/qwen", num_steps=2)
    complete(server, "team/qwen")
    wait_for(lambda: server.get(f"/profiles/{profile['id']}")["status"] == "done")


def test_a_sleeping_model_wakes_for_a_request_and_a_pinned_one_never_sleeps(server, expected):
    for name, tokens in ("team/qwen", expected["qwen"]), ("base", expected["base"]):
        asleep = server.admin.post(f"/models/{name}/sleep").json()
        assert (asleep["status"], asleep["memory_bytes"]) == ("asleep", 0)
        assert server.http.get("/ready").status_code == 200
        assert complete(server, name) == tokens
        wait_for(lambda name=name: statuses(server)[name] == "ready")
    server.admin.post("/models/embedder/sleep").raise_for_status()
    assert server.admin.post("/models/embedder/wake").json()["status"] == "ready"
    for is_pinned, status in (True, 409), (False, 200):
        assert (
            server.admin.patch("/models/default", json={"pinned": is_pinned}).json()["pinned"]
            is is_pinned
        )
        assert server.admin.post("/models/default/sleep").status_code == status


def test_moving_an_alias_and_killing_an_engine_fail_no_request(server, expected):
    with under_load(server, "gpt-4o", "base", "team/qwen") as replies:
        for model in ["base", "team/qwen"] * 5:
            server.admin.put("/aliases/gpt-4o", json={"model": model}).raise_for_status()
            seen = len(replies["gpt-4o"])
            wait_for(lambda seen=seen: len(replies["gpt-4o"]) > seen + 1)
        server.children()[engine_of(server, "team/qwen")].kill()
        seen = len(replies["team/qwen"])
        wait_for(lambda: len(replies["team/qwen"]) > seen + 3)
    assert server.restarts(engine_of(server, "team/qwen")) == 1
    distinct = {name: {*map(tuple, tokens)} for name, tokens in replies.items()}
    base, qwen = tuple(expected["base"]), tuple(expected["qwen"])
    assert distinct == {"gpt-4o": {base, qwen}, "base": {base}, "team/qwen": {qwen}}


@pytest.mark.parametrize(
    ("fields", "status", "phrase"),
    [
        ({"name": "base"}, 409, "taken by the base model"),
        ({"name": "gpt-4o"}, 409, "taken by an alias"),
        ({"name": "embedder"}, 409, "taken by a model"),
        ({"aliases": ["gpt-4o"]}, 409, "PUT /aliases"),
        ({"source": "/etc"}, 400, "outside the import roots"),
        ({"nodes": ["nosuchhost"]}, 400, "no appliance is named 'nosuchhost'"),
        ({"revision": "main"}, 400, "a folder has none"),
        ({"settings": {"trust_remote_code": True}}, 400, "not a setting that a model may have"),
        ({"settings": {"chat_template": "/etc/passwd"}}, 400, "not a setting that a model may"),
        ({"settings": {"contex-length": 9}}, 400, "did you mean context_length?"),
        ({"settings": {"default_chat_template_kwargs": {"a": 10**30}}}, 400, "template_kwargs"),
        ({"settings": {"dtype": "int3"}}, 400, "dtype"),
    ],
)
def test_bad_input_is_refused(server, fields, status, phrase):
    body = {"name": "new", "source": "llama"} | fields
    refused(server.admin.post("/models", json=body), status, phrase)
    assert "new" not in statuses(server)


def test_the_default_model_keeps_its_flags_and_cannot_be_deleted(server):
    assert server.get("/models/default") == server.get("/models/base")
    refused(server.admin.delete("/models/base"), 409, "--model-path")
    refused(server.admin.patch("/models/base", json={"source": "llama"}), 400, "flags")


@pytest.mark.long
def test_a_model_that_cannot_be_served_is_refused_and_hurts_no_other(server, root, tiny, expected):
    for name in "huge", "damaged", "linked":
        shutil.copytree(root / "llama", root / name)
    config = json.loads((root / "huge/config.json").read_text())
    (root / "huge/config.json").write_text(json.dumps(config | {"intermediate_size": 2**32}))
    (root / "damaged/model.safetensors").write_bytes(b"half")
    (root / "linked/tokenizer.json").unlink()
    (root / "linked/tokenizer.json").symlink_to(tiny / "tokenizer.json")
    phrases = {
        "huge": "does not fit: it needs",
        "damaged": "cannot read",
        "linked": "leads outside",
    }
    with under_load(server, "base", "team/qwen"):
        for source, phrase in phrases.items():
            refused(
                server.admin.post("/models", json={"name": "new", "source": source}), 400, phrase
            )
            assert "new" not in statuses(server)
        body = {"name": "new", "source": "damaged"}
        assert server.admin.post("/models?wait=false", json=body).status_code == 202
        wait_for(lambda: statuses(server)["new"] == "failed")
        assert "cannot read" in server.get("/models/new")["error"]
        assert server.admin.delete("/models/new").status_code == 204
        refused(
            server.admin.patch("/models/team/qwen", json={"source": "damaged"}), 400, "cannot read"
        )
    assert statuses(server) == dict.fromkeys(["team/qwen", "embedder", "base"], "ready")
    assert len(server.get("/status")["processes"]) == 5
    assert complete(server, "team/qwen") == expected["qwen"]


@pytest.mark.long
def test_a_change_of_source_fails_no_request_and_a_delete_lets_running_ones_finish(
    server, expected
):
    checked = server.admin.post(
        "/models?dry_run=true", json={"name": "new", "source": "llama"}
    ).json()
    assert checked["status"] == "checked"
    assert checked["fit"]["weights"] < checked["fit"]["needed"] < checked["fit"]["available"]
    server.create("/models", name="new", source="llama", aliases=["newer"])
    with under_load(server, "newer") as replies:
        change = {"source": "qwen", "settings": {"context-length": 300}}
        changed = server.admin.patch("/models/new", json=change).json()
        assert (changed["settings"], changed["max_request_tokens"]) == (
            {"context_length": 300},
            300,
        )
        assert complete(server, "new") == expected["qwen"]
    assert replies["newer"][0] == expected["llama"]
    wait_for(lambda: len(server.get("/status")["processes"]) == 6)
    body = BODY | {"model": "new", "max_tokens": 250, "stream": True}
    server.admin.post("/generation/pause", json={"model": "new"}).raise_for_status()
    assert server.admin.post("/models/new/sleep").status_code == 409
    server.admin.post("/generation/resume?model=new").raise_for_status()
    with server.http.stream("POST", "/v1/completions", json=body) as stream:
        lines = stream.iter_lines()
        next(lines)
        assert server.admin.delete("/models/new").status_code == 204
        assert '"finish_reason":"length"' in "".join(lines)
    wait_for(lambda: len(server.get("/status")["processes"]) == 5)
    refused(server.http.post("/v1/completions", json=BODY | {"model": "newer"}), 404)
    actions = [
        e["action"]
        for e in server.get("/audit")["data"]
        if e["target"] == "new" and e["outcome"] == "success"
    ]
    assert actions[:3] == ["model.delete", "model.update", "model.create"]
