"""Each fault, under load: nothing that was acknowledged is lost or doubled, and nothing leaks."""

import json
import os
import sqlite3
import time
from contextlib import ExitStack, closing

import psutil
import pytest

from tests.support.adapters import save_adapter
from tests.support.disks import fill, small_disk
from tests.support.ledger import BUDGET, TimedStream, assert_budget_agrees
from tests.support.server import (
    ROOT,
    Server,
    endless_body,
    free_port,
    read_to_end,
    send_and_hold,
    wait_for,
)
from tests.support.traffic import Traffic
from tests.support.weights import perturbed

pytestmark = pytest.mark.long
ROWS = 400
ROW_TOKENS = 24
POISON = 311  # A prompt that starts with this token runs the device out of memory.
UNSENT_TOKENS = 100  # The most that a frontend may have counted, and not yet sent.
# An allocator's failure, for one prompt, where the real one would come from.
OUT_OF_MEMORY = f"""
import sys, time
if "appliance.launch.engine_process" in sys.orig_argv:
    import torch
    from appliance.runner.model_runner import ModelRunner

    def forward(self, plan, heartbeat, real=ModelRunner.forward):
        if any(admission.tokens[0] == {POISON} for admission in plan.admissions):
            time.sleep(2.3)  # Longer than recovery runs a suspect request alone.
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(self, plan, heartbeat)

    ModelRunner.forward = forward
"""


class Deployment:
    """A restartable server with an adapter, a weight version, and a dead trace collector."""

    def __init__(self, model, folder, *flags):
        (folder / "sitecustomize.py").write_text(OUT_OF_MEMORY)
        ports = "--port", free_port(), "--admin-port", free_port()
        fixed_flags = (
            "--watchdog-timeout",
            3,
            "--import-root",
            folder,
            "--log-level-http",
            "warning",
        )
        fixed_flags += "--max-running-requests", 16, "--drain-timeout", 3
        fixed_flags += "--otlp-traces-endpoint", f"http://127.0.0.1:{free_port()}"
        env = {"PYTHONPATH": os.pathsep.join(map(str, [folder, ROOT]))}
        self.stack = ExitStack()
        self._start = lambda: self.stack.enter_context(
            Server(model, folder, *ports, *fixed_flags, *flags, env=env)
        )
        self.server = self._start()
        self.server.create(
            "/adapters", name="a", source=str(save_adapter(model, folder / "a")), pinned=True
        )
        self.server.create(
            "/weight-versions", version="v1", model_path=str(perturbed(model, folder / "v1", 0))
        )

    def kill_tree(self):
        supervisor = psutil.Process(self.server.process.pid)
        for process in [supervisor, *supervisor.children(recursive=True)]:
            process.kill()
        self.server.process.wait()
        self.server = self._start()

    def restart(self, while_stopped=lambda: None):
        self.server.process.terminate()
        assert self.server.process.wait(60) == 0
        assert "records are lost" not in self.server.log
        while_stopped()
        self.server = self._start()


@pytest.fixture(scope="module")
def deployment(endless, tmp_path_factory):
    deployment = Deployment(endless, tmp_path_factory.mktemp("faults"))
    with deployment.stack:
        yield deployment


def start_batch(server, key):
    body = {"model": "a", "prompt": [7] * 5, "max_tokens": ROW_TOKENS, "ignore_eos": True}
    rows = [
        {"custom_id": str(i), "method": "POST", "url": "/v1/completions", "body": body}
        for i in range(ROWS)
    ]
    client = server.openai.with_options(api_key=key["secret"])
    file = client.files.create(
        file=("rows.jsonl", "\n".join(map(json.dumps, rows)).encode()), purpose="batch"
    )
    return client.batches.create(
        input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
    ).id


