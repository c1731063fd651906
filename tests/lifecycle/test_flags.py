"""Flags that change what a request means."""

import json
import re
import shutil

import httpx
import pytest

from tests.support.models import END, Reference
from tests.support.server import Server, command, wait_for

pytestmark = pytest.mark.long


def test_token_ids_only_with_no_key_and_a_pool_smaller_than_the_context(tiny, tmp_path):
    shape = tmp_path / "shape"
    shape.mkdir()
    shutil.copy(tiny / "config.json", shape)
    flags = "--load-format dummy --skip-tokenizer-init --no-auth --max-total-tokens 64"
    flags += " --tp 1 --page-size 1"
    with Server(
        shape, tmp_path, *flags.split(), "--incremental-streaming-output", key=None
    ) as server:
        assert "--no-auth" in server.log
        assert "--page-size has no effect" in server.log
        params = {"max_new_tokens": None, "ignore_eos": True, "temperature": 0}
        body = {"input_ids": [1, 2, 3, 4], "sampling_params": params}
        reply = httpx.post(f"{server.url}/generate", json=body).json()
        assert (len(reply["output_ids"]), "text" in reply) == (60, False)
        stream = server.post("/generate", stream=True, **body)
        assert [token for event in stream for token in event["output_ids"]] == reply["output_ids"]
        for path, bad, words in [
            ("/generate", {"text": "a"}, "--skip-tokenizer-init"),
            (
                "/generate",
                {"input_ids": [1], "sampling_params": {"stop": "a"}},
                "--skip-tokenizer-init",
            ),
            ("/v1/chat/completions", {"messages": "a"}, "--skip-tokenizer-init"),
            ("/generate", {"input_ids": [1] * 64}, "the KV pool holds 64"),
        ]:
            response = server.http.post(path, json=bad)
            assert (response.status_code, words in response.text) == (400, True)


def test_template_defaults_truncation_and_the_other_commands(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    defaults = {"do_sample": True, "temperature": 2.0, "top_k": 1, "eos_token_id": [END, 9]}
    (model / "generation_config.json").write_text(json.dumps(defaults))
    template = tmp_path / "bare.jinja"
    template.write_bytes(b"\xef\xbb\xbf{% for m in messages %}{{ m.content }}{% endfor %}")
    flags = ["--chat-template", template, "--allow-auto-truncate", "--allow-special-tokens"]
    with Server(model, tmp_path, *flags, "--context-length", 64, key=None) as server:
        reply = server.post("/v1/chat/completions", messages="<|start|>", logit_bias={9: 100})
        assert (reply["usage"]["prompt_tokens"], reply["choices"][0]["matched_stop"]) == (1, 9)

        def output(ids, **params):
            params = {"ignore_eos": True, "max_new_tokens": 20} | params
            return server.post("/generate", input_ids=ids, sampling_params=params)["output_ids"]

        assert output([5, 6]) == Reference(tiny).greedy([5, 6], 20) != output([5, 6], top_k=-1)
        assert (len(output([5] * 50)), len(output([5] * 500))) == (14, 1)

        local = ["--url", server.url, "--data-dir", server.data]
        expected = server.post("/v1/chat/completions", messages="The dog", max_tokens=5)
        chat = command("chat", *local, "--max-tokens", 5, input="x\n/clear\nThe dog\n")
        assert chat.stdout.endswith(expected["choices"][0]["message"]["content"] + "\n")
        refused = command("chat", "hi", *local, "--api-key", "wrong")
        assert (refused.returncode, "401" in refused.stderr) == (1, True)
        for api in "generate", "completions", "chat":
            shape = (
                "--requests 4 --input-tokens 6 --output-tokens 9 --max-token-id 300 --repetitions 2"
            )
            done = command(
                "bench", *local, *shape.split(), "--api", api, "--output", tmp_path / api
            )
            assert done.returncode == 0, done.stderr
            runs = json.loads((tmp_path / api).read_text())["workloads"]["custom"]
            assert [run["tokens_per_s"] > 0 for run in runs] == [True, True]


def test_speculation_is_reported_and_changes_no_stream(tiny, tmp_path):
    flags = "--speculative-algorithm ngram --speculative-num-draft-tokens 4 --stream-interval 3"
    with Server(tiny, tmp_path, *flags.split()) as server:
        params = {"max_new_tokens": 60, "temperature": 0, "logit_bias": {"70": 100}}
        body = {"input_ids": [70] * 20, "sampling_params": params}
        *_, last = server.post("/generate", stream=True, **body)
        meta = last["meta_info"]
        assert last["output_ids"] == [70] * 60
        assert meta["spec_verify_ct"] + meta["spec_num_correct_drafts"] == 59
        assert (meta["spec_accept_rate"], 1 < meta["spec_accept_length"] <= 4) == (1, True)

        wait_for(lambda: server.state()["avg_spec_accept_length"] == meta["spec_accept_length"])
        metrics = server.http.get("/metrics").text
        accepted = re.search(r"^appliance_drafts_accepted_total\S+ (\S+)", metrics, re.M)[1]
        assert float(accepted) == meta["spec_num_correct_drafts"]
        assert float(re.search(r"^sglang:spec_accept_length\S+ (\S+)", metrics, re.M)[1]) > 1

        params["stop"] = last["text"][:30]  # It is met among a step's several tokens.
        stopped = server.post("/generate", **body)
        assert (stopped["text"], stopped["meta_info"]["completion_tokens"]) == ("", 30)
