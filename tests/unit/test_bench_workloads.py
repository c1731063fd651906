"""What `appliance bench` sends for each kind of workload, as a server sees it."""

import asyncio
import json
from dataclasses import replace

from aiohttp import web
from aiohttp.test_utils import TestServer

from appliance.bench.client import Api, Target
from appliance.bench.run import _arrivals, measure
from appliance.bench.workloads import WORKLOADS
from appliance.cli.bench import _choose_workloads

SMALL = {"input_tokens": 20, "output_tokens": 2, "shared_prefix": 0, "turn_tokens": 3}


def sent_for(name, **changes):
    """The bodies of one run of a small version of a workload, and that run's figures."""
    workload = replace(WORKLOADS[name], **SMALL | changes)
    bodies = []

    async def generate(request):
        body = await request.json()
        bodies.append(body)
        count = body["sampling_params"]["max_new_tokens"]
        reply = {"output_ids": [7] * count, "meta_info": {"completion_tokens": count}}
        if not body["stream"]:
            return web.json_response(reply)
        return web.Response(text=f"data: {json.dumps(reply)}\n\n", content_type="text/event-stream")

    async def run():
        app = web.Application()
        app.router.add_post("/generate", generate)
        async with TestServer(app) as server:
            url = f"http://127.0.0.1:{server.port}"
            target = Target(url=url, headers={}, api=Api.GENERATE, max_token_id=32000)
            return await measure(target, {name: workload}, 1, [])

    (figures,) = asyncio.run(run())["workloads"][name]
    return bodies[-workload.requests * workload.turns :], figures


def test_w12_samples_as_chat_models_do():
    bodies, _ = sent_for("W12", requests=2)
    sampling = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "presence_penalty": 1.5}
    expected = sampling | {"ignore_eos": True, "max_new_tokens": 2}
    assert [body["sampling_params"] for body in bodies] == [expected] * 2


def test_rollouts_come_in_groups_with_logprobs_and_have_no_latencies():
    bodies, figures = sent_for("W14", requests=16)
    prompts = [tuple(body["input_ids"]) for body in bodies]
    assert [prompts.count(prompt) for prompt in set(prompts)] == [8, 8]
    assert {(body["return_logprob"], body["stream"]) for body in bodies} == {(True, False)}
    assert set(figures) == {"tokens_per_s", "client_cpu"}


def test_sessions_beyond_the_concurrency_take_turns():
    bodies, _ = sent_for("W10", requests=3, turns=3, concurrency=1)
    prompts = [body["input_ids"] for body in bodies]
    assert list(map(len, prompts)) == [20] * 3 + [25] * 3 + [30] * 3
    assert [later[:22] for later in prompts[3:6]] == [[*first, 7, 7] for first in prompts[:3]]


def test_random_arrivals_have_their_rate_and_are_the_same_in_each_run():
    workload = replace(WORKLOADS["W2"], requests=1000, request_rate=10)
    arrivals = _arrivals(workload)
    assert arrivals == _arrivals(workload) == sorted(arrivals)
    assert (len(arrivals), arrivals[0]) == (1000, 0)
    assert 90 < arrivals[-1] < 110


def test_a_size_changes_a_standard_workload_and_its_name():
    changed = replace(WORKLOADS["W10"], concurrency=4)
    assert _choose_workloads("w10", concurrency=4, requests=None) == {
        "W10 --concurrency 4": changed
    }
    assert list(_choose_workloads(None, requests=None)) == ["W1", "W2", "W3", "W4", "W5"]
    assert list(_choose_workloads(None, requests=3)) == ["custom"]
