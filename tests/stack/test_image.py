"""Builds the images, and serves from them."""

import os
import re
import signal
import subprocess

import httpx
import psutil
import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from ops.lock import GPU
from tests.support.gateways import Scheduler
from tests.support.images import Image
from tests.support.models import SMOL
from tests.support.server import ROOT, free_port, wait_for

pytestmark = [pytest.mark.stack, pytest.mark.long, pytest.mark.timeout(1500)]
# Its build fetches 3 GB.
GPU_IMAGE = pytest.mark.timeout(5400)
COMPILE_FLASHINFER = """
import torch
from flashinfer.jit import gen_batch_prefill_module
types = [torch.bfloat16] * 3 + [torch.int32]
gen_batch_prefill_module("fa2", *types, 64, 64, 0, False, False, False).build(verbose=False)
"""
VARIABLES = [
    "--env=HF_HUB_OFFLINE=1",
    "--env=APPLIANCE_HOST=127.0.0.1",
    "--env=APPLIANCE_ADMIN_HOST=127.0.0.1",
    "--env=APPLIANCE_ADMIN_PORT=0",
]


@pytest.fixture(scope="module")
def cpu(tmp_path_factory):
    with Image("cpu", tmp_path_factory.mktemp("image")) as image:
        yield image


@pytest.fixture(scope="module")
def gpu(tmp_path_factory):
    with Image("gpu", tmp_path_factory.mktemp("image")) as image:
        yield image


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """SmolLM2, in a folder that the image's user can read."""
    folder = tmp_path_factory.mktemp("model")
    names = "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"
    files = [hf_hub_download(SMOL, name) for name in names]
    subprocess.run(["install", "--mode=644", *files, folder], check=True)
    folder.chmod(0o755)
    return folder


@pytest.mark.parametrize(
    ("target", "start"),
    [
        ("cpu", "own"),
        ("cpu", "sglang"),
        ("cpu", "grpc"),
        pytest.param("gpu", "own", marks=GPU_IMAGE),
    ],
)
def test_the_image_answers_as_its_own_user_with_no_network_and_is_healthy_when_ready(
    request, model, tmp_path, target, start
):
    image = request.getfixturevalue(target)
    config = image.config
    inside = image.inside(f"--volume={model}:/model:ro", *VARIABLES)
    port = free_port()
    log = tmp_path / "log"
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
            "--device=cpu",
        ]
        server = subprocess.Popen(command, stdout=file, stderr=file)
    try:
        wait_for(lambda: is_healthy() or server.poll() is not None, 180)
        assert server.poll() is None, log.read_text()
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        body = {"messages": "What is the capital of France?", "temperature": 0}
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


@pytest.mark.timeout(5400)
def test_the_gpu_image_holds_its_lock(gpu):
    def pins(text):
        return set(re.findall(r"^[\w.-]+==\S+", text.lower().replace("_", "-"), re.M))

    frozen = subprocess.check_output([*gpu.inside(), "pip", "freeze", "--all"], text=True)
    installed = {pin for pin in pins(frozen) if not pin.startswith("pip==")}
    assert installed == pins((ROOT / GPU.path).read_text())


@pytest.mark.timeout(5400)
def test_the_gpu_image_stops_with_the_cause_if_cuda_cannot_start(gpu, model):
    inside = gpu.inside(f"--volume={model}:/model:ro", *VARIABLES)  # It is given no GPU.
    command = [*inside, *gpu.config["Cmd"], "--model-path=/model", "--port=0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 1
    assert "CUDA cannot start (Found no NVIDIA driver" in done.stderr


@GPU_IMAGE
def test_the_gpu_image_can_compile_flashinfer_for_an_a100(gpu):
    variables = "FLASHINFER_CUDA_ARCH_LIST=8.0", "FLASHINFER_WORKSPACE_BASE=/data", "MAX_JOBS=2"
    inside = gpu.inside(*(f"--env={variable}" for variable in variables))
    subprocess.run([*inside, "python3", "-c", COMPILE_FLASHINFER], check=True)
