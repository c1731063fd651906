"""`appliance.Runtime`: a server that a Python program starts."""

import asyncio
import json
import subprocess
import sys

import httpx
import psutil
import pytest
import torch

import appliance
from tests.support.models import Reference
from tests.support.server import ROOT, environment, free_port, wait_for

pytestmark = pytest.mark.long
GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}


def process_tree(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def are_gone(processes):
    return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


def test_a_runtime_serves_each_method_and_leaves_no_process(tiny, monkeypatch):
    monkeypatch.setenv("APPLIANCE_PORT", "not for a runtime")
    monkeypatch.setenv("AIP_PREDICT_ROUTE", "/v1/endpoints/7:predict")
    monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{free_port()}")  # It must be ignored.
    flags = {"chat_template": "alpaca", "completion_template": "star_coder", "tp_size": 1}
    with appliance.Runtime(
        model_path=tiny, device="cpu", disable_radix_cache=False, **flags
    ) as runtime:
        tokenizer = runtime.get_tokenizer()
        ids = tokenizer.encode("The dog")
        reply = runtime.generate("The dog", GREEDY, return_logprob=True, top_logprobs_num=2)
        assert (
            reply.output_ids == json.loads(reply)["output_ids"] == Reference(tiny).greedy(ids, 12)
        )
        assert len(reply.meta_info["output_top_logprobs"][0]) == 2
        batch = runtime.generate([ids, ids], GREEDY)
        assert [sample.text for sample in batch.samples] == [reply.text] * 2
        assert "".join(runtime.stream("The dog", GREEDY)) == reply.text

        async def collect(prompt, params):
            return "".join([piece async for piece in runtime.add_request(prompt, params)])

        assert asyncio.run(collect("The dog", GREEDY)) == reply.text
        assert runtime.generate("A", {"regex": "yes"}).text == "yes"
        with pytest.raises(appliance.ServerError, match="enable-return-hidden-states") as caught:
            runtime.generate("A", return_hidden_states=True)
        assert caught.value.status == 400
        with pytest.raises(appliance.ServerError, match="temperature"):
            list(runtime.stream("A", {"temperature": -1}))
        with pytest.raises(appliance.ServerError, match="temperature"):
            asyncio.run(collect("A", {"temperature": -1}))
        separated = "a\N{LINE SEPARATOR}b"  # It must not end an event's line.
        assert "".join(runtime.stream("A", {"regex": separated})) == separated

        def post(path, **body):
            headers = {"X-API-Key": runtime.api_key}
            options = {"headers": headers, "timeout": 120, "trust_env": False}
            return httpx.post(runtime.url + path, json=body, **options).json()

        fields = {"max_tokens": 40, "return_token_ids": True}
        (filled,) = post("/v1/completions", prompt="a", suffix="c", **fields)["choices"]
        assert (
            tokenizer.decode(filled["prompt_token_ids"][1:])
            == "<fim_prefix>a<fim_suffix>c<fim_middle>"
        )
        (chat,) = post(
            "/v1/chat/completions", messages="hi", regex="ok\n\n### Instruction: more", **fields
        )["choices"]
        assert (
            tokenizer.decode(chat["prompt_token_ids"][1:])
            == "### Instruction:\nhi\n\n### Response:\n"
        )
        assert chat["message"]["content"] == "ok"
        assert len(post("/v1/endpoints/7:predict", instances=[{"text": "a"}])["predictions"]) == 1
        processes = process_tree(runtime.pid)
    assert len(processes) == 5
    wait_for(lambda: are_gone(processes), 5)
    with pytest.raises(appliance.ServerError, match="shut down"):
        runtime.generate("A")


def test_embeddings_and_a_program_that_is_killed(tiny):
    program = f"""
import appliance, sys, time
runtime = appliance.Runtime({str(tiny)!r}, device="cpu", is_embedding=True)
assert not sys.modules.keys() & {{"torch", "transformers", "pydantic", "numpy", "aiohttp"}}
print(runtime.encode([5, 6, 7]).embedding, flush=True)
try:
    runtime.generate("A")
except appliance.ServerError as error:
    print(error, flush=True)
time.sleep(600)
"""
    options = {"cwd": ROOT, "env": environment(), "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **options) as child:
        try:
            embedding = child.stdout.readline()
            refusal = child.stdout.readline()
            processes = process_tree(child.pid)
        finally:
            child.kill()
    expected = torch.nn.functional.normalize(Reference(tiny).hidden_states([5, 6, 7])[-1], dim=0)
    torch.testing.assert_close(torch.tensor(json.loads(embedding)), expected)
    assert "It can embed" in refusal
    wait_for(lambda: are_gone(processes))


@pytest.mark.parametrize(
    ("flags", "words"),
    [({"tp_size": 3}, "3 ranks"), ({"tool_call_parser": "other"}, "choose from .*qwen")],
)
def test_a_bad_start_says_why(tiny, flags, words):
    before = psutil.Process().children(recursive=True)
    with pytest.raises(appliance.ServerError, match=words):
        appliance.Runtime(tiny, **flags)
    assert {*psutil.Process().children(recursive=True)} <= {*before}
