"""Builds the CPU image with no registry and no Docker engine, and serves from it."""

import json
import os
import signal
import subprocess
import sys

import httpx
import psutil
import pytest
from transformers import AutoTokenizer

from appliance.launch.hub import DESCRIPTION, WEIGHTS, download
from tests.support.gateways import Scheduler
from tests.support.models import SMOL
from tests.support.server import ROOT, free_port, wait_for

pytestmark = [pytest.mark.stack, pytest.mark.timeout(1500)]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """(The buildah command, a container of the image, the image's configuration)"""
    work = tmp_path_factory.mktemp("image")
    buildah = [
        "buildah",
        "--storage-driver=vfs",
        "--root",
        work / "root",
        "--runroot",
        work / "run",
    ]

    def run(*args):
        return subprocess.check_output([*buildah, *args], text=True).strip()

    debian = ["mmdebstrap", "--quiet", "--variant=minbase", "bookworm", work / "base.tar"]
    bootstrap = subprocess.Popen(debian)
    download = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "-q",
        "--only-binary=:all:",
        "--python-version=3.11",
    ]
    subprocess.run(
        [*download, "-d", work / "wheels", "-c", ROOT / "constraints.txt", ROOT, "hatchling"],
        check=True,
    )
    assert bootstrap.wait() == 0
    base = run("from", "scratch")
    run("add", "-q", base, work / "base.tar", "/")
    run("commit", "-q", "--rm", base, "base")
    build = [
        *buildah,
        "bud",
        "--isolation=chroot",
        "--format=docker",
        "--pull-never",
        "--target=cpu",
    ]
    build += ["--build-arg=CPU_BASE=localhost/base", f"--volume={work}/wheels:/wheels:ro"]
    build += ["--build-arg=PIP_SOURCES=--quiet --no-index --find-links /wheels"]
    subprocess.run([*build, "--tag=appliance", ROOT], check=True)
    config = json.loads(run("inspect", "--type=image", "appliance"))["Docker"]["config"]
    yield buildah, run("from", "--pull-never", "appliance"), config
    run("rm", "--all")
    run("rmi", "--all", "--force")


@pytest.mark.parametrize(
    "start", ["own", *(pytest.param(name, marks=pytest.mark.long) for name in ("sglang", "grpc"))]
)
def test_it_answers_as_its_own_user_with_no_network_and_is_healthy_when_ready(
    image, tmp_path, start
):
    buildah, container, config = image
    snapshot = download(SMOL, [*DESCRIPTION, *WEIGHTS], None)
    model = tmp_path / "model"
    subprocess.run(["cp", "-rL", "--no-preserve=mode", snapshot, model], check=True, umask=0o022)
    port, log = free_port(), tmp_path / "log"
    variables = [
        "HF_HUB_OFFLINE=1",
        "APPLIANCE_HOST=127.0.0.1",
        "APPLIANCE_ADMIN_HOST=127.0.0.1",
        "APPLIANCE_ADMIN_PORT=0",
    ]
    inside = [*buildah, "run", "--isolation=chroot", f"--volume={model}:/model:ro"]
    inside += [*(f"--env={variable}" for variable in variables), container, "--"]
    serve = {
        "own": config["Cmd"],
        "sglang": ["python3", "-m", "sglang.launch_server", "--tp", "1"],
        "grpc": ["python3", "-m", "sglang.srt.entrypoints.grpc_server"],
    }[start]

    def is_healthy():
        check = subprocess.run([*inside, *config["Healthcheck"]["Test"][1:]], capture_output=True)
        return check.returncode == 0

    assert not is_healthy()
    with log.open("w") as file:
        command = [
            *inside,
            *config["Entrypoint"],
            *serve,
            "--model-path",
            "/model",
            "--port",
            str(port),
        ]
        server = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        wait_for(lambda: is_healthy() or server.poll() is not None, 180)
        assert server.poll() is None, log.read_text()
        url, body = (
            f"http://127.0.0.1:{port}/v1/chat/completions",
            {"messages": "What is the capital of France?", "temperature": 0},
        )
        headers = {}
        if start == "own":
            assert httpx.post(url, json=body).status_code == 401
            key = subprocess.check_output(
                [*inside, "appliance", "keys", "create", "first"], text=True
            )
            headers = {"Authorization": f"Bearer {key.strip()}"}
        if start == "grpc":
            tokenizer = AutoTokenizer.from_pretrained(model)
            with Scheduler(f"127.0.0.1:{port}", None) as scheduler:
                reply = scheduler.complete(tokenizer.encode("The capital of France is"), 4)
            assert "Paris" in tokenizer.decode([*reply.output_ids])
        else:
            assert "Paris" in httpx.post(url, json=body, headers=headers, timeout=120).text
        processes = psutil.Process(server.pid).children(recursive=True)
        (init,) = (process for process in processes if process.name() == "tini")
        assert {process.uids().real for process in [init, *init.children(recursive=True)]} == {
            10001
        }
        os.kill(init.pid, signal.SIGTERM)
        assert server.wait(60) == 0
    finally:
        if server.poll() is None:
            for process in psutil.Process(server.pid).children(recursive=True):
                process.kill()
