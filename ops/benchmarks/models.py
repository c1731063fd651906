"""Measures what sharing a GPU costs: W5 beside an idle embedder, and the wake of a sleeping model.

python ops/benchmarks/models.py ops/benchmarks/shapes/llama-3.1-8b ops/benchmarks/shapes/bert-large
"""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import httpx
from serving import ADMIN_KEY, API_KEY, serving, tokens_per_second

SETTINGS = {"load_format": "dummy", "skip_tokenizer_init": True}
W5_RUNS = 2
SWAPS = 6
IDLE_SECONDS = 2


class Appliance:
    """A server of random weights, to which models are added."""

    def __init__(self, url: str, admin_url: str) -> None:
        self.url = url
        self.data = httpx.Client(base_url=url, headers={"X-API-Key": API_KEY}, timeout=600)
        headers = {"X-API-Key": ADMIN_KEY}
        self.admin = httpx.Client(base_url=f"{admin_url}/admin/v1", headers=headers, timeout=600)

    def get(self, path: str) -> Any:
        return self.admin.get(path).raise_for_status().json()

    def add(self, name: str, shape: str) -> None:
        started = time.monotonic()
        reply = self.admin.post(
            "/models", json={"name": name, "source": shape, "settings": SETTINGS}
        )
        if not reply.is_success:
            sys.exit(reply.text)
        gib = reply.json()["memory_bytes"] / 2**30
        print(f"Added {name} in {time.monotonic() - started:.1f} s, with {gib:.1f} GiB")

    def w5(self) -> float:
        runs = [tokens_per_second(self.url, "--only W5") for _ in range(W5_RUNS)]
        pool = self.get("/status")["kv_tokens_total"]
        print(f"W5: {', '.join(f'{run:,.0f}' for run in runs)} tokens/s, with a pool of {pool:,}")
        return median(runs)

    def seconds_to_first_token(self, model: str) -> float:
        body = {"model": model, "input_ids": [5] * 128, "sampling_params": {"max_new_tokens": 1}}
        started = time.monotonic()
        self.data.post("/generate", json=body).raise_for_status()
        return time.monotonic() - started

    def wait_for_copies(self) -> None:
        """Until each model's weights are in host memory, as they are soon after its start."""
        while not all(model["host_bytes"] for model in self.get("/models")["data"]):
            time.sleep(0.1)


@contextmanager
def appliance(shape: str, *flags: str) -> Iterator[Appliance]:
    random_weights = "--load-format", "dummy", "--skip-tokenizer-init"
    with serving(shape, *random_weights, "--import-root", "/", *flags) as urls:
        yield Appliance(*urls)


def main(decoder: str, embedder: str) -> None:
    with appliance(decoder) as server:
        alone = server.w5()
        server.add("embedder", embedder)
        server.data.post(
            "/encode", json={"model": "embedder", "input_ids": [5] * 128}
        ).raise_for_status()
        print(f"Beside an idle embedder, W5 keeps {server.w5() / alone:.3f} of its rate")
        memory = server.get("/status")["memory"]
        utilization = 2 * memory["weights"] / memory["gpu_total"]  # Room for one, and not two.

    with appliance(decoder, "--gpu-memory-utilization", str(utilization)) as server:
        server.add("second", decoder)
        server.wait_for_copies()
        seconds = []
        for name in ["default", "second"] * (SWAPS // 2):
            time.sleep(IDLE_SECONDS)
            assert server.get(f"/models/{name}")["status"] == "asleep"
            seconds.append(server.seconds_to_first_token(name))
        print("A sleeping model's first token, s:", ", ".join(f"{each:.2f}" for each in seconds))


if __name__ == "__main__":
    main(*(str(Path(shape).absolute()) for shape in sys.argv[1:]))
