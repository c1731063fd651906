"""W7, and the start with many adapters.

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
    """64 on all linear layers, and `count` on q_proj and v_proj. No two are equal."""
    settings = Settings(load_format="dummy", skip_tokenizer_init=True)
    modules, noise = (
        adaptable_modules(read_model(model, settings)[0].spec),
        np.random.default_rng(0),
    )
    for kind, total, endings in ("all", 64, ("_proj",)), ("qv", count, ("q_proj", "v_proj")):
        chosen = [module for module in modules if module.endswith(endings)]
        tensors = {
            f"base_model.model.{module}.lora_{side}.weight": noise.uniform(-1e-3, 1e-3, shape)
            for module in chosen
            for side, shape in (
                ("A", (RANK, modules[module][0])),
                ("B", (modules[module][1], RANK)),
            )
        }
        tensors = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
        targets = sorted({module.rpartition(".")[2] for module in chosen})
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": targets}
        for index in range(total):
            (home := folder / f"{kind}{index}").mkdir(parents=True, exist_ok=True)
            next(iter(tensors.values()))[0] = noise.uniform(-1e-3, 1e-3, modules[chosen[0]][0])
            save_file(tensors, home / "adapter_model.safetensors")
            (home / "adapter_config.json").write_text(json.dumps(config))


def register(admin_url: str, folder: Path, pattern: str) -> None:
    client = AdminClient(admin_url, ADMIN_KEY, None)
    bodies = [{"name": home.name, "source": home.name} for home in folder.glob(pattern)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda body: client.call("POST", "/adapters", body), bodies))


def w7(model: str, folder: Path, bench: str, *flags: str) -> None:
    with serving(model, *flags, data=str(folder / "data")) as (url, _):
        many = f"qv{{}} --adapters {len(list(folder.glob('qv*')))} --zipf 1.2"
        for adapters in None, "all{} --adapters 8", "all{} --adapters 64", many:
            print(adapters or "The base model", flush=True)
            choice = f"--adapter-name {adapters}" if adapters else ""
            words = f"bench --url {url} --api-key {API_KEY} {bench} {choice}".split()
            subprocess.run([*APPLIANCE, *words], check=True)


def start(model: str, folder: Path, *flags: str) -> None:
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as full:
        with serving(model, "--import-root", str(folder), *flags, data=full) as (_, admin_url):
            register(admin_url, folder, "qv*")
        spans: dict[str, list[float]] = {empty: [], full: []}
        for data in [empty, full] * 6:
            began = time.monotonic()
            with serving(model, *flags, data=data):
                spans[data].append(time.monotonic() - began)
        for label, (_, *warm) in zip(("none", "all"), spans.values(), strict=True):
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
