"""The KV events that a router subscribes to, and the routes of KV offloading."""

import json

import msgspec
import pytest
import zmq

from tests.support.engine import random_prompt
from tests.support.metrics import scrape, value
from tests.support.server import Server, wait_for

pytestmark = pytest.mark.long


@pytest.mark.parametrize("encoding", ["maps", "arrays"])
def test_events_replay_and_load_figures(tiny, tmp_path, tmp_path_factory, encoding):
    sockets = tmp_path_factory.mktemp("z")
    endpoints = {
        name: f"ipc://{sockets}/{name[0]}"
        for name in ("endpoint", "replay_endpoint", "load_endpoint")
    }
    config = json.dumps(endpoints | {"publisher": "zmq", "topic": "kv", "encoding": encoding})
    flags = "--kv-events-config", config, "--max-total-tokens", 64
    with Server(tiny, tmp_path, *flags) as server, zmq.Context() as context:
        context.linger = 0
        context.rcvtimeo = 30_000
        with (
            context.socket(zmq.SUB) as subscriber,
            context.socket(zmq.SUB) as loads,
            context.socket(zmq.DEALER) as replay,
        ):
            for socket, address in zip(
                (subscriber, replay, loads), endpoints.values(), strict=True
            ):
                socket.connect(address)
            subscriber.subscribe(b"kv")
            loads.subscribe(b"kv")
            figures = [msgspec.msgpack.decode(loads.recv_multipart()[1]) for _ in range(2)][1]
            assert (figures["kv_total_blocks"], figures["request_active_slots"]) == (4, 0)

            prompt = random_prompt(49, 0)
            keys = [server.new_key(), server.new_key()]
            for key, length in (keys[0], 33), (keys[0], 49), (keys[1], 49):
                assert server.generate(key, prompt[:length], 1).status_code == 200
            server.create("/cache-flushes")
            frames = [subscriber.recv_multipart() for _ in range(4)]
            assert [frame[:2] for frame in frames] == [[b"kv", n.to_bytes(8)] for n in range(4)]
            events = [e for frame in frames for e in msgspec.msgpack.decode(frame[2])[1]]
            if encoding == "maps":
                assert events[0].keys() >= {"type", "block_hashes", "token_ids", "medium"}
                events = [[v for k, v in event.items() if k != "medium"] for event in events]
            first, longer, evicted, others, cleared = events
            assert first == ["BlockStored", first[1], None, prompt[:32], 16, None]
            assert longer[2:4] == [first[1][1], prompt[32:48]]
            assert evicted == ["BlockRemoved", (first[1] + longer[1])[::-1]]
            assert others[3] == prompt[:48] and set(others[1]).isdisjoint(evicted[1])
            assert cleared == ["AllBlocksCleared"]

            replay.send_multipart([b"junk"])
            replay.send_multipart([b"", (2).to_bytes(8)])
            head = [b"", b"kv"] if encoding == "maps" else [b""]
            expected = [head + frame[1:] for frame in frames[2:]] + [[*head, b"\xff" * 8, b""]]
            assert [replay.recv_multipart() for _ in range(3)] == expected
        assert server.admin.post("/cache-flushes", json={"tiers": ["host"]}).status_code == 400


def test_the_disk_tier_outlasts_a_restart_until_it_is_cleared(tiny, tmp_path):
    flags = "--enable-hierarchical-cache", "--hicache-storage-backend", "file", "--no-auth"

    def num_cached_tokens():
        params = {"max_new_tokens": 1}
        reply = server.post("/generate", input_ids=random_prompt(70, 0), sampling_params=params)
        return reply["meta_info"]["cached_tokens"]

    with Server(tiny, tmp_path, *flags, key=None) as server:
        assert (num_cached_tokens(), num_cached_tokens()) == (0, 69)
        server.create("/cache-flushes", tiers=["device"])
        assert num_cached_tokens() == 64
        wait_for(lambda: value(scrape(server), "appliance_tier_pages_total", event="written") == 4)
    with Server(tiny, tmp_path, *flags, key=None) as server:
        assert num_cached_tokens() == 64
        wait_for(lambda: value(scrape(server), "appliance_host_cache_tokens") == 64)
        server.create("/cache-flushes", tiers=["device", "host"])
        assert server.http.post("/clear_hicache_storage_backend").status_code == 200
        assert num_cached_tokens() == 0
