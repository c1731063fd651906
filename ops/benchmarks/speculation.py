"""Decode throughput on real text, with speculative decoding and without.

Both servers run throughout and alternate at each request, so that a change in the machine's speed
reaches both.

python ops/benchmarks/speculation.py MODEL SPECULATIVE_FLAGS...
"""

import json
import sys
from statistics import median
from typing import Any
from urllib.request import Request, urlopen

from serving import API_KEY, serving
from texts import released_text
from transformers import AutoTokenizer

OUTPUT_TOKENS = 128
REPETITIONS = 3
SOURCES = (  # By their paths in the release.
    "appliance/runner/transfer.py",
    "appliance/runner/pooling.py",
    "appliance/launch/python.py",
)
QUESTIONS = (
    "Why is the sky blue?",
    "Suggest a plan for a rainy weekend with two children.",
    "What should I think about before I adopt a dog?",
)
Reply = dict[str, Any]


def workloads() -> dict[str, list[str]]:
    page = released_text("docs/architecture.md")
    paragraphs = [paragraph for paragraph in page.split("\n\n") if "**" in paragraph]
    return {
        "editing": [
            f"```python\n{released_text(name)}```\nRewrite this code without its docstrings."
            for name in SOURCES
        ],
        "extraction": [
            f"{text}\n\nQuote the three most important sentences of this text."
            for text in sorted(paragraphs, key=len)[-3:]
        ],
        "chat": [*QUESTIONS],
    }


def generate(url: str, ids: list[int]) -> Reply:
    body = {
        "input_ids": ids,
        "sampling_params": {"max_new_tokens": OUTPUT_TOKENS, "temperature": 0},
    }
    headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
    with urlopen(Request(f"{url}/generate", json.dumps(body).encode(), headers)) as response:
        return dict(json.load(response))


def num_decoded(replies: list[Reply]) -> int:
    """The tokens after each reply's first, which its prefill gave."""
    return sum(len(reply["output_ids"]) - 1 for reply in replies)


def decode_rate(replies: list[Reply]) -> float:
    milliseconds = sum(reply["meta_info"]["timings"]["decode_ms"] for reply in replies)
    return float(1e3 * num_decoded(replies) / milliseconds)


def compare(prompts: list[list[int]], plain_url: str, speculative_url: str) -> str:
    plain_rates = []
    speculative_rates = []
    num_steps = 0
    num_tokens = 0
    is_same = True
    for _ in range(REPETITIONS):
        plain = []
        speculative = []
        for ids in prompts:
            plain.append(generate(plain_url, ids))
            speculative.append(generate(speculative_url, ids))
            is_same = is_same and plain[-1]["output_ids"] == speculative[-1]["output_ids"]
        plain_rates.append(decode_rate(plain))
        speculative_rates.append(decode_rate(speculative))
        num_steps += sum(reply["meta_info"]["spec_verify_ct"] for reply in speculative)
        num_tokens += num_decoded(speculative)
    gains = [after / before for before, after in zip(plain_rates, speculative_rates, strict=True)]
    return (
        f"{median(plain_rates):.1f} and {median(speculative_rates):.1f} tokens/s, "
        f"{median(gains):.2f}x ({min(gains):.2f} to {max(gains):.2f}), "
        f"{num_tokens / num_steps:.2f} tokens a step, {'the same' if is_same else 'other'} output"
    )


def main(model: str, *flags: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    common = model, "--max-total-tokens", "8192"
    with serving(*common) as (plain_url, _), serving(*common, *flags) as (speculative_url, _):
        for name, texts in workloads().items():
            chats = [[{"role": "user", "content": text}] for text in texts]
            prompts: Any = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, return_dict=False
            )
            print(f"{name}: {compare(prompts, plain_url, speculative_url)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
