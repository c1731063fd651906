"""More models than fit, their downloads, and their return after a restart."""

import itertools
import json
import re
import shutil
import threading
import time

import psutil
import pytest

from tests.support.added_models import (
    BODY,
    PROMPT,
    complete,
    engine_of,
    save_models,
    statuses,
    under_load,
)
from tests.support.disks import small_disk
from tests.support.hub import COMMIT, serve_hub
from tests.support.media import data_url, image_file, random_image
from tests.support.models import Reference
from tests.support.server import Server, command, wait_for
from tests.support.vision import media_model

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("hub") / "team"


@pytest.fixture(scope="module")
def expected(root, tiny):
    return save_models(root) | {"base": Reference(tiny).greedy(PROMPT, 8)}


@pytest.fixture(scope="module")
def needed_bytes(endless, tmp_path_factory):
    with Server(endless, tmp_path_factory.mktemp("probe")) as server:
        return server.get("/models/default")["fit"]["needed"]


def limited_to(num_bytes):
    return "--gpu-memory-utilization", num_bytes / psutil.virtual_memory().total


def num_wakes(server):
    return len(re.findall("Awake in", server.log))


def test_a_model_that_took_all_memory_makes_room_and_takes_it_back(
    endless, root, expected, needed_bytes, tmp_path
):
    flags = "--import-root", root, *limited_to(needed_bytes + (64 << 20))
    with Server(endless, tmp_path, *flags) as server:
        tokens = complete(server, "default")
        (device,) = server.get("/devices")["data"]
        assert sum(device["models"].values()) > 0.99 * device["total_bytes"]
        pool, pid = server.get("/status")["kv_tokens_total"], server.children()["engine"].pid
        with under_load(server, "default") as replies:
            server.create("/models", name="qwen", source="qwen")
            assert complete(server, "qwen") == expected["qwen"]
        assert all(reply == tokens for reply in replies["default"])
        assert set(statuses(server).values()) == {"ready"}
        (shared,) = server.get("/devices")["data"]
        assert sum(shared["models"].values()) <= shared["total_bytes"] == device["total_bytes"]
        assert server.get("/status")["kv_tokens_total"] < pool
        server.admin.delete("/models/qwen").raise_for_status()
        wait_for(lambda: server.get("/status")["kv_tokens_total"] == pool)
        assert (complete(server, "default"), server.children()["engine"].pid) == (tokens, pid)


def test_models_take_turns_and_come_back_after_a_restart(tiny, root, expected, tmp_path):
    flags = ["--served-model-name", "base", "--import-root", root]
    with Server(tiny, tmp_path, *flags) as server:
        fits = [
            server.create("/models", name=name, source=name)["fit"] for name in ("qwen", "llama")
        ]
        checked = server.admin.post("/models?dry_run=true", json={"name": "a", "source": "qwen"})
        weights = [fit["weights"] for fit in (*fits, server.get("/models/base")["fit"])]
    backup = tmp_path / "backup.zip"
    command("db", "backup", backup, "--data-dir", server.data).check_returncode()
    (tmp_path / "restored/data").mkdir(parents=True)
    restored = command("db", "restore", backup, "--data-dir", tmp_path / "restored/data")
    assert restored.returncode == 0, restored.stderr

    # There is room for one, and in host memory for the default and one other.
    flags += [
        *limited_to(1.5 * checked.json()["fit"]["needed"]),
        "--max-sleeping-bytes",
        sum(weights) - 1,
    ]
    with Server(tiny, tmp_path / "restored", *flags) as server:
        wait_for(lambda: statuses(server) == {"llama": "asleep", "qwen": "asleep", "base": "ready"})
        for name in "qwen", "llama", "base", "qwen", "llama":
            assert complete(server, name) == expected[name]
            wait_for(
                lambda name=name: [n for n, s in statuses(server).items() if s == "ready"] == [name]
            )
        assert server.get("/models/qwen")["host_bytes"] == weights[0]
        assert server.http.get("/ready").status_code == 200

        server.children()["engine"].kill()  # Asleep, it has no room to restart in.
        assert complete(server, "base") == expected["base"]
        assert complete(server, "qwen") == expected["qwen"]
        before = num_wakes(server)
        with under_load(server, "base", "qwen") as replies:
            time.sleep(25)
        assert 2 <= num_wakes(server) - before <= 6
        for name, tokens in replies.items():
            assert len(tokens) > 20
            assert all(each == expected[name] for each in tokens)

        refusal = server.admin.patch("/models/qwen", json={"pinned": True})
        assert refusal.status_code == 409
        assert "from waking" in refusal.text
        assert "Traceback" not in server.log
    with Server(tiny, tmp_path / "restored", *flags, "--max-sleeping-bytes", weights[2]) as server:
        for name in "qwen", "llama", "qwen":
            assert complete(server, name) == expected[name]
        assert server.get("/models/llama")["host_bytes"] == 0
        assert "is unloaded" in server.admin.get("/weight-versions?model=llama").text
        assert server.admin.post("/generation/resume?model=llama").status_code == 200
        assert complete(server, "qwen") == expected["qwen"]
        assert [p["model"] for p in server.get("/status")["processes"] if p["model"]] == [
            "base",
            "qwen",
        ]


