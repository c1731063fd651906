"""Every feature at once, at random: each finished reply is that of the same request alone."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import save_adapter
from tests.support.engine import random_prompt
from tests.support.hybrids import save_hybrid
from tests.support.metrics import scrape, value
from tests.support.server import Server
from tests.support.weights import perturbed

pytestmark = pytest.mark.long
OFFLOADING = "--enable-hierarchical-cache --hicache-storage-backend file"
SCHEMA = '{"type": "object", "properties": {"a": {"enum": [1, 22]}, "b": {"type": "boolean"}}}'


def random_request(rng, number):
    prefix = random_prompt(70, rng.randrange(2))[: rng.randrange(70)]
    params = {
        "max_new_tokens": rng.choice([1, 9, 50]),
        "n": rng.choice([1, 1, 3]),
        "sampling_seed": number,
    }
    params |= rng.choice(
        [{"temperature": 0}, {"temperature": 1, "top_k": 20}, {"repetition_penalty": 1.2}]
    )
    params |= rng.choice(
        [{}, {"stop": ["e "]}, {"json_schema": SCHEMA}, {"regex": "(the dog ){2,9}[0-9]"}]
    )
    return {
        "rid": f"r{number}",
        "input_ids": prefix + random_prompt(rng.randint(1, 4), number) * rng.randint(1, 5),
        "sampling_params": params,
        "lora_path": rng.choice([None, "a0", "a1", "a2"]),
        "return_logprob": True,
        "logprob_start_len": rng.choice([-1, -1, 0]),
    }


@pytest.mark.parametrize(
    ("hybrid", "topology"),
    [(None, ""), (None, f"{OFFLOADING} --pp 2"), ("qwen3.5", f"{OFFLOADING} --tp 2")],
    ids=["one process", "pipeline and offloading", "hybrid"],
)
def test_each_finished_reply_is_that_of_the_same_request_alone(tiny, tmp_path, hybrid, topology):
    if hybrid:
        tiny = tmp_path / "hybrid"
        save_hybrid(tiny, hybrid)
    flags = "--max-total-tokens 256 --chunked-prefill-size 24 --max-loras-per-batch 2 --no-auth"
    flags += f" --speculative-algorithm NGRAM --import-root {tmp_path} {topology}"
    rng = random.Random(topology)
    requests = [random_request(rng, number) for number in range(150)]
    with Server(tiny, tmp_path, *flags.split(), key=None) as server, ThreadPoolExecutor(12) as pool:
        for seed in range(3):
            source = save_adapter(tiny, tmp_path / f"a{seed}", seed, target_modules="all-linear")
            server.create("/adapters", name=f"a{seed}", source=str(source))
        server.create(
            "/weight-versions", version="v1", model_path=str(perturbed(tiny, tmp_path / "v1", 0))
        )

        def generate(body):
            replies = server.post("/generate", **body)
            return replies if isinstance(replies, list) else [replies]

        def activate(version):
            assert server.admin.post(f"/weight-versions/{version}/activate").json()["active"]

        def abort():
            running = [
                body for body, reply in zip(requests, futures, strict=True) if reply.running()
            ]
            server.http.post("/abort_request", json={"rid": rng.choice(running or requests)["rid"]})

        futures = [pool.submit(generate, body) for body in requests]
        disruptions = [abort] * 5 + [lambda: server.create("/cache-flushes", tiers=["device"])] * 3
        disruptions += [lambda: activate("default"), lambda: activate("v1")]
        while not all(future.done() for future in futures):
            time.sleep(0.15)
            rng.choice(disruptions)()
        samples = scrape(server)
        server.wait_until_idle()

        compared = 0
        for version in "default", "v1":
            activate(version)
            for body, future in zip(requests, futures, strict=True):
                if any(
                    reply["meta_info"]["weight_version"] == version for reply in future.result()
                ):
                    server.create("/cache-flushes")
                    for reply, alone in zip(future.result(), generate(body), strict=True):
                        if reply["meta_info"]["finish_reason"]["type"] != "abort":
                            assert_same(reply, alone)
                            compared += 1
        assert compared > 120 and "Traceback" not in server.log and not server.restarts("engine")
    happened = [
        *("appliance_drafts_accepted_total", "appliance_weight_commit_seconds_count"),
        *(f"sglang:num_{what}_requests_total" for what in ("retracted", "aborted")),
        "sglang:cached_tokens_total",
    ]
    assert [name for name in happened if not value(samples, name)] == []


def assert_same(reply, alone):
    actual = reply["meta_info"]
    expected = alone["meta_info"]
    assert (reply["output_ids"], reply["text"]) == (alone["output_ids"], alone["text"])
    assert actual["finish_reason"] == expected["finish_reason"]
    for field in "input_token_logprobs", "output_token_logprobs":
        assert logprobs(actual[field]) == pytest.approx(logprobs(expected[field]), abs=1e-3)


def logprobs(entries):
    return [logprob or 0 for logprob, *_ in entries]
