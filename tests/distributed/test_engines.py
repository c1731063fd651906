"""Complete servers with several ranks, nodes and replicas."""

import gzip
import json
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
import torch

from tests.support.adapters import adapted, save_adapter
from tests.support.families import save_family
from tests.support.metrics import scrape, value
from tests.support.models import Reference
from tests.support.server import (
    ROOT,
    Server,
    command,
    endless_body,
    environment,
    free_port,
    send_and_hold,
    wait_for,
)
from tests.support.trainer import Trainer
from tests.support.weights import NORM, UP, assert_serves, payload, perturbed, tensors_of

pytestmark = pytest.mark.long
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def checksum(server):
    return next(v for v in server.get("/weight-versions")["data"] if v["active"])["checksum"]


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ("--tp 2 --pp 2", ["engine", "engine-rank1", "engine-rank2", "engine-rank3"]),
        ("--tp 2 --dp 2", ["engine", "engine-rank1", "engine-dp1", "engine-dp1-rank1"]),
    ],
)
def test_a_trainer_and_an_operator_reach_every_rank(endless, tmp_path, flags, names):
    tuned = perturbed(endless, tmp_path / "tuned", 0)
    adapter = save_adapter(endless, tmp_path / "adapter", target_modules="all-linear")
    more = ["--import-root", tmp_path, "--weight-snapshots", 1]
    more += ["--load-balance-method", "round_robin"]
    with (
        Trainer(endless) as trainer,
        Server(
            endless, tmp_path, *flags.split(), *more, "--no-auth", key=None, env=LOOPBACK
        ) as server,
    ):

        def all_serve(label, logprobs, **fields):
            for _ in range(2):
                assert_serves(server, label, logprobs, **fields)

        def trainer_logprobs(tokens):
            return trainer.call("logprobs", tokens=tokens)

        http = server.http
        assert set(server.children()) == {*names, "front", "admin"}
        server.create("/adapters", name="a", source=str(adapter))
        all_serve("default", adapted(endless, adapter).logprobs, lora_path="a")

        server.create("/weight-versions", version="disk", model_path=str(tuned))
        all_serve("disk", Reference(tuned).logprobs)
        bad = tensors_of(endless, UP, NORM) | {NORM: torch.full([64], torch.nan)}
        assert http.post("/update_weights_from_tensor", json=payload(bad)).status_code == 400
        all_serve("disk", Reference(tuned).logprobs)

        trainer.join(http, "trainer", world_size=5)
        trainer.call("train", seed=1)
        everything = list(trainer.call("describe"))
        assert trainer.push(http, "trainer", everything, weight_version="sent").status_code == 200
        all_serve("sent", trainer_logprobs)
        read = http.post("/get_weights_by_name", json={"name": UP, "truncate_size": 2})
        assert read.json() == trainer.call("values", name=UP)

        for route in "release", "resume":
            assert http.post(f"/{route}_memory_occupation", json={}).status_code == 200
        profile = server.create("/profiles", num_steps=50)
        all_serve("sent", trainer_logprobs)
        assert server.admin.post(f"/profiles/{profile['id']}/stop").json()["summary"]["steps"] == 12
        trace = server.admin.get(f"/profiles/{profile['id']}/trace").content
        events = json.loads(gzip.decompress(trace) if trace[0] == 31 else trace)["traceEvents"]
        pids = {event["pid"] for event in events if event.get("name") == "decode step"}
        assert pids == {server.children()[name].pid for name in names}

        before = checksum(server)
        held = [send_and_hold(server, endless_body()) for _ in range(2)]
        wait_for(lambda: server.get("/status")["running_requests"] == 2)
        old = server.children()
        server.kill(names[-1])
        wait_for(lambda: server.restarts(names[-2]) and len(server.children()) == 6)
        assert not old[names[-2]].is_running()
        assert old["engine"].is_running() == ("--dp" in flags)
        for connection in held:
            connection.close()
        last = {"data_parallel_rank": 1 if "--dp" in flags else 0, "input_ids": [5]}
        last["sampling_params"] = {"max_new_tokens": 1}
        wait_for(lambda: http.post("/generate", json=last).is_success)
        all_serve("sent", trainer_logprobs)
        assert checksum(server) == before
        assert server.admin.post("/weight-versions/default/activate").json()["active"]
        all_serve("default", Reference(endless).logprobs)