def assert_survives(deployment, fault, breaks_calls=False, uncharged_seconds=0):
    """Injects a fault under load, and checks the replies, the ledger and what was stored."""
    batch_key, stream_key = (deployment.server.new_key(token_budget=BUDGET) for _ in range(2))
    traffic = Traffic(deployment.server)
    batch = start_batch(deployment.server, batch_key)
    stream = TimedStream(deployment.server, stream_key)
    with traffic:
        wait_for(lambda: traffic.counts["answered"] > 4 and traffic.made_keys)
        wait_for(lambda: stream.delivered(uncharged_seconds) > UNSENT_TOKENS)
        if uncharged_seconds:  # That wait may have outlasted the batch.
            batch_key = deployment.server.new_key(token_budget=BUDGET)
            batch = start_batch(deployment.server, batch_key)
        assert wait_for(lambda: deployment.server.usage(batch_key)["requests"]) < ROWS
        fault()
        server = deployment.server
        answered = traffic.counts["answered"]
        made = len(traffic.made_keys)
        wait_for(
            lambda: traffic.counts["answered"] > answered + 8 and len(traffic.made_keys) > made, 120
        )
    assert traffic.wrong == []
    assert breaks_calls or not traffic.counts["broken"]

    delivered = stream.finish(server)
    usage = server.usage(stream_key)
    assert (usage["requests"], usage["prompt_tokens"]) == (1, TimedStream.PROMPT_TOKENS)
    assert stream.delivered(uncharged_seconds) <= usage["completion_tokens"]
    assert usage["completion_tokens"] <= delivered + (UNSENT_TOKENS if stream.is_broken else 0)

    # A reply that broke on its way is charged for some or all of its tokens.
    usage = server.usage(traffic.key)
    counts = traffic.counts
    assert counts["answered"] <= usage["requests"] <= counts["answered"] + counts["broken"]
    num_completed = usage["requests"] - usage["aborted_requests"]
    tokens = usage["prompt_tokens"] + usage["completion_tokens"]
    assert (
        num_completed >= counts["answered"]
        and tokens - usage["aborted_tokens"] == 60 * num_completed
    )
    assert usage["aborted_tokens"] <= 60 * usage["aborted_requests"]
    for key in traffic.made_keys:
        assert [found["id"] for found in server.get("/keys", name=key["name"])["data"]] == [
            key["id"]
        ]
    assert server.generate(traffic.made_keys[0]).status_code == 200
    client = server.openai.with_options(api_key=batch_key["secret"])
    lines = client.files.content(
        wait_for(lambda: client.batches.retrieve(batch).output_file_id, 120)
    ).text
    assert sorted(int(json.loads(line)["custom_id"]) for line in lines.splitlines()) == list(
        range(ROWS)
    )
    rows = server.usage(batch_key)
    assert (rows["requests"], rows["prompt_tokens"]) == (ROWS, 5 * ROWS)
    assert rows["completion_tokens"] == ROW_TOKENS * ROWS
    wait_for(lambda: server.get("/adapters/a")["residency"] == "device")
    assert [v["version"] for v in server.get("/weight-versions")["data"] if v["active"]] == ["v1"]

    server.wait_until_idle()
    assert server.get("/requests")["total"] == 0
    for key in batch_key, stream_key, traffic.key:
        assert_budget_agrees(server, key)
    server.admin.patch(
        f"/keys/{traffic.key['id']}", json={"token_budget": tokens + 8, "max_concurrent": 1}
    )
    # Exactly one request fits, so nothing is still reserved.
    assert [server.generate(traffic.key).status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("role", ["engine", "front", "admin"])
def test_a_killed_process(deployment, role):
    assert_survives(deployment, lambda: deployment.server.kill(role), breaks_calls=role == "front")


def test_a_killed_tree(deployment):
    assert_survives(deployment, deployment.kill_tree, breaks_calls=True, uncharged_seconds=5)


def test_a_clean_stop(deployment):
    assert_survives(deployment, deployment.restart, breaks_calls=True)


def test_a_frozen_engine(deployment):
    def freeze():
        engine = deployment.server.children()["engine"]
        engine.suspend()
        wait_for(lambda: not engine.is_running())

    assert_survives(deployment, freeze)


def test_a_locked_database(deployment):
    def lock():
        with closing(
            sqlite3.connect(deployment.server.data / "appliance.db", timeout=30)
        ) as database:
            database.execute("BEGIN EXCLUSIVE")
            wait_for(lambda: deployment.server.get("/status")["database"] == "down")

    assert_survives(deployment, lock)


@pytest.mark.parametrize("then", ["wait", "kill the frontend", "stop"])
def test_a_full_disk(endless, tmp_path, then):
    def fault():
        filler = fill(disk)
        wait_for(lambda: deployment.server.get("/status")["database"] == "down" or not fill(disk))
        time.sleep(2)
        if then == "stop":
            deployment.restart(while_stopped=filler.unlink)
            return
        if then == "kill the frontend":
            deployment.server.kill("front")
            wait_for(lambda: deployment.server.restarts("front"))
        filler.unlink()
        wait_for(lambda: deployment.server.get("/status")["database"] == "up")

    with small_disk(tmp_path / "data", 64 << 20) as disk:
        deployment = Deployment(endless, tmp_path)
        with deployment.stack:
            assert_survives(deployment, fault, breaks_calls=then != "wait")


def test_a_request_that_runs_the_device_out_of_memory_fails_alone(deployment):
    def poison():
        before = deployment.server.restarts("engine")
        with send_and_hold(deployment.server, endless_body()):  # It is present at both crashes.
            reply = read_to_end(
                send_and_hold(deployment.server, endless_body() | {"input_ids": [POISON] * 5})
            )
            assert "died twice" in reply
            wait_for(lambda: deployment.server.restarts("engine") == before + 2)
            assert (
                max(one["completion_tokens"] for one in deployment.server.get("/requests")["data"])
                > 0
            )

    assert_survives(deployment, poison)


@pytest.mark.stack
def test_postgres_stopped_and_started(endless, tmp_path, postgres):
    def bounce():
        postgres.stop()
        try:
            wait_for(lambda: deployment.server.get("/status")["database"] == "down")
        finally:
            postgres.start()

    deployment = Deployment(endless, tmp_path, "--database-url", postgres.new_database())
    with deployment.stack:
        assert_survives(deployment, bounce)
