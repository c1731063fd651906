"""W8: python ops/benchmarks/weights.py MODEL "BENCH FLAGS" [SERVE FLAGS]

Full updates under load, from disk and, on a GPU, by CUDA handles; then a release and a resume.
"""

import base64
import json
import subprocess
import sys
import tempfile
import time
import urllib.request
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch
import torch.multiprocessing
from serving import ADMIN_KEY, API_KEY, APPLIANCE, serving

from appliance.config.settings import Settings
from appliance.frontend.startup.model import read_model
from appliance.models.loader import load_dummy
from appliance.models.weights import Weights
from appliance.weight_sync.files import write_snapshot

model, bench, *flags = sys.argv[1:]
on_gpu = torch.cuda.is_available()
spec = read_model(model, Settings(load_format="dummy", skip_tokenizer_init=True))[0].decoder
assert spec
load_dummy(weights := Weights(spec, torch.bfloat16, torch.device("cuda" if on_gpu else "cpu")))


def call(path: str, body: object = None) -> tuple[float, bytes]:
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", "X-API-Key": ADMIN_KEY}
    started = time.monotonic()
    with urllib.request.urlopen(urllib.request.Request(url + path, data, headers)) as response:
        return time.monotonic() - started, response.read()


def paused_seconds() -> float:
    lines = call("/metrics")[1].splitlines()
    return sum(
        float(x.split()[-1]) for x in lines if x.startswith(b"appliance_weight_commit_seconds_sum")
    )


def update(route: str) -> float:
    body: dict[str, Any] = {"model_path": str(saved), "running_requests": "in_place"}
    if route == "tensor":
        handles = ForkingPickler.dumps(list(weights.tensors.items()))
        body["serialized_named_tensors"] = [base64.b64encode(handles).decode()]
    return call(f"/update_weights_from_{route}", body)[0]


with tempfile.TemporaryDirectory() as root:
    write_snapshot(
        saved := Path(root, "new"),
        weights.tensors,
        lambda name: weights.tensors[name].to("cpu", copy=True),
    )
    free = torch.cuda.mem_get_info()[0] if on_gpu else 0
    with serving(model, "--import-root", root, "--allow-pickled-tensors", *flags) as urls:
        url = urls[0]
        for route in "disk", *["tensor"] * on_gpu:
            print(f"From {route}, the first time: {update(route):.3f} s", flush=True)
            words = f"bench --url {url} --api-key {API_KEY} --repetitions 1 {bench}".split()
            with subprocess.Popen([*APPLIANCE, *words]) as load:
                time.sleep(2)
                while load.poll() is None:
                    before, seconds = paused_seconds(), update(route)
                    pause = 1e3 * (paused_seconds() - before)
                    print(
                        f"From {route}, under load: {seconds:.3f} s, paused for {pause:.0f} ms",
                        flush=True,
                    )
                    time.sleep(1)
        for _ in range(3):
            taken = free - torch.cuda.mem_get_info()[0] if on_gpu else 0
            seconds = call("/release_memory_occupation", {})[0]
            share = (
                f"{1 - (free - torch.cuda.mem_get_info()[0]) / taken:.1%}"
                if on_gpu
                else "host memory"
            )
            first = {"input_ids": [1] * 128, "sampling_params": {"max_new_tokens": 1}}
            back = call("/resume_memory_occupation", {})[0] + call("/generate", first)[0]
            print(f"Released {share} in {seconds:.2f} s; resume to first token: {back:.2f} s")
