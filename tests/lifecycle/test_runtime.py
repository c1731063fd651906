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
from tests.support.server import ROOT, environment, wait_for

GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}


def tree(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]


def are_gone(processes):
    return not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)


def test_a_runtime_does_it_all_and_leaves_nothing(tiny, monkeypatch):
    monkeypatch.setenv("APPLIANCE_PORT", "not for a runtime")
    monkeypatch.setenv("AIP_PREDICT_ROUTE", "/v1/endpoints/7:predict")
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
        assert [one.text for one in runtime.generate([ids, ids], GREEDY).samples] == [
            reply.text
        ] * 2
        assert "".join(runtime.stream("The dog", GREEDY)) == reply.text

        async def collect():
            return "".join([piece async for piece in runtime.add_request("The dog", GREEDY)])

        assert asyncio.run(collect()) == reply.text
        assert runtime.generate("A", {"regex": "yes"}).text == "yes"
        with pytest.raises(appliance.ServerError, match="enable-return-hidden-states") as caught:
            runtime.generate("A", return_hidden_states=True)
        assert caught.value.status == 400

        def post(path, **body):
            headers = {"X-API-Key": runtime.api_key}
            return httpx.post(runtime.url + path, json=body, headers=headers, timeout=120).json()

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
        processes = tree(runtime.pid)
    assert len(processes) == 5
    wait_for(lambda: are_gone(processes), 5)
    with pytest.raises(appliance.ServerError, match="shut down"):
        runtime.generate("A")


@pytest.mark.long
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
            embedding, refusal = child.stdout.readline(), child.stdout.readline()
            processes = tree(child.pid)
        finally:
            child.kill()
    expected = torch.nn.functional.normalize(Reference(tiny).hidden_states([5, 6, 7])[-1], dim=0)
    torch.testing.assert_close(torch.tensor(json.loads(embedding)), expected)
    assert "It can embed" in refusal
    wait_for(lambda: are_gone(processes))


@pytest.mark.parametrize(
    ("flags", "words"),
    [({"tp_size": 3}, "3 ranks"), ({"tool_call_parser": "other"}, "choose from deepseekv3")],
)
def test_a_bad_start_says_why(tiny, flags, words):
    before = psutil.Process().children(recursive=True)
    with pytest.raises(appliance.ServerError, match=words):
        appliance.Runtime(tiny, **flags)
    assert {*psutil.Process().children(recursive=True)} <= {*before}
