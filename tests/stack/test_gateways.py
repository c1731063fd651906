"""The real smg and sglang-router gateways in front of real appliances."""

import re
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import psutil
import pytest
from transformers import AutoTokenizer

from tests.support.gateways import Gateway, grpc_address
from tests.support.models import ROWS, Reference
from tests.support.server import KEY, ROOT, Server, bearer, events, free_port, wait_for

pytestmark = [pytest.mark.stack, pytest.mark.long]
IDS = list(range(100, 170))
CHAT = "/v1/chat/completions"
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
MESSAGES = [{"role": "user", "content": "The quick brown fox jumps over the lazy dog. " * 3}]


def failover_flags():
    """Those that the manual recommends."""
    return re.search(r"FAILOVER='(.*?)'", (ROOT / "docs/gateways.md").read_text(), re.S)[1].split()


def appliance(model, folder, *flags):
    shared = "--served-model-name", "tiny", "--grpc-port", 0, "--trusted-network", "127.0.0.1"
    return Server(model, folder, *shared, *flags)


def addresses(protocol, *servers):
    return [s.url if protocol == "http" else f"grpc://{grpc_address(s)}" for s in servers]


@pytest.fixture(scope="module")
def reference(tiny):
    return Reference(tiny)


@pytest.fixture(scope="module")
def servers(tiny, tmp_path_factory):
    with ExitStack() as stack:
        folders = [tmp_path_factory.mktemp(name) for name in ("first", "second")]
        yield [stack.enter_context(appliance(tiny, folder)) for folder in folders]


def usage_totals(server):
    rows = server.get("/usage", group_by="none")["data"] or [{}]
    return [rows[0].get(name, 0) for name in ("requests", "prompt_tokens", "completion_tokens")]


def usage_since(server, before):
    return [now - then for now, then in zip(usage_totals(server), before, strict=True)]


def transfers(server):
    counts = re.findall(r"kv_transfer_latency_ms_count\S* (\S+)", server.http.get("/metrics").text)
    return sum(map(float, counts))


def generate(gateway, ids=IDS, params=None, **body):
    body |= {"model": "tiny", "input_ids": ids, "sampling_params": GREEDY | (params or {})}
    reply = gateway.http.post("/generate", json=body)
    assert reply.status_code == 200, reply.text
    return reply.json() if isinstance(reply.json(), list) else [reply.json()]


def check_replies(gateway, tiny, reference):
    """Five requests, of which one has two samples."""
    for ids in IDS, IDS[:3]:
        assert generate(gateway, ids)[0]["output_ids"] == reference.greedy(ids, 8)
    tokenizer = AutoTokenizer.from_pretrained(tiny)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    others = [i for i in range(ROWS) if not re.fullmatch("[a-h]+", tokenizer.decode(i))]

    def letters(logits, tokens):
        logits[others] = -1e9
        return logits

    expected = tokenizer.decode(reference.greedy(prompt, 8, letters))
    body = {"model": "tiny", "messages": MESSAGES, "temperature": 0, "max_tokens": 8}
    body |= {"regex": "[a-h]{99}"}
    reply = gateway.http.post(CHAT, json=body).json()
    assert reply["choices"][0]["message"]["content"] == expected, reply
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["total_tokens"]) == (
        len(prompt),
        len(prompt) + 8,
    )
    chunks = events(gateway.http.post(CHAT, json=body | {"stream": True}))
    deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
    assert "".join(delta.get("content") or "" for delta in deltas) == expected
    several = gateway.http.post(CHAT, json=body | {"n": 2}).json()
    assert [choice["message"]["content"] for choice in several["choices"]] == [expected] * 2, (
        several
    )
    refused = gateway.http.post(CHAT, json=body | {"messages": MESSAGES * 30})
    assert refused.status_code == 400, refused.text


@pytest.mark.parametrize(
    ("name", "protocol"), [("smg", "http"), ("smg", "grpc"), ("sglang-router", "http")]
)
def test_a_gateway_routes_to_both_appliances(servers, tiny, reference, tmp_path, name, protocol):
    flags = (
        "--policy",
        "round_robin",
        "--worker-urls",
        *addresses(protocol, *servers),
        "--api-key",
        KEY,
    )
    before = [*map(usage_totals, servers)]
    with Gateway(name, tmp_path, *flags) as gateway:
        check_replies(gateway, tiny, reference)
        workers = gateway.http.get("/workers").json()["workers"]
        assert name != "smg" or {worker["runtime_type"] for worker in workers} == {"sglang"}
        # Over HTTP it calls with its key, which lacks the scope.
        assert gateway.http.post("/flush_cache").status_code == (206 if protocol == "http" else 200)
    wait_for(lambda: sum(usage_since(s, b)[0] for s, b in zip(servers, before, strict=True)) == 5)
    assert all(usage_since(server, then)[0] for server, then in zip(servers, before, strict=True))
    assert not any("Traceback" in server.log for server in servers)