def test_with_room_for_one_copy_a_pinned_model_changes_and_one_too_many_is_refused(
    tiny, endless, tmp_path
):
    flags = ["--import-root", endless]
    body = {"name": "large", "source": str(endless), "settings": {"context_length": 100_000}}
    with Server(tiny, tmp_path, *flags) as server:
        needed = server.admin.post("/models?dry_run=true", json=body).json()["fit"]["needed"]
    with Server(tiny, tmp_path, *flags, *limited_to(1.5 * needed)) as server:
        server.admin.post("/models/default/sleep").raise_for_status()
        server.create("/models", pinned=True, **body)
        with under_load(server, "large", "default"):
            settings = {"context_length": 99_000}
            server.admin.patch("/models/large", json={"settings": settings}).raise_for_status()
            wait_for(lambda: len(server.get("/status")["processes"]) == 4)
        assert "does not fit" in server.admin.post("/models", json=body | {"name": "more"}).text

        server.admin.post("/generation/pause").raise_for_status()
        server.admin.delete("/models/large").raise_for_status()
        server.admin.post("/generation/resume").raise_for_status()
        assert server.admin.post("/models/default/sleep").json()["status"] == "asleep"
    flags += ["--context-length", 100_000, "--max-sleeping-bytes", 0, *limited_to(1.5 * needed)]
    with Server(endless, tmp_path, *flags) as server:  # Its default model cannot sleep.
        assert "--max-sleeping-bytes" in server.admin.post("/models", json=body).text


def test_a_stream_goes_on_however_often_its_model_is_unloaded(tiny, endless, tmp_path):
    flags = ["--import-root", endless]
    body = {"name": "first", "source": str(endless), "settings": {"context_length": 101_000}}
    with Server(tiny, tmp_path, *flags) as server:
        fit = server.admin.post("/models?dry_run=true", json=body).json()["fit"]
    flags += [*limited_to(1.5 * fit["needed"]), "--max-sleeping-bytes", 0]
    with Server(tiny, tmp_path, *flags) as server:
        for name in "first", "second":
            server.create("/models", **body | {"name": name})
        before = server.log.count("Unloading first")
        endless_stream = BODY | {"model": "first", "max_tokens": 100_000, "stream": True}
        with (
            server.http.stream("POST", "/v1/completions", json=endless_stream) as stream,
            under_load(server, "second"),
        ):
            lines = filter(lambda line: line.startswith("data:"), stream.iter_lines())
            while server.log.count("Unloading first") < before + 2:
                assert "choices" in next(lines)
            assert all("choices" in next(lines) for _ in range(500))


def test_a_download_is_checked_first_shows_progress_and_leaves_nothing(
    tiny, root, expected, tmp_path
):
    weight_requests = itertools.count()
    is_open = threading.Event()

    def intercept(path):
        if path.endswith("model.safetensors") and next(weight_requests):  # The first asks its size.
            is_open.wait(120)

    with serve_hub(root.parent, intercept) as variables:
        env = variables | {"HF_HOME": str(tmp_path / "cache")}
        with Server(tiny, tmp_path, env=env) as server:
            cache = tmp_path / "cache"
            body = {"name": "qwen", "source": "team/qwen"}
            accepted = server.admin.post("/models?wait=false", json=body)
            assert accepted.status_code == 202, accepted.text
            size = (root / "qwen/model.safetensors").stat().st_size
            assert (accepted.json()["status"], accepted.json()["download_bytes"]) == (
                "downloading",
                size,
            )
            assert accepted.json()["progress"] < 1
            assert server.admin.post("/models", json=body).status_code == 409
            assert server.admin.delete("/models/qwen").status_code == 204
            assert (list(statuses(server)), list(cache.glob("appliance/*/*"))) == ([str(tiny)], [])
            is_open.set()

            missing = server.admin.post("/models", json=body | {"source": "team/nothing"})
            assert missing.status_code == 400
            assert "no such repository" in missing.text
            assert not any(cache.glob("appliance/*/*"))
            assert server.create("/models", **body)["commit"] == COMMIT

            is_open.clear()
            weight_requests = itertools.count()
            changing = server.admin.patch("/models/qwen?wait=false", json={"source": "team/llama"})
            assert (changing.status_code, len([*cache.glob("appliance/*/*")])) == (202, 2)
            kept = server.admin.post("/models/qwen/cancel").json()
            assert (kept["source"], kept["is_changing"]) == ("team/qwen", False)
            assert len([*cache.glob("appliance/*/*")]) == 1
            is_open.set()
    with Server(tiny, tmp_path, env=env | {"HF_HUB_OFFLINE": "1"}) as server:
        assert complete(server, "qwen") == expected["qwen"]
        server.admin.delete("/models/qwen").raise_for_status()
        assert not any(cache.glob("appliance/*/*"))
    assert not any(cache.rglob("*.safetensors"))


