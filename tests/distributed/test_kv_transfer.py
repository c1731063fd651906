"""A prefill worker and a decode worker, called as a gateway calls them."""

import hmac
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from hashlib import sha256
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


class Proxy:
    """A TCP proxy between the workers, which can cut connections after `limit` bytes of answer."""

    def __init__(self, target_port):
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.limit = None
        self._target_port = target_port
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                decode, _ = self.listener.accept()
                prefill = socket.create_connection(("127.0.0.1", self._target_port))
                for arguments in (decode, prefill, None), (prefill, decode, self.limit):
                    threading.Thread(target=self._forward, args=arguments, daemon=True).start()

    def _forward(self, source, sink, limit):
        num_forwarded = 0
        with suppress(OSError):
            while limit is None or num_forwarded < limit:
                data = source.recv(1024)
                if not data:
                    break
                sink.sendall(data)
                num_forwarded += len(data)
        for sock in source, sink:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Both workers, with a disk tier in common."""
    folder = tmp_path_factory.mktemp("pair")
    model = folder / "model"
    reference = save_family(model, "gemma2")
    port = free_port()
    proxy = Proxy(port)
    disk = "--hicache-storage-backend", "file", "--hicache-storage-dir", folder / "cache"
    disk += "--hicache-storage-prefetch-policy", "wait_complete"  # The model is faster than a disk.
    common = *COMMON, *disk, "--no-auth"
    prefill_flags = "--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", port
    decode_flags = (
        *("--disaggregation-mode", "decode"),
        *("--disaggregation-peer", f"127.0.0.1:{proxy.port}"),
        "--disaggregation-decode-enable-offload-kvcache",
    )
    with (
        proxy.listener,
        Server(model, folder / "prefill", *prefill_flags, *common, key=None) as prefill,
        Server(model, folder / "decode", *decode_flags, *common, key=None) as decode,
    ):
        yield SimpleNamespace(
            prefill=prefill,
            decode=decode,
            proxy=proxy,
            port=port,
            folder=folder,
            reference=reference,
            rooms=count(),
        )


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
        "bootstrap_port": pair.proxy.port,
        "bootstrap_room": next(pair.rooms),
    }


def send_to_both(pair, sent, **to_decode):
    """Sends a request to both workers. Returns the decode worker's reply, and then the other."""
    with ThreadPoolExecutor() as pool:
        first = pool.submit(pair.prefill.http.post, "/generate", json=sent)
        return pair.decode.http.post("/generate", json=sent | to_decode), first.result()


@contextmanager
def connect(pair):
    """A bare connection to the prefill worker: its socket, its channel and the challenge."""
    with socket.create_connection(("127.0.0.1", pair.port)) as sock:
        channel = Channel(sock, msgspec.msgpack.Decoder(messages.ToDecode))
        yield sock, channel, channel.receive()


def page_request(proof):
    return messages.PageRequest(
        proof=proof,
        nonce=b"",
        bootstrap_room=0,
        prompt_hash=b"",
        kv_format="",
        weights_fingerprint="",
        first_page=0,
        num_pages=1,
    )