def test_replicas_share_load_and_one_serves_while_the_other_is_down(endless, tmp_path):
    with Server(endless, tmp_path, "--dp-size", 2) as server:
        key = server.new_key()
        prompts = [[token] * 200 for token in range(5, 9)]
        cached = [server.generate(key, p).json()["meta_info"]["cached_tokens"] for p in prompts * 2]
        assert cached == [0] * 4 + [199] * 4
        held = [send_and_hold(server, endless_body()) for _ in range(6)]
        running = "sglang:num_running_reqs"
        wait_for(lambda: value(scrape(server), running) == 6)
        assert [value(scrape(server), running, dp_rank=rank) for rank in "01"] == [3, 3]
        assert server.create("/cache-flushes")["tokens_freed"] >= 4 * 200

        server.kill("engine")
        wait_for(lambda: value(scrape(server), running, dp_rank="0") == 0)
        assert all(server.generate(key, p).status_code == 200 for p in prompts)
        assert server.http.get("/ready").status_code == 200
        assert value(scrape(server), running, dp_rank="1") >= 3
        for connection in held:
            connection.close()
        assert server.usage(key)["requests"] == 12


def test_a_replica_that_lost_its_weights_serves_nobody_until_it_gets_a_full_update(tiny, tmp_path):
    tuned = perturbed(tiny, tmp_path / "tuned", 0)
    flags = ["--dp", 2, "--no-auth"]
    with Server(tiny, tmp_path, *flags, "--load-balance-method", "round_robin", key=None) as server:

        def push(*names):
            return server.http.post(
                "/update_weights_from_tensor", json=payload(tensors_of(tuned, *names))
            )

        def serving_replicas():
            body = {"input_ids": [7], "sampling_params": {"max_new_tokens": 1}}
            return {server.post("/generate", **body)["meta_info"]["dp_rank"] for _ in range(4)}

        adapter = save_adapter(tiny, server.data / "adapter")
        server.create("/adapters", name="a", source=str(adapter), pinned=True)
        assert push().is_success and serving_replicas() == {0, 1}
        server.kill("engine-dp1")
        wait_for(lambda: value(scrape(server), "appliance_weights_lost", dp_rank="1"))
        wait_for(lambda: value(scrape(server), "appliance_adapters_on_device", dp_rank="1"))
        assert "send a whole update" in push(NORM).text and serving_replicas() == {0}
        assert push().is_success and serving_replicas() == {0, 1}


@contextmanager
def second_node(model, folder, *flags):
    folder.mkdir()
    port = free_port()
    node_flags = ["--node-rank", 1, "--device", "cpu", "--data-dir", folder]
    line = [sys.executable, "-m", "appliance", "serve", model, *flags, *node_flags, "--port", port]
    with (folder / "log").open("w") as log:
        env = environment(OMP_NUM_THREADS="1")
        process = subprocess.Popen([*map(str, line)], cwd=ROOT, env=env, stdout=log, stderr=log)
    try:
        yield process, f"http://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


def nodes(size):
    return "--tp", size, "--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}"


def test_two_nodes_serve_balance_and_rendezvous_again_after_one_is_lost(tmp_path):
    sizes = {"num_experts": 6, "max_position_embeddings": 200_000}
    model = tmp_path / "model"
    reference = save_family(model, "qwen3 moe", **sizes)
    flags = *nodes(2), "--enable-eplb", "--eplb-rebalance-num-iterations", 4
    flags += "--ep-num-redundant-experts", 2
    with (
        second_node(model, tmp_path / "second", *flags) as (second, url),
        Server(model, tmp_path / "first", *flags, "--no-auth", key=None) as server,
    ):
        assert httpx.get(f"{url}/ready").status_code == 200
        assert httpx.get(f"{url}/v1/models").status_code == 404
        assert server.http.post("/start_expert_distribution_record").status_code == 200
        for _ in range(3):
            assert_serves(server, "default", reference.logprobs)
        assert server.http.post("/dump_expert_distribution_record").status_code == 200
        (dump,) = (server.data / "experts").iterdir()
        assert torch.load(dump)["logical_count"].shape == (18, 3, 6)
        samples = scrape(server)
        assert value(samples, "appliance_expert_moves_total") > 0
        for steps in "10", "100", "1000":
            assert 0.5 < value(samples, "appliance_expert_balance", steps=steps) < 1

        second.kill()
        wait_for(lambda: server.http.get("/ready").status_code == 503)
        with second_node(model, tmp_path / "again", *flags):
            wait_for(lambda: server.restarts("engine"))
            assert_serves(server, "default", reference.logprobs)


@pytest.mark.parametrize("differs", ["the checkpoint", "kv_dtype"])
def test_nodes_that_disagree_both_end_with_the_reason(tiny, tmp_path, differs):
    flags = nodes(2)
    model = perturbed(tiny, tmp_path / "other", 0) if "check" in differs else tiny
    node_flags = ["--kv-cache-dtype", "fp8"] if differs == "kv_dtype" else []
    with second_node(model, tmp_path / "second", *flags, *node_flags) as (second, _):
        first_flags = "--port", 0, "--admin-port", 0, "--data-dir", tmp_path / "first"
        first = command("serve", tiny, *flags, *first_flags, "--device", "cpu")
        assert first.returncode == second.wait(60) == 1
    for log in first.stderr, (tmp_path / "second/log").read_text():
        assert re.search(f"disagree\\s+on\\s+{differs}", log) and "Traceback" not in log
