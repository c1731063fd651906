"""Every feature at once, at random: each finished reply is that of the same request alone."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.adapters import save_adapter
from tests.support.engine import random_prompt
from tests.support.metrics import scrape, value
from tests.support.server import Server
from tests.support.weights import perturbed

pytestmark = pytest.mark.long
SCHEMA = '{"type": "object", "properties": {"a": {"enum": [1, 22]}, "b": {"type": "boolean"}}}'


def random_request(rng, number):
    stem = random_prompt(70, rng.randrange(2))[: rng.randrange(70)]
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
        "input_ids": stem + random_prompt(rng.randint(1, 4), number) * rng.randint(1, 5),
        "sampling_params": params,
        "lora_path": rng.choice([None, "a0", "a1", "a2"]),
        "return_logprob": True,
        "logprob_start_len": rng.choice([-1, -1, 0]),
    }


@pytest.mark.parametrize(
    "form",
    ["", "--enable-hierarchical-cache --hicache-storage-backend file --pp 2"],
    ids=["one process", "stages and tiers"],
)
def test_each_finished_reply_is_that_of_the_same_request_alone(tiny, tmp_path, form):
    flags = (
        f"--max-total-tokens 256 --chunked-prefill-size 24 --max-loras-per-batch 2 --no-auth {form}"
    )
    flags += f" --speculative-algorithm NGRAM --import-root {tmp_path}"
    rng = random.Random(form)
    requests = [random_request(rng, number) for number in range(150)]
    with Server(tiny, tmp_path, *flags.split(), key=None) as server, ThreadPoolExecutor(12) as pool:
        for seed in range(3):
            source = save_adapter(tiny, tmp_path / f"a{seed}", seed, target_modules="all-linear")
            server.create("/adapters", name=f"a{seed}", source=str(source))
        server.create(
            "/weight-versions", version="v1", model_path=str(perturbed(tiny, tmp_path / "v1", 0))
        )

        def ask(body):
            replies = server.post("/generate", **body)
            return replies if isinstance(replies, list) else [replies]

        def activate(version):
            assert server.admin.post(f"/weight-versions/{version}/activate").json()["active"]

        def abort():
            running = [
                body for body, reply in zip(requests, futures, strict=True) if reply.running()
            ]
            server.http.post("/abort_request", json={"rid": rng.choice(running or requests)["rid"]})

        futures = [pool.submit(ask, body) for body in requests]
        meddling = [abort] * 5 + [lambda: server.create("/cache-flushes", tiers=["device"])] * 3
        meddling += [lambda: activate("default"), lambda: activate("v1")]
        while not all(future.done() for future in futures):
            time.sleep(0.15)
            rng.choice(meddling)()
        samples, compared = scrape(server), 0
        server.wait_until_idle()

        for version in "default", "v1":
            activate(version)
            for body, future in zip(requests, futures, strict=True):
                if any(
                    reply["meta_info"]["weight_version"] == version for reply in future.result()
                ):
                    server.create("/cache-flushes")
                    compared += sum(map(assert_same, future.result(), ask(body)))
        assert compared > 120 and "Traceback" not in server.log and not server.restarts("engine")
    happened = [
        *("appliance_drafts_accepted_total", "appliance_weight_commit_seconds_count"),
        *(f"sglang:num_{what}_requests_total" for what in ("retracted", "aborted")),
        "sglang:cached_tokens_total",
    ]
    assert [name for name in happened if not value(samples, name)] == []


def assert_same(reply, alone):
    ours, expected = reply["meta_info"], alone["meta_info"]
    if ours["finish_reason"]["type"] == "abort":
        return False
    assert (reply["output_ids"], reply["text"]) == (alone["output_ids"], alone["text"])
    assert ours["finish_reason"] == expected["finish_reason"]
    for part in "input_token_logprobs", "output_token_logprobs":
        scores, truth = ([score or 0 for score, *_ in meta[part]] for meta in (ours, expected))
        assert scores == pytest.approx(truth, abs=1e-3)
    return True
