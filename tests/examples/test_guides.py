"""Runs the manual's pages on several models as they stand, with only the addresses changed."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from appliance.config.model_settings import MODEL_SETTINGS
from tests.support.added_models import BODY, save_models
from tests.support.gateways import Gateway
from tests.support.manual import code_blocks
from tests.support.server import ADMIN_KEY, ROOT, Server, bearer, environment, wait_for


def run_shell(server, folder, script, **variables):
    env = environment(
        PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        APPLIANCE_ADMIN_URL=server.admin_url,
        APPLIANCE_ADMIN_API_KEY=ADMIN_KEY,
        **variables,
    )
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_page_lists_exactly_the_settings_that_a_model_may_have():
    page = (ROOT / "docs/serving-models.md").read_text()
    section = re.search(r"^## Settings\n(.*?)^## ", page, re.S | re.M)[1]
    assert sorted(re.findall(r"`(\w+)`", section)) == sorted(MODEL_SETTINGS)


@pytest.mark.long
def test_retrieval_works_through_one_url_and_one_key_and_again_after_a_restart(tmp_path):
    serve, add, ask, ask_again = code_blocks("docs/guides/retrieval.md", "sh")
    (program,) = code_blocks("docs/guides/retrieval.md", "python")
    _, _, model = shlex.split(serve)

    def run(server, script, **variables):
        (tmp_path / "ask.py").write_text(program.replace("http://localhost:30000", server.url))
        return run_shell(server, tmp_path, script, **variables)

    with Server(model, tmp_path) as server:
        key = run(server, f"{add}echo $KEY").split()[-1]
        printed = run(server, ask, KEY=key)
        assert re.search(r"^Source: The guest network's.*\nAnswer: .*tangerine", printed, re.M)
        names = {"embedder", "reranker", model}
        assert {row["model"] for row in server.get("/usage")["data"]} == names
    with Server(model, tmp_path, env={"HF_HUB_OFFLINE": "1"}) as server:
        printed = run(server, ask_again, KEY=key)
        assert re.search(r"^Source: Expenses are approved.*\nAnswer: .*Maria", printed, re.M)
        assert {row["requests"] for row in server.get("/usage")["data"]} == {2}
        assert "Traceback" not in server.log


@pytest.mark.long
@pytest.mark.stack
def test_the_gateway_sends_each_model_to_the_servers_that_have_it(tiny, postgres, tmp_path):
    root = tmp_path / "models"
    expected = save_models(root)
    flags = ["--database-url", postgres.new_database(), "--shared-dir", tmp_path / "shared"]
    flags += ["--import-root", root]
    (script,) = [block for block in code_blocks("docs/fleet.md", "sh") if "/workers" in block]
    with (
        Server(tiny, tmp_path / "a", *flags) as a,
        Server(tiny, tmp_path / "b", *flags) as b,
        Gateway("smg", tmp_path, "--policy", "round_robin", workers=0) as gateway,
    ):
        for written, here in {
            "sentence-transformers/all-MiniLM-L6-v2": "bert",
            "Qwen/Qwen3-8B": "qwen",
            "b:30001": b.get("/status")["node"],
            "http://a:30000": a.url,
            "http://b:30000": b.url,
            "http://gateway:8000": str(gateway.http.base_url),
        }.items():
            assert written in script
            script = script.replace(written, here)
        run_shell(a, tmp_path, script)
        wait_for(lambda: gateway.healthy() == 5)
        wait_for(lambda: len(b.openai.models.list().data) == 3)
        headers = bearer(a.new_key()["secret"])
        wait_for(lambda: b.http.get("/v1/models", headers=headers).is_success)

        def replies(path, body):
            """Of as many calls as reach each server twice, if both have the model."""
            calls = [gateway.http.post(path, json=body, headers=headers) for _ in range(4)]
            return [call.raise_for_status().json() for call in calls]

        assert a.http.post("/v1/completions", json=BODY | {"model": "coder"}).status_code == 404
        body = {"model": "coder", "input_ids": BODY["prompt"]}
        body["sampling_params"] = {"max_new_tokens": 8, "temperature": 0, "ignore_eos": True}
        assert all(reply["output_ids"] == expected["qwen"] for reply in replies("/generate", body))
        replies("/v1/embeddings", {"model": "embedder", "input": "a"})
        replies("/v1/completions", {"model": "default", "prompt": "a", "max_tokens": 1})
        for path in "/v1/embeddings", "/v1/completions":
            wait_for(lambda path=path: all(f"POST {path} 200" in each.log for each in (a, b)))