def test_smg_with_no_key_of_its_own_passes_any_tenants_key_on(tiny, tmp_path):
    with (
        Server(tiny, tmp_path, "--served-model-name", "tiny") as server,
        Gateway("smg", tmp_path, workers=0) as gateway,
    ):
        worker = {"url": server.url, "runtime_type": "sglang", "models": [{"id": "tiny"}]}
        assert gateway.http.post("/workers", json=worker).is_success
        wait_for(gateway.healthy)
        key = server.new_key()
        body = {"model": "tiny", "prompt": "a", "max_tokens": 1}
        url = gateway.http.base_url.join("/v1/completions")
        for headers, status in (bearer(key["secret"]), 200), (bearer("wrong"), 401), ({}, 401):
            assert httpx.post(url, json=body, headers=headers, timeout=60).status_code == status
        assert server.usage(key)["requests"] == 1


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_killing_an_appliance_fails_no_new_request_and_loses_no_usage(
    servers, tiny, tmp_path, protocol
):
    ports = "--port", free_port(), "--grpc-port", free_port()
    survivor = servers[0]
    before = usage_totals(servers[0])
    done = threading.Event()
    calls = []  # When each began, and its status.

    def load(gateway):
        body = {"model": "tiny", "input_ids": IDS, "sampling_params": GREEDY}
        while not done.is_set():
            began = time.monotonic()
            calls.append((began, gateway.http.post("/generate", json=body).status_code))

    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        victim = stack.enter_context(appliance(tiny, tmp_path / "victim", *ports))
        flags = "--policy", "round_robin", "--worker-urls", *addresses(protocol, survivor, victim)
        gateway = stack.enter_context(Gateway("smg", tmp_path, *flags, *failover_flags()))
        clients = [pool.submit(load, gateway) for _ in range(4)]
        try:
            wait_for(lambda: usage_totals(victim)[0] >= 10)
            victim.children()["admin"].suspend()  # From here on, usage reaches only the journal.
            count = len(calls)
            wait_for(lambda: len(calls) > count + 40)
            tree = psutil.Process(victim.process.pid)
            for process in [tree, *tree.children(recursive=True)]:
                process.kill()
            killed_at = time.monotonic()
            count = len(calls)
            wait_for(lambda: gateway.healthy() == 1 and len(calls) > count + 40)
        finally:
            done.set()
        for client in clients:
            client.result()
        assert {status for began, status in calls if began > killed_at} == {200}
        assert sum(status != 200 for _, status in calls) <= len(clients)

        victim = stack.enter_context(appliance(tiny, tmp_path / "victim", *ports))
        served = sum(status == 200 for _, status in calls)

        def charged():
            return [
                a + b
                for a, b in zip(usage_since(survivor, before), usage_totals(victim), strict=True)
            ]

        wait_for(lambda: charged()[0] >= served)
        requests, prompt_tokens, completion_tokens = charged()
        assert requests <= served + len(clients)  # One that was charged just before the kill.
        assert (prompt_tokens, completion_tokens) == (len(IDS) * requests, 8 * requests)
        wait_for(lambda: gateway.healthy() == 2)
        then = usage_totals(victim)
        wait_for(lambda: generate(gateway) and usage_since(victim, then)[0])


@pytest.fixture(scope="module")
def disaggregated(tiny, tmp_path_factory):
    """A prefill worker with two replicas, its first bootstrap port, and a decode worker."""
    while True:
        port = free_port()
        with suppress(OSError), socket.create_server(("127.0.0.1", port + 1)):
            break
    both = "--disaggregation-timeout", 4, "--disaggregation-mode"
    own = "prefill", "--disaggregation-bootstrap-port", port, "--dp-size", 2
    with (
        appliance(tiny, tmp_path_factory.mktemp("prefill"), *both, *own) as prefill,
        appliance(
            tiny,
            tmp_path_factory.mktemp("decode"),
            *(*both, "decode", "--disaggregation-peer", f"127.0.0.1:{port}"),
        ) as decode,
    ):
        yield prefill, port, decode
        assert "Traceback" not in prefill.log + decode.log


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_smg_splits_requests_and_only_the_decode_worker_charges(
    disaggregated, tiny, reference, tmp_path, protocol
):
    prefill, port, decode = disaggregated
    first, second = addresses(protocol, prefill, decode)
    flags = "--pd-disaggregation", "--prefill", first, port, "--decode", second, "--api-key", KEY
    with Gateway("smg", tmp_path, *flags) as gateway:
        before = [usage_totals(prefill), usage_totals(decode)]
        ids = IDS[:: -1 if protocol == "http" else -2]
        moved = transfers(decode)
        (reply,) = generate(gateway, ids)
        assert reply["output_ids"] == reference.greedy(ids, 8)
        wait_for(lambda: transfers(decode) == moved + 1)
        wait_for(lambda: usage_since(decode, before[1]) == [1, len(ids), 8])
        check_replies(gateway, tiny, reference)
        assert usage_since(prefill, before[0])[1:] == [0, 0]
        (scored,) = generate(gateway, return_logprob=True, logprob_start_len=0)
        logprobs = scored["meta_info"]["input_token_logprobs"]
        assert [entry[1] for entry in logprobs] == IDS
        expected = reference.logprobs(IDS).tolist()
        assert [entry[0] for entry in logprobs[1:]] == pytest.approx(expected, abs=1e-3)
        if protocol == "http":
            (wide,) = generate(
                gateway, return_logprob=True, logprob_start_len=60, top_logprobs_num=2
            )
            lists = [wide["meta_info"][f"input_{kind}_logprobs"] for kind in ("token", "top")]
            assert [*map(len, lists)] == [10, 10]
            talk = {"model": "tiny", "messages": MESSAGES, "max_tokens": 3, "ignore_eos": True}
            assert (
                gateway.http.post("/v1/messages", json=talk).json()["usage"]["output_tokens"] == 3
            )
    for server in prefill, decode:
        wait_for(lambda s=server: not any(n["num_reqs"] for n in s.http.get("/get_load").json()))


