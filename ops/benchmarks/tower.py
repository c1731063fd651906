"""The time of Qwen3-VL-8B's vision tower on a GPU, with and without `--enable-torch-compile`.

python ops/benchmarks/tower.py [--sides PIXELS ...] [--depth BLOCKS] [--device DEVICE]

The weights are random. An image goes through the engine's encoder cache, in slices of a step's
work. The longest slice, which is what a stream waits for, is timed in a run of its own.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
from transformers import Qwen3VLConfig

from appliance.config.settings import Settings
from appliance.layers.parameters import Parameters
from appliance.models.files.model_info import open_checkpoint
from appliance.models.towers.tower import Tower
from appliance.protocol.request import MediaItem, Request, Sampling
from appliance.runner.encoder_cache import EncoderCache

REPETITIONS = 5
STEP_TOKENS = 512
TOKEN_FLOPS = 14 * 10**9  # Of the decoder.


def random_tower(depth: int, device: torch.device) -> Tower:
    vision = {"depth": depth, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
    vision |= {"out_hidden_size": 4096}
    deepstack = {"deepstack_visual_indexes": [depth * index // 27 for index in (8, 16, 24)]}
    rope = {"rope_theta": 5e6, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    config = Qwen3VLConfig(
        text_config={"rope_parameters": rope},
        vision_config=vision | deepstack,
        architectures=["Qwen3VLForConditionalGeneration"],
    )
    with tempfile.TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        statistics = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
        Path(folder, "preprocessor_config.json").write_text(json.dumps(statistics))
        info = open_checkpoint(folder, Settings(load_format="dummy")).info
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    tower = Tower(info, Parameters(dtype, device))
    for name, tensor in tower.tensors.items():
        tensor.normal_(1 if "norm" in name and name.endswith("weight") else 0, 0.02)
    return tower


def encode(
    cache: EncoderCache, item: MediaItem, *, waits: bool
) -> tuple[list[float], torch.Tensor]:
    """Returns each slice's milliseconds, and the embeddings. `waits` syncs after every slice."""
    cache.clear()
    request = Request(id=0, prompt=[0], sampling=Sampling(max_tokens=1))
    encoding = cache.fetch(request, item, 0)
    times = []
    while encoding.output is None:
        started = time.perf_counter()
        cache.advance(STEP_TOKENS)
        if torch.cuda.is_available() and (waits or encoding.done()):
            torch.cuda.synchronize()
        times.append(1e3 * (time.perf_counter() - started))
    return times, encoding.output


def measure(cache: EncoderCache, side: int, label: str) -> tuple[float, torch.Tensor]:
    pixels = random.Random(0).randbytes(3 * side * side)
    item = MediaItem(digest=b"", data=pixels, dtype="uint8", shape=(1, 3, side, side))
    first, *rest = (sum(encode(cache, item, waits=False)[0]) for _ in range(1 + REPETITIONS))
    slices, output = encode(cache, item, waits=True)
    print(
        f"{side}x{side} {label}: {median(rest):.1f} ms, the first time {first:.1f} ms; "
        f"{len(slices)} slices, the longest {max(slices):.1f} ms",
        flush=True,
    )
    return median(rest), output.float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", type=int, nargs="+", default=[1024, 2048])
    parser.add_argument("--depth", type=int, default=27)
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    args = parser.parse_args()
    torch.manual_seed(0)
    cache = EncoderCache(random_tower(args.depth, args.device), args.device, TOKEN_FLOPS)
    cache.warm_up()
    eager = {side: measure(cache, side, "eager") for side in args.sides}
    started = time.perf_counter()
    assert cache.compile()
    print(f"Compiled in {time.perf_counter() - started:.1f} s", flush=True)
    for side, (eager_ms, expected) in eager.items():
        compiled_ms, output = measure(cache, side, "compiled")
        difference = (output - expected).norm() / expected.norm()
        print(f"{side}x{side}: {eager_ms / compiled_ms:.2f}x, relative difference {difference:.1e}")


if __name__ == "__main__":
    main()
