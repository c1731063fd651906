"""W8: full weight updates under load, and then a release and a resume of the memory.

The updates come from disk and, on a GPU, also by CUDA IPC handles.

python ops/benchmarks/weights.py MODEL "BENCH FLAGS" [SERVE FLAGS]
"""

import base64
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import torch
import torch.multiprocessing
from serving import ADMIN_KEY, API_KEY, APPLIANCE, serving

from appliance.config.engine import EngineConfig
from appliance.config.settings import Settings
from appliance.distributed.communicator import Communicator
from appliance.frontend.startup.model import read_model
from appliance.kernels import reference
from appliance.models.builder import load_model
from appliance.weight_sync.checksum import tensor_checksum
from appliance.weight_sync.snapshots import write_snapshot

ON_GPU = torch.cuda.is_available()


def call(url: str, body: object = None) -> bytes:
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "X-API-Key": ADMIN_KEY}
    with urllib.request.urlopen(urllib.request.Request(url, data, headers)) as response:
        return bytes(response.read())


def timed_call(url: str, body: object) -> float:
    started = time.monotonic()
    call(url, body)
    return time.monotonic() - started


def paused_seconds(url: str) -> float:
    """The total time for which commits have paused the engine."""
    lines = call(f"{url}/metrics").splitlines()
    metric = b"appliance_weight_commit_seconds_sum"
    return sum(float(line.split()[-1]) for line in lines if line.startswith(metric))


def free_gpu_bytes() -> int:
    return torch.cuda.mem_get_info()[0] if ON_GPU else 0


def update(url: str, source: str, folder: Path, tensors: list[tuple[str, torch.Tensor]]) -> float:
    """The seconds of one full update, from `disk` or from `tensor`."""
    body: dict[str, object] = {"model_path": str(folder), "running_requests": "in_place"}
    if source == "tensor":
        handles = ForkingPickler.dumps(tensors)
        body["serialized_named_tensors"] = [base64.b64encode(handles).decode()]
    return timed_call(f"{url}/update_weights_from_{source}", body)


def measure_updates(url: str, bench_flags: str, source: str, run: Callable[[], float]) -> None:
    print(f"From {source}, the first time: {run():.3f} s", flush=True)
    words = f"bench --url {url} --api-key {API_KEY} --repetitions 1 {bench_flags}".split()
    with subprocess.Popen([*APPLIANCE, *words]) as bench:
        time.sleep(2)
        while bench.poll() is None:
            paused_before = paused_seconds(url)
            seconds = run()
            pause_ms = 1e3 * (paused_seconds(url) - paused_before)
            print(
                f"From {source}, under load: {seconds:.3f} s, paused for {pause_ms:.0f} ms",
                flush=True,
            )
            time.sleep(1)


def measure_release(url: str, free_without_server: int) -> None:
    held_before = free_without_server - free_gpu_bytes()
    release_seconds = timed_call(f"{url}/release_memory_occupation", {})
    held_after = free_without_server - free_gpu_bytes()
    released = f"{1 - held_after / held_before:.1%}" if ON_GPU else "host memory"
    request = {"input_ids": [1] * 128, "sampling_params": {"max_new_tokens": 1}}
    resume_seconds = timed_call(f"{url}/resume_memory_occupation", {})
    resume_seconds += timed_call(f"{url}/generate", request)
    print(
        f"Released {released} in {release_seconds:.2f} s; "
        f"resume to first token: {resume_seconds:.2f} s"
    )


def main(model: str, bench_flags: str, *flags: str) -> None:
    info, _ = read_model(model, Settings(load_format="dummy", skip_tokenizer_init=True))
    loaded = load_model(
        EngineConfig(info, dummy_weights=True),
        dtype=torch.bfloat16,
        kernels=reference,
        communicator=Communicator(torch.device("cuda" if ON_GPU else "cpu")),
        max_length=1,
        max_step_tokens=1,
        checksum=tensor_checksum,
    )
    tensors = loaded.weights.tensors
    with tempfile.TemporaryDirectory() as root:
        folder = Path(root, "new")
        write_snapshot(folder, tensors, lambda name: tensors[name].to("cpu", copy=True))
        free_without_server = free_gpu_bytes()
        with serving(model, "--import-root", root, "--allow-pickled-tensors", *flags) as (url, _):
            sources = ["disk", "tensor"] if ON_GPU else ["disk"]
            for source in sources:
                run = partial(update, url, source, folder, list(tensors.items()))
                measure_updates(url, bench_flags, source, run)
            for _ in range(3):
                measure_release(url, free_without_server)


if __name__ == "__main__":
    main(*sys.argv[1:])
