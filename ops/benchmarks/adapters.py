"""W7 (throughput with many LoRA adapters), and the startup time with many registered.

python ops/benchmarks/adapters.py make MODEL FOLDER [COUNT]   writes the adapters
python ops/benchmarks/adapters.py register MODEL FOLDER [SERVE FLAGS]   once, before w7
python ops/benchmarks/adapters.py w7 MODEL FOLDER "BENCH FLAGS" [SERVE FLAGS]
python ops/benchmarks/adapters.py start MODEL FOLDER [SERVE FLAGS]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from serving import ADMIN_KEY, API_KEY, APPLIANCE, serving

from appliance.cli.admin_client import AdminClient
from appliance.config.layout import adaptable_modules
from appliance.config.settings import Settings
from appliance.frontend.startup.model import read_model

RANK = 16


def make(model: str, folder: Path, count: int) -> None:
    """Writes 64 adapters on all linear layers, and `count` on q_proj and v_proj."""
    info, _ = read_model(model, Settings(load_format="dummy", skip_tokenizer_init=True))
    modules = adaptable_modules(info.spec)
    rng = np.random.default_rng(0)
    for prefix, total, endings in ("all", 64, ("_proj",)), ("qv", count, ("q_proj", "v_proj")):
        shapes = {name: shape for name, shape in modules.items() if name.endswith(endings)}
        _write_adapters(shapes, [folder / f"{prefix}{index}" for index in range(total)], rng)


def _write_adapters(
    shapes: Mapping[str, tuple[int, int]], folders: list[Path], rng: np.random.Generator
) -> None:
    """Writes a random adapter to each folder. `shapes` has each module's inputs and outputs."""
    tensors = {}
    for module, (num_inputs, num_outputs) in shapes.items():
        for side, shape in ("A", (RANK, num_inputs)), ("B", (num_outputs, RANK)):
            weight = rng.uniform(-1e-3, 1e-3, shape).astype(ml_dtypes.bfloat16)
            tensors[f"base_model.model.{module}.lora_{side}.weight"] = weight
    targets = sorted({module.rpartition(".")[2] for module in shapes})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
    first_tensor = next(iter(tensors.values()))
    for folder in folders:
        first_tensor[0] = rng.uniform(-1e-3, 1e-3, first_tensor.shape[1])  # So no two are equal.
        folder.mkdir(parents=True, exist_ok=True)
        save_file(tensors, folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config))


def register(admin_url: str, folder: Path, pattern: str) -> None:
    client = AdminClient(admin_url, ADMIN_KEY, None)
    bodies = [{"name": path.name, "source": path.name} for path in folder.glob(pattern)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda body: client.call("POST", "/adapters", body), bodies))


def w7(model: str, folder: Path, bench: str, *flags: str) -> None:
    """Runs the workload with no adapter, with 8, with 64, and with a Zipf mix of the rest."""
    with serving(model, *flags, data=str(folder / "data")) as (url, _):
        many = f"qv{{}} --adapters {len(list(folder.glob('qv*')))} --zipf 1.2"
        for adapters in None, "all{} --adapters 8", "all{} --adapters 64", many:
            print(adapters or "The base model", flush=True)
            choice = f"--adapter-name {adapters}" if adapters else ""
            words = f"bench --url {url} --api-key {API_KEY} {bench} {choice}".split()
            subprocess.run([*APPLIANCE, *words], check=True)


def start(model: str, folder: Path, *flags: str) -> None:
    """Compares the startup time with no adapter registered, and with all. The first is cold."""
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as full:
        with serving(model, "--import-root", str(folder), *flags, data=full) as (_, admin_url):
            register(admin_url, folder, "qv*")
        seconds: dict[str, list[float]] = {empty: [], full: []}
        for data in [empty, full] * 6:
            started = time.monotonic()
            with serving(model, *flags, data=data):
                seconds[data].append(time.monotonic() - started)
        for label, (_, *warm) in zip(("none", "all"), seconds.values(), strict=True):
            print(f"With {label}: {median(warm):.2f} s ({min(warm):.2f} to {max(warm):.2f})")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["make", model, folder, *count]:
            make(model, Path(folder), int(count[0]) if count else 1000)
        case ["register", model, folder, *flags]:
            with serving(model, "--import-root", folder, *flags, data=f"{folder}/data") as urls:
                register(urls[1], Path(folder), "*[0-9]")
        case ["w7", model, folder, bench, *flags]:
            w7(model, Path(folder), bench, *flags)
        case ["start", model, folder, *flags]:
            start(model, Path(folder), *flags)
        case _:
            sys.exit(__doc__)