def test_the_decode_worker_computes_only_the_last_page_and_gives_the_same_tokens(pair):
    prompts = [random_prompt(length, length) for length in (100, 97, 96, 5, 300)]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda prompt: send_to_both(pair, body(pair, prompt)), prompts))
    for prompt, (decoded, prefilled) in zip(prompts, replies, strict=True):
        expected = pair.reference.greedy(prompt, 6)
        assert decoded.json()["output_ids"] == expected
        assert prefilled.json()["output_ids"] == expected[:1]
        assert decoded.json()["meta_info"]["cached_tokens"] == 0
    pages = sum((len(prompt) - 1) // 16 for prompt in prompts)
    assert metric(pair.decode, "appliance_tier_pages_total", event="restored") == pages
    for server, kind in (pair.prefill, "prefill"), (pair.decode, "decode"):
        assert metric(server, "sglang:kv_transfer_latency_ms_count", engine_type=kind) == 5


def test_a_next_turn_finds_the_decode_workers_pages_on_the_disk(pair):
    def num_files():
        return len(list(pair.folder.glob("cache/pages/*/*/*/*")))

    prompt = random_prompt(20, 7)
    num_before = num_files()
    first_reply, _ = send_to_both(pair, body(pair, prompt, 29))
    turn = prompt + first_reply.json()["output_ids"] + [5, 6]
    wait_for(lambda: num_files() == num_before + 3)
    decoded, _ = send_to_both(pair, body(pair, turn))
    assert decoded.json()["meta_info"]["cached_tokens"] == 48
    assert decoded.json()["output_ids"] == pair.reference.greedy(turn, 6)


def test_a_worker_that_never_comes_fails_that_request_alone(pair):
    with ThreadPoolExecutor() as pool:
        unpaired = [
            pool.submit(server.http.post, "/generate", json=body(pair, random_prompt(60, 8)))
            for server in (pair.prefill, pair.decode)
        ]
        wait_for(lambda: metric(pair.prefill, "sglang:num_prefill_bootstrap_queue_reqs"))
        wait_for(lambda: metric(pair.decode, "sglang:num_decode_prealloc_queue_reqs"))
        assert send_to_both(pair, body(pair, random_prompt(60, 9)))[0].status_code == 200
    for server, reply in zip((pair.prefill, pair.decode), unpaired, strict=True):
        assert reply.result().status_code == 502 and "within 4 s" in reply.result().text
        assert metric(server, "sglang:num_bootstrap_failed_reqs_total") == 1


def test_a_transfer_that_breaks_fails_both_halves_and_leaves_no_wrong_page(pair):
    prompt = random_prompt(200, 10)
    pair.proxy.limit = 30_000
    replies = send_to_both(pair, body(pair, prompt))
    pair.proxy.limit = None
    for reply in replies:
        assert reply.status_code == 502
        assert "during the transfer" in reply.text
    assert metric(pair.decode, "sglang:num_transfer_failed_reqs_total") == 1
    decoded, _ = send_to_both(pair, body(pair, prompt))
    assert decoded.json()["output_ids"] == pair.reference.greedy(prompt, 6)


def test_another_prompt_or_secret_gets_no_pages(pair):
    decoded, _ = send_to_both(
        pair, body(pair, random_prompt(40, 11)), input_ids=random_prompt(40, 12)
    )
    assert decoded.status_code == 502 and "another request" in decoded.text
    with connect(pair) as (_, channel, challenge):
        channel.send(page_request(messages.prove("another", "decode", challenge.nonce)))
        assert "secret" in channel.receive().reason


def test_a_connection_that_sends_junk_is_closed(pair):
    deep = b"\x82\xa1x" + b"\x91" * 100_000
    for junk in b"GET / HTTP/1.1\r\n\r\n", b"\0\0\0\1\xc1", len(deep).to_bytes(4) + deep:
        with connect(pair) as (sock, channel, _):
            sock.sendall(junk)
            assert channel.receive() is None


def test_a_decode_worker_of_the_first_release_is_told_that_the_kv_differs(pair):
    """The messages are written out as release 0.1.0 sends and reads them."""
    prompt = random_prompt(40, 13)
    sent = body(pair, prompt)
    with (
        ThreadPoolExecutor() as pool,
        socket.create_connection(("127.0.0.1", pair.port)) as sock,
    ):
        prefilled = pool.submit(pair.prefill.http.post, "/generate", json=sent)
        channel = Channel(sock, msgspec.msgpack.Decoder())
        challenge = channel.receive()
        assert challenge["type"] == "Challenge"
        channel.send(
            {
                "type": "Want",
                "proof": hmac.digest(b"s3cret", b"decode" + challenge["nonce"], "sha256"),
                "nonce": bytes(16),
                "room": sent["bootstrap_room"],
                "prompt": sha256(msgspec.msgpack.encode(([], "", [], prompt))).digest(),
                "kv_format": "that of 0.1.0",
                "weights": "",
                "first": 0,
                "count": 2,
            }
        )
        answer = channel.receive()
        while answer == {"type": "Wait", "has_come": False}:
            answer = channel.receive()
    assert answer["type"] == "Refusal"
    assert "KV differs" in answer["reason"]
    assert prefilled.result().status_code == 502


def test_a_bootstrap_room_finds_its_replica(tiny, tmp_path):
    port = next(p for p in iter(free_port, None) if _is_free(p + 1))
    first = "--disaggregation-mode", "prefill", "--disaggregation-bootstrap-port", port, "--dp", 2
    second = "--disaggregation-mode", "decode", "--disaggregation-peer", f"127.0.0.1:{port}"
    with (
        Server(tiny, tmp_path / "p", *first) as prefill,
        Server(tiny, tmp_path / "d", *second) as decode,
    ):
        pair = SimpleNamespace(
            prefill=prefill, decode=decode, proxy=SimpleNamespace(port=port), rooms=count()
        )
        assert all(
            send_to_both(pair, body(pair, random_prompt(40, i)))[0].is_success for i in range(2)
        )
        for rank in "01":
            assert metric(prefill, "sglang:kv_transfer_latency_ms_count", dp_rank=rank) == 1


def _is_free(port):
    with suppress(OSError), socket.create_server(("127.0.0.1", port)):
        return True
