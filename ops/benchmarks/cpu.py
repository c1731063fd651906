"""Compares our server over HTTP with `transformers`' in-process `generate`, on a CPU in float32.

The two alternate, so that a change in the machine's speed reaches both.
"""

from statistics import median
from time import perf_counter
from typing import Any

import torch
from serving import serving, tokens_per_second
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INPUT_TOKENS = 128
OUTPUT_TOKENS = 64
REPETITIONS = 5


def appliance_rate(url: str, requests: int) -> float:
    shape = f"--requests {requests} --input-tokens {INPUT_TOKENS} --output-tokens {OUTPUT_TOKENS}"
    return tokens_per_second(url, f"--api completions {shape}")


def transformers_rate(model: Any, requests: int) -> float:
    for count in 4, OUTPUT_TOKENS:  # The first warms up.
        ids = torch.randint(1000, 32000, (requests, INPUT_TOKENS))
        start = perf_counter()
        model.generate(ids, do_sample=False, min_new_tokens=count, max_new_tokens=count)
    return requests * OUTPUT_TOKENS / (perf_counter() - start)


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with serving(MODEL, "--device", "cpu") as (url, _):
        for batch in 1, 16:
            rates: dict[str, list[float]] = {"appliance": [], "transformers": []}
            for _ in range(REPETITIONS):
                rates["appliance"].append(appliance_rate(url, batch))
                rates["transformers"].append(transformers_rate(model, batch))
            for name, runs in rates.items():
                spread = f"{min(runs):.1f} to {max(runs):.1f}"
                print(f"{batch:2} at once, {name}: {median(runs):.1f} tokens/s ({spread})")


if __name__ == "__main__":
    main()
