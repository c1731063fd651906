"""Starting and stopping: first start, SIGTERM, draining, and errors that end startup."""

import json
import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sysconfig

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.support.families import edit_config
from tests.support.server import Server, command, endless_body, read_to_end, send_and_hold, wait_for


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_first_start_kill_and_second_start(tiny, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (512, limits[1]))
    try:
        first = Server(tiny, tmp_path, key=None)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    with first:
        key_file = first.data / "api.key"
        children = first.children()
        key = key_file.read_text().strip()
        assert key_file.stat().st_mode & 0o777 == 0o600
        assert f"kept in {key_file}" in first.log
        assert key not in first.log
        assert first.admin_key not in first.log
        assert children["front"].rlimit(psutil.RLIMIT_NOFILE)[0] > 512
        assert children["engine"].environ()["PATH"].endswith(sysconfig.get_path("scripts"))
        example = subprocess.check_output(re.search("curl .*", first.log)[0], shell=True)
        assert json.loads(example)["object"] == "chat.completion"
        children["engine"].suspend()
        first.process.kill()
        wait_for(lambda: not any(map(is_alive, children.values())))
    with Server(tiny, tmp_path, "--port", first.url.rpartition(":")[2], key=None) as second:
        assert (second.url, key_file.read_text().strip()) == (first.url, key)
        assert key not in second.log
        assert second.openai.models.list().data


@pytest.mark.long
def test_sigterm_drains_then_exits_with_zero(endless, tmp_path):
    with Server(endless, tmp_path, "--drain-timeout", 6) as server:
        finite = endless_body() | {"sampling_params": {"max_new_tokens": 200, "ignore_eos": True}}
        slow = send_and_hold(server, endless_body())
        wait_for(lambda: server.state()["num_running_reqs"] == 1)
        children = server.children().values()
        quick = send_and_hold(server, finite)
        wait_for(lambda: server.state()["num_running_reqs"] == 2)
        for pid in [server.process.pid, *(child.pid for child in children)]:  # As systemd does.
            os.kill(pid, signal.SIGTERM)
        wait_for(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.post("/generate", json=finite).status_code == 503
        assert '"completion_tokens":200' in read_to_end(quick)
        assert read_to_end(slow).startswith("HTTP/1.1 503")
        assert server.process.wait(30) == 0
        assert not any(map(is_alive, children))
        assert "Traceback" not in server.log


@pytest.mark.long
def test_a_drain_does_not_wait_for_an_engine_that_is_down(endless, tmp_path):
    with Server(endless, tmp_path, "--drain-timeout", 3600, "--watchdog-timeout", 3) as server:
        held = send_and_hold(server, endless_body())
        server.await_running(1)
        server.kill("engine")
        server.process.terminate()
        assert read_to_end(held).startswith("HTTP/1.1 503")
        assert server.process.wait(60) == 0


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change({k: v.clone() for k, v in tensors.items()}), folder / "model.safetensors")


# How to break a model's folder, by the words of the error that it must give.
BREAKAGES = {
    "architecture T5Model is not supported": lambda f: edit_config(f, architectures=["T5Model"]),
    "too little memory": lambda f: edit_config(f, vocab_size=10**10),
    "config.json is not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "is not a folder": shutil.rmtree,
    "has no tokenizer": lambda f: (f / "tokenizer.json").unlink(),
    "fetch it again": lambda f: os.truncate(f / "model.safetensors", 5000),
    "lacks 1 tensors, model.norm.weight": lambda f: edit_weights(
        f, lambda t: {k: v for k, v in t.items() if k != "model.norm.weight"}
    ),
    "has extra of shape": lambda f: edit_weights(
        f, lambda t: t | {"extra": t["lm_head.weight"] + 1}
    ),
}


def assert_one_sentence(done, words):
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert re.fullmatch(f"appliance: .*{re.escape(words)}.*", done.stderr.splitlines()[-1])


@pytest.mark.parametrize("words", BREAKAGES)
@pytest.mark.long
def test_a_bad_model_ends_the_start_with_one_sentence(tiny, tmp_path, words):
    model = shutil.copytree(tiny, tmp_path / "model")
    BREAKAGES[words](model)
    flags = "--port", 0, "--admin-port", 0, "--data-dir", tmp_path, "--device", "cpu"
    done = command("serve", "--model", model, *flags)
    assert_one_sentence(done, words)


@pytest.mark.long
def test_an_unknown_hub_id_or_a_port_in_use_ends_the_start_with_one_sentence(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    serve = "serve", "--model", "nobody/nothing", "--data-dir", tmp_path, "--admin-port", 0
    done = command(*serve, "--port", 0)
    assert_one_sentence(done, "nobody/nothing is not a folder and could not be fetched")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert_one_sentence(command(*serve, "--port", taken.getsockname()[1]), "is in use")


@pytest.mark.long
def test_the_drain_waits_for_a_slow_reader(tiny, tmp_path):
    with Server(tiny, tmp_path) as server:
        logprobs = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}
        key = server.new_key()
        params = {"n": 10, "max_new_tokens": 1}
        reader = send_and_hold(
            server, endless_body(500, **logprobs) | {"sampling_params": params}, key["secret"]
        )
        wait_for(lambda: server.usage(key)["requests"])
        server.process.terminate()
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(5)
        assert len(json.loads(read_to_end(reader).partition("\r\n\r\n")[2])) == 10
        assert server.process.wait(30) == 0
