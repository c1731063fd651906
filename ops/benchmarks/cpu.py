"""Our server over HTTP beside `transformers`' `generate` in a process, on the CPU in float32.

The two take turns, so that a change in the machine's speed reaches both.
"""

from statistics import median
from time import perf_counter
from typing import Any

import torch
from serving import serving, tokens_per_second
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INPUT, OUTPUT, REPETITIONS = 128, 64, 5


def ours(url: str, requests: int) -> float:
    shape = f"--requests {requests} --input-tokens {INPUT} --output-tokens {OUTPUT}"
    return tokens_per_second(url, f"--api completions {shape}")


def theirs(model: Any, requests: int) -> float:
    for count in 4, OUTPUT:  # The first warms up.
        ids = torch.randint(1000, 32000, (requests, INPUT))
        start = perf_counter()
        model.generate(ids, do_sample=False, min_new_tokens=count, max_new_tokens=count)
    return requests * OUTPUT / (perf_counter() - start)


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with serving(MODEL, "--device", "cpu") as (url, _):
        for batch in 1, 16:
            turns = [(ours(url, batch), theirs(model, batch)) for _ in range(REPETITIONS)]
            for name, *runs in zip(("appliance", "transformers"), *turns, strict=True):
                spread = f"{min(runs):.1f} to {max(runs):.1f}"
                print(f"{batch:2} at once, {name}: {median(runs):.1f} tokens/s ({spread})")


if __name__ == "__main__":
    main()
