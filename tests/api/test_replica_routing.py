"""Replica pins and bootstrap rooms, as far as one worker with no disaggregation shows them."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from appliance.frontend.api.sglang.request import GenerateRequest
from appliance.frontend.inputs.bootstrap_rooms import bootstrap_rooms
from appliance.frontend.inputs.job import Job
from appliance.frontend.inputs.replica_routing import JobRouter
from appliance.frontend.outputs.detokenizer import TextOptions
from appliance.protocol.request import BootstrapRoom, Request, Sampling
from appliance.web.errors import ApiError
from tests.support.families import EXPERTS
from tests.support.models import save_model
from tests.support.server import Server

BODIES = {
    "/generate": {"text": "a", "sampling_params": {"max_new_tokens": 1}},
    "/v1/completions": {"prompt": "a", "max_tokens": 1},
    "/v1/chat/completions": {"messages": "a", "max_tokens": 1},
    "/v1/responses": {"input": "a", "max_output_tokens": 1},
}


def rooms_for(host, port, room, prompts=1, n=1):
    fields = {"bootstrap_host": host, "bootstrap_port": port, "bootstrap_room": room}
    return bootstrap_rooms(GenerateRequest.read(fields), prompts, n)


def test_bootstrap_rooms():
    assert rooms_for("Prefill", None, 0) == [BootstrapRoom(0, "prefill:8998")]
    assert rooms_for("::1", 9, 5) == rooms_for("[::1]", 9, 5) == [BootstrapRoom(5, "[::1]:9")]
    assert rooms_for("a", 9, 2**64 - 1, prompts=2) == [
        BootstrapRoom(2**64 - 1, "a:9"),
        BootstrapRoom(0, "a:9"),
    ]
    assert rooms_for(["a", "b"], [9, None], [7, 3], prompts=2) == [
        BootstrapRoom(7, "a:9"),
        BootstrapRoom(3, "b:8998"),
    ]
    assert rooms_for(["a"] * 3, [9] * 3, [4, 5, 6], n=3) == [BootstrapRoom(4, "a:9")]


def test_the_fake_host_means_no_room_and_only_with_room_zero():
    assert rooms_for("2.2.2.2", None, 0) == rooms_for("2.2.2.2", 8998, 0, prompts=3) == []
    assert rooms_for("2.2.2.2", None, 1) == [
        BootstrapRoom(1, "2.2.2.2:8998")
    ]  # Which is then no peer.


@pytest.mark.parametrize("room", [None, [1, None], [1, 1], [1, 2, 3]])
def test_each_prompt_needs_one_room(room):
    with pytest.raises(ApiError, match="bootstrap_room"):
        rooms_for("a", 9, room, prompts=2)


def test_each_worker_takes_its_own_part_of_a_disaggregated_request():
    fields = {"bootstrap_host": "a", "bootstrap_port": 9, "bootstrap_room": 5}
    job = Job(Request(id=0, prompt=[1], sampling=Sampling(max_tokens=8), n=2), TextOptions(), "m")
    exchange = SimpleNamespace(path="/generate", is_proxied=False)

    def part_of(mode):
        config = SimpleNamespace(disaggregation_mode=mode, peers=["a:9"])
        router = JobRouter(config, SimpleNamespace(replicas=[None, None]))
        (routed,) = router.route([job], GenerateRequest.read(fields), exchange)
        return routed.request

    prefill = part_of("prefill")
    assert (prefill.bootstrap_room, prefill.replica) == (BootstrapRoom(5), 1)
    assert (prefill.n, prefill.sampling.max_tokens) == (1, 1)
    decode = part_of("decode")
    assert decode.bootstrap_room == BootstrapRoom(5, "a:9")
    assert (decode.n, decode.sampling.max_tokens) == (2, 8)


@pytest.mark.parametrize("path", BODIES)
def test_a_plain_worker_has_one_replica_and_no_rooms(server, path):
    unset = dict.fromkeys(["bootstrap_host", "bootstrap_port", "bootstrap_room"])
    server.post(path, **BODIES[path], **unset, data_parallel_rank=0)
    for field, value in [
        ("data_parallel_rank", 1),
        ("routed_dp_rank", -1),
        ("bootstrap_room", 0),
        ("bootstrap_port", 8998),
    ]:
        reply = server.http.post(path, json=BODIES[path] | {field: value})
        assert (reply.status_code, reply.json()["param"]) == (400, field)


def test_what_is_off_says_how_to_switch_it_on(server):
    for path, flag in [
        ("/clear_hicache_storage_backend", "--hicache-storage-backend"),
        ("/hicache/storage-backend/clear", "--hicache-storage-backend"),
        ("/start_expert_distribution_record", "--expert-distribution-recorder-mode"),
    ]:
        reply = server.admin.post(server.url + path)
        assert (reply.status_code, flag in reply.text) == (400, True), reply.text


@pytest.mark.long
def test_the_recorder_and_the_disk_tier_answer_their_routes(tmp_path):
    model = save_model(tmp_path / "model", "mixtral", **EXPERTS)
    flags = ["--expert-distribution-recorder-mode", "stat", "--enable-hierarchical-cache"]
    with Server(model, tmp_path, *flags, "--hicache-storage-backend", "file") as server:

        def call(path):
            reply = server.admin.post(server.url + path)
            assert reply.status_code == 200, reply.text
            return reply.text.splitlines()

        call("/start_expert_distribution_record")
        server.post("/generate", input_ids=[7] * 40, sampling_params={"max_new_tokens": 2})
        call("/stop_expert_distribution_record")
        _, file = call("/dump_expert_distribution_record")
        assert (server.data / "experts" / Path(file).name).is_file()
        call("/clear_hicache_storage_backend")
        assert server.get("/cache-flushes")["data"][0]["tiers"] == ["disk"]
        actions = {entry["action"] for entry in server.get("/audit")["data"]}
        assert {"experts.start", "experts.stop", "experts.dump", "cache.flush"} <= actions
