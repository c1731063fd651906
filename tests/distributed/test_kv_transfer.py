"""A prefill worker and a decode worker, called as a gateway calls them."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import count
from types import SimpleNamespace

import msgspec
import pytest

from appliance.kv_cache.transfer import messages
from appliance.protocol.channel import Channel
from tests.support.engine import random_prompt
from tests.support.families import save_family
from tests.support.metrics import scrape, value
from tests.support.server import Server, free_port, wait_for

pytestmark = pytest.mark.long
QUEUES = "prefill_bootstrap", "prefill_inflight", "decode_prealloc", "decode_transfer"
COMMON = "--disaggregation-secret", "s3cret", "--disaggregation-timeout", 4, "--tp", 2


class Wire:
    """Between the two workers. It cuts the next connection after `limit` bytes of the answer."""

    def __init__(self, target):
        self.listener, self.target, self.limit = (
            socket.create_server(("127.0.0.1", 0)),
            target,
            None,
        )
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while near := self.listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", self.target))
                for ends in (near, far, None), (far, near, self.limit):
                    threading.Thread(target=self.pump, args=ends, daemon=True).start()

    def pump(self, source, sink, limit):
        with suppress(OSError):
            while (limit is None or limit > 0) and (data := source.recv(1024)):
                sink.sendall(data)
                limit = limit and limit - len(data)
        for end in source, sink:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("pair"), free_port()
    reference, wire = save_family(home / "model", "gemma2"), Wire(port)
    disk = "--hicache-storage-backend", "file", "--hicache-storage-dir", home / "cache", "--no-auth"
    first = "--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", port
    second = "--disaggregation-mode", "decode", "--disaggregation-peer", f"127.0.0.1:{wire.port}"
    second += ("--disaggregation-decode-enable-offload-kvcache",)
    with ExitStack() as stack, wire.listener:
        prefill, decode = (
            stack.enter_context(
                Server(home / "model", home / own[1], *own, *COMMON, *disk, key=None)
            )
            for own in (first, second)
        )
        yield SimpleNamespace(**locals(), rooms=count())


@pytest.fixture(autouse=True)
def nothing_is_left(pair):
    yield
    for server in pair.prefill, pair.decode:
        server.wait_until_idle()
        wait_for(lambda s=server: not any(metric(s, f"sglang:num_{q}_queue_reqs") for q in QUEUES))
        assert "Traceback" not in server.log and not server.restarts("engine")


def metric(server, name, **labels):
    return value(scrape(server), name, **labels)


def body(pair, prompt, tokens=6):
    return {
        "input_ids": prompt,
        "sampling_params": {"max_new_tokens": tokens, "temperature": 0, "ignore_eos": True},
        "bootstrap_host": "127.0.0.1",
        "bootstrap_port": pair.wire.port,
        "bootstrap_room": next(pair.rooms),
    }


def both(pair, sent, **to_decode):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(pair.prefill.http.post, "/generate", json=sent)
        return pair.decode.http.post("/generate", json=sent | to_decode), first.result()


def test_the_decode_worker_computes_only_the_last_page_and_gives_the_same_tokens(pair):
    prompts = [random_prompt(length, length) for length in (100, 97, 96, 5, 300)]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda prompt: both(pair, body(pair, prompt)), prompts))
    for prompt, (decoded, prefilled) in zip(prompts, replies, strict=True):
        assert decoded.json()["output_ids"] == (expected := pair.reference.greedy(prompt, 6))
        assert prefilled.json()["output_ids"] == expected[:1]
        assert decoded.json()["meta_info"]["cached_tokens"] == 0
    pages = sum((len(prompt) - 1) // 16 for prompt in prompts)
    assert metric(pair.decode, "appliance_tier_pages_total", event="restored") == pages
    for server, kind in (pair.prefill, "prefill"), (pair.decode, "decode"):
        assert metric(server, "sglang:kv_transfer_latency_ms_count", engine_type=kind) == 5


def test_a_next_turn_finds_the_decode_workers_pages_on_the_disk(pair):
    prompt, written = random_prompt(20, 7), len(list(pair.home.glob("cache/pages/*/*/*/*")))
    turn = prompt + both(pair, body(pair, prompt, 29))[0].json()["output_ids"] + [5, 6]
    wait_for(lambda: len(list(pair.home.glob("cache/pages/*/*/*/*"))) == written + 3)
    decoded, _ = both(pair, body(pair, turn))
    assert decoded.json()["meta_info"]["cached_tokens"] == 48
    assert decoded.json()["output_ids"] == pair.reference.greedy(turn, 6)


def test_a_partner_that_never_comes_fails_that_request_alone(pair):
    with ThreadPoolExecutor() as pool:
        lonely = [
            pool.submit(server.http.post, "/generate", json=body(pair, random_prompt(60, 8)))
            for server in (pair.prefill, pair.decode)
        ]
        wait_for(lambda: metric(pair.prefill, "sglang:num_prefill_bootstrap_queue_reqs"))
        wait_for(lambda: metric(pair.decode, "sglang:num_decode_prealloc_queue_reqs"))
        assert both(pair, body(pair, random_prompt(60, 9)))[0].status_code == 200
    for server, reply in zip((pair.prefill, pair.decode), lonely, strict=True):
        assert reply.result().status_code == 502 and "within 4 s" in reply.result().text
        assert metric(server, "sglang:num_bootstrap_failed_reqs_total") == 1


def test_a_transfer_that_breaks_fails_both_halves_and_leaves_no_wrong_page(pair):
    prompt, pair.wire.limit = random_prompt(200, 10), 30_000
    replies, pair.wire.limit = both(pair, body(pair, prompt)), None
    assert [(r.status_code, "during the transfer" in r.text) for r in replies] == [(502, True)] * 2
    assert metric(pair.decode, "sglang:num_transfer_failed_reqs_total") == 1
    assert both(pair, body(pair, prompt))[0].json()["output_ids"] == pair.reference.greedy(
        prompt, 6
    )


def test_another_prompt_or_secret_gets_no_pages(pair):
    decoded, _ = both(pair, body(pair, random_prompt(40, 11)), input_ids=random_prompt(40, 12))
    assert decoded.status_code == 502 and "another request" in decoded.text
    deep = b"\x82\xa1x" + b"\x91" * 100_000
    for junk in b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\1\xc1", len(deep).to_bytes(4) + deep, None:
        with socket.create_connection(("127.0.0.1", pair.port)) as end:
            channel = Channel(end, msgspec.msgpack.Decoder(messages.ToDecode))
            proof = messages.prove("another", "decode", channel.receive().nonce)
            end.sendall(junk) if junk else channel.send(
                messages.PageRequest(
                    proof=proof,
                    nonce=b"",
                    bootstrap_room=0,
                    prompt_hash=b"",
                    kv_format="",
                    weights_fingerprint="",
                    first_page=0,
                    num_pages=1,
                )
            )
            answer = channel.receive()
            assert answer is None if junk else "secret" in answer.reason


def test_a_room_finds_its_replica(tiny, tmp_path):
    port = next(p for p in iter(free_port, None) if _is_free(p + 1))
    first = "--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", port, "--dp", 2
    second = "--disaggregation-mode", "decode", "--disaggregation-peer", f"127.0.0.1:{port}"
    with (
        Server(tiny, tmp_path / "p", *first) as prefill,
        Server(tiny, tmp_path / "d", *second) as decode,
    ):
        pair = SimpleNamespace(
            prefill=prefill, decode=decode, wire=SimpleNamespace(port=port), rooms=count()
        )
        assert all(both(pair, body(pair, random_prompt(40, i)))[0].is_success for i in range(2))
        for rank in "01":
            assert metric(prefill, "sglang:kv_transfer_latency_ms_count", dp_rank=rank) == 1


def _is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