def test_the_prompts_of_a_batch_take_bootstrap_rooms_that_count_up_from_zero(
    disaggregated, reference
):
    prefill, port, decode = disaggregated
    prompts = [IDS[1:], IDS[2:], IDS[3:]]
    body = {"input_ids": prompts, "sampling_params": GREEDY | {"n": 2}, "bootstrap_room": 0}
    body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": port}
    body |= {"return_logprob": True, "logprob_start_len": 60}
    with ThreadPoolExecutor() as pool:
        prefilled, decoded = pool.map(lambda s: s.post("/generate", **body), [prefill, decode])
    assert [(len(r["output_ids"]), r["meta_info"]["dp_rank"]) for r in prefilled] == [
        (1, 0),
        (1, 1),
        (1, 0),
    ]
    assert [len(r["meta_info"]["input_token_logprobs"]) for r in prefilled] == [9, 8, 7]
    expected = [reference.greedy(prompt, 8) for prompt in prompts for _ in range(2)]
    assert [reply["output_ids"] for reply in decoded] == expected
    assert [reply["meta_info"]["input_token_logprobs"] for reply in decoded] == [[]] * 6


def test_what_a_disaggregated_worker_refuses_and_what_it_runs_alone(disaggregated):
    prefill, port, decode = disaggregated
    body = {"input_ids": IDS, "sampling_params": GREEDY}
    for server in prefill, decode:
        for path, fields in ("/generate", body), (CHAT, {"messages": "a"}):
            assert server.http.post(path, json=fields).json()["param"] == "bootstrap_room"
        reply = server.post("/v1/responses", input="a", max_output_tokens=3, ignore_eos=True)
        assert reply["usage"]["output_tokens"] == 3
        row = b'{"custom_id":"a","method":"POST","url":"/v1/completions","body":{"prompt":"a"}}'
        client = server.openai
        file = client.files.create(file=row, purpose="batch")
        batch = client.batches.create(
            input_file_id=file.id, endpoint="/v1/completions", completion_window="24h"
        )
        wait_for(lambda c=client, b=batch: c.batches.retrieve(b.id).request_counts.completed)
    infos = [server.http.get("/server_info").json() for server in (prefill, decode)]
    assert [(i["disaggregation_mode"], i["disaggregation_bootstrap_port"]) for i in infos] == [
        ("prefill", port),
        ("decode", None),
    ]
    body |= {"bootstrap_host": "127.0.0.1", "bootstrap_room": 78}
    pinned = prefill.http.post("/generate", json=body | {"data_parallel_rank": 1})
    assert pinned.json()["param"] == "data_parallel_rank"
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        reply = decode.http.post(
            "/generate", json=body | {"bootstrap_port": stranger.getsockname()[1]}
        )
        assert (reply.status_code, "--disaggregation-peer" in reply.text) == (400, True)
        assert not select.select([stranger], [], [], 0.5)[0]
    assert decode.http.post("/generate", json=body | {"bootstrap_port": port}).status_code == 502


def test_a_prefill_that_no_decode_worker_fetches_fails_and_is_charged(disaggregated):
    prefill, port, _ = disaggregated
    key = prefill.new_key()
    body = {"input_ids": IDS, "bootstrap_room": 79, "bootstrap_port": port}
    reply = prefill.http.post("/generate", json=body, headers=bearer(key["secret"]))
    assert reply.status_code == 502, reply.text
    assert prefill.usage(key)["prompt_tokens"] == len(IDS)
