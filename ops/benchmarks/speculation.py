"""Tokens a second on real text, with speculation and without: `MODEL [SPECULATIVE FLAGS]`.

The texts are this project's own. Both servers run throughout and take turns at each request,
so that a change in the machine's speed reaches both.
"""

import json
import sys
from pathlib import Path
from statistics import median
from typing import Any
from urllib.request import Request, urlopen

from serving import API_KEY, serving
from transformers import AutoTokenizer

ROOT, OUTPUT, REPETITIONS = Path(__file__).parents[2], 128, 3
SOURCES = (
    "appliance/kernels/download.py",
    "appliance/runner/pooling.py",
    "appliance/launch/python.py",
)
QUESTIONS = (
    "Why is the sky blue?",
    "Suggest a plan for a rainy weekend with two children.",
    "What should I think about before I adopt a dog?",
)


def workloads() -> dict[str, list[str]]:
    paragraphs = [p for p in (ROOT / "docs/architecture.md").read_text().split("\n\n") if "**" in p]
    return {
        "editing": [
            f"```python\n{(ROOT / name).read_text()}```\nRewrite this code without its docstrings."
            for name in SOURCES
        ],
        "extraction": [
            f"{text}\n\nQuote the three most important sentences of this text."
            for text in sorted(paragraphs, key=len)[-3:]
        ],
        "chat": [*QUESTIONS],
    }


def generate(url: str, ids: list[int]) -> dict[str, Any]:
    body = {"input_ids": ids, "sampling_params": {"max_new_tokens": OUTPUT, "temperature": 0}}
    headers = {"Authorization": f"Bearer {API_KEY}", "Content-Type": "application/json"}
    with urlopen(Request(f"{url}/generate", json.dumps(body).encode(), headers)) as response:
        return dict(json.load(response))


def rate(replies: tuple[dict[str, Any], ...]) -> float:
    """After each first token."""
    tokens = sum(len(reply["output_ids"]) - 1 for reply in replies)
    return float(1e3 * tokens / sum(r["meta_info"]["timings"]["decode_ms"] for r in replies))


def main(model: str, *flags: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    shared = model, "--max-total-tokens", "8192"
    with serving(*shared) as (plain, _), serving(*shared, *flags) as (drafting, _):
        for name, texts in workloads().items():
            chats = [[{"role": "user", "content": text}] for text in texts]
            prompts: Any = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, return_dict=False
            )
            rates, steps, tokens, is_same = [], 0, 0, True
            for _ in range(REPETITIONS):
                pairs = [(generate(plain, ids), generate(drafting, ids)) for ids in prompts]
                rates.append([rate(side) for side in zip(*pairs, strict=True)])
                steps += sum(ours["meta_info"]["spec_verify_ct"] for _, ours in pairs)
                tokens += sum(len(ours["output_ids"]) - 1 for _, ours in pairs)
                is_same &= all(a["output_ids"] == b["output_ids"] for a, b in pairs)
            gains = [after / before for before, after in rates]
            before, after = map(median, zip(*rates, strict=True))
            print(
                f"{name}: {before:.1f} and {after:.1f} tokens/s, {median(gains):.2f}x "
                f"({min(gains):.2f} to {max(gains):.2f}), {tokens / steps:.2f} tokens a step, "
                f"{'the same' if is_same else 'other'} output",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