def test_a_full_disk_and_a_tower_outside_the_roots_leave_nothing(tiny, root, expected, tmp_path):
    shutil.copytree(root / "llama", tmp_path / "root/towered")
    config = tmp_path / "root/towered/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"mm_vision_tower": str(tiny)}))
    with small_disk(tmp_path / "disk", "8m") as disk, serve_hub(root.parent) as env:
        flags = "--download-dir", disk, "--import-root", tmp_path / "root"
        with Server(tiny, tmp_path, *flags, env=env) as server:
            full = server.admin.post("/models", json={"name": "new", "source": "team/qwen"})
            assert (full.status_code, "free some space" in full.text) == (507, True)
            assert [len([*folder.iterdir()]) for folder in disk.glob("appliance/*")] == [0]
            outside = server.admin.post("/models", json={"name": "new", "source": "towered"})
            assert (outside.status_code, "mm_vision_tower" in outside.text) == (400, True)
            assert list(statuses(server)) == [str(tiny)]


def test_an_added_model_takes_images_before_and_after_a_sleep(tiny, tmp_path):
    media_model(tmp_path / "root/vision", "qwen3_vl")
    image = {"url": data_url(image_file(random_image(40, 30)))}
    body = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": image}]}]}
    body |= {"max_tokens": 6, "temperature": 0, "return_token_ids": True}
    with Server(tiny, tmp_path, "--import-root", tmp_path / "root") as server:
        server.create("/models", name="vision", source="vision")
        before = server.post("/v1/chat/completions", model="vision", **body)
        server.admin.post("/models/vision/sleep").raise_for_status()
        after = server.post("/v1/chat/completions", model="vision", **body)
        assert after["choices"] == before["choices"]
        assert server.http.post("/v1/chat/completions", json=body).status_code == 400


def test_the_config_files_models_start_and_later_changes_outlast_a_restart(
    tiny, root, expected, tmp_path
):
    config = tmp_path / "config.yaml"
    entry = f"models:\n  - name: chat\n    source: {root}/%s\n    aliases: [gpt-4o]\n"
    config.write_text(entry % "qwen" + "    settings:\n      tp_size: 2\n")
    flags = "--config", config, "--tokenizer-worker-num", 2
    with Server(tiny, tmp_path, *flags) as server:
        assert complete(server, "gpt-4o") == expected["qwen"]
        assert server.admin.post("/models/chat/sleep").json()["devices"] == [0, 0]
        assert complete(server, "gpt-4o") == expected["qwen"]
        server.admin.patch("/models/chat", json={"aliases": ["mini"]}).raise_for_status()
    with Server(tiny, tmp_path, *flags) as server:
        assert server.get("/models/chat")["aliases"] == ["mini"]
    config.write_text(entry % "llama")
    with Server(tiny, tmp_path, *flags) as server:
        assert complete(server, "gpt-4o") == expected["llama"]
        engine = server.children()[engine_of(server, "chat")]
        for role in "admin", "front":
            server.kill(role)
            wait_for(lambda role=role: server.restarts(role))
            assert complete(server, "chat") == expected["llama"]
        assert engine.is_running()
    config.write_text(entry % "llama" + "    settings: {trust_remote_code: true}\n")
    refused = command("serve", tiny, "--config", config, "--data-dir", tmp_path / "data")
    assert "models: chat: 'trust_remote_code' is not a setting" in refused.stderr


def test_in_a_fleet_a_model_reaches_every_appliance_or_those_named(
    tiny, root, expected, postgres, tmp_path
):
    flags = ["--database-url", postgres.new_database(), "--shared-dir", tmp_path / "shared"]
    flags += ["--import-root", root]
    with (
        Server(tiny, tmp_path / "a", *flags) as first,
        Server(tiny, tmp_path / "b", *flags) as second,
    ):
        first.create("/models", name="qwen", source="qwen")
        only = first.create(
            "/models", name="llama", source="llama", nodes=[second.get("/status")["node"]]
        )
        assert only["status"] == "elsewhere"
        wait_for(lambda: len(second.openai.models.list().data) == 3)
        for name in "qwen", "llama":
            assert complete(second, name) == expected[name]
        assert first.http.post("/v1/completions", json=BODY | {"model": "llama"}).status_code == 404

        row = b'{"custom_id": "a", "body": {"model": "llama", "prompt": "Hello", "max_tokens": 2}}'
        file = first.openai.files.create(file=("rows.jsonl", row), purpose="batch")
        batch = first.openai.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        )
        wait_for(lambda: first.openai.batches.retrieve(batch.id).status == "completed")
        assert first.openai.batches.retrieve(batch.id).request_counts.completed == 1
        second.admin.delete("/models/qwen").raise_for_status()
        wait_for(lambda: len(first.get("/status")["processes"]) == 3)
