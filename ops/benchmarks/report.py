"""Prints the manual's tables from `results`, and draws their chart, which needs matplotlib.

Given the name of a folder in `results`, it prints that folder's tables.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from appliance.bench.workloads import WORKLOADS, Workload
from appliance.config.cache_groups import StateLimits, state_group
from appliance.config.model import AttentionSpec, DecoderSpec
from appliance.config.settings import Settings
from appliance.engine.costs import LayerWeights, layer_weights
from appliance.frontend.startup.model import read_model

HERE = Path(__file__).parent
# What the cards sustain. Their arithmetic is the same.
BYTES_PER_SECOND = {"h100": 3.0e12, "h200": 4.3e12}
FLOPS = 700e12
FP8_FLOPS = 1300e12
ITEM_BYTES = 2
COMPARED = "llama-3.1-8b", "qwen3-0.6b"
# By folder, and by the name in its files: the card that it ran on.
CARDS = {
    ".": {
        "llama-3.1-8b": "h200",
        **dict.fromkeys(["qwen3-0.6b", "qwen3-30b-a3b", "deepseek-v2-lite"], "h100"),
    },
    "quantized": {
        "llama-3.1-8b-fp8": "h200",
        **dict.fromkeys(["llama-3.1-8b-awq", "qwen3-30b-a3b-fp8", "gpt-oss-20b"], "h100"),
    },
    "hybrid": dict.fromkeys(["qwen3.5-9b", "qwen3.5-35b-a3b-fp8"], "h200"),
    "other": dict.fromkeys(
        ["gemma-4-26b-a4b", "llama-3.1-8b-transformers", "llama-3.1-8b-deterministic"], "h200"
    ),
}
# The names that are not a shape's: their shape, and their `--quantization`.
VARIANTS = {
    "llama-3.1-8b-deterministic": ("llama-3.1-8b", None),
    "llama-3.1-8b-fp8": ("llama-3.1-8b", "fp8"),
    "llama-3.1-8b-transformers": ("llama-3.1-8b", None),
}
Runs = dict[str, list[dict[str, float]]]  # The figures of each run, by workload.


class Comparison(NamedTuple):
    """Both servers' runs on one shape, and the floor of each workload."""

    shape: str
    ours: Runs
    theirs: Runs
    floors: dict[str, float]


def floor(spec: DecoderSpec, workload: Workload, bytes_per_second: float) -> float:
    """The hardware's limit in tokens a second, or for a single output token in milliseconds."""
    dense = layer_weights(spec, ITEM_BYTES, of_experts=False)
    routed = layer_weights(spec, ITEM_BYTES, of_experts=True)
    lm_head = spec.vocab_size * spec.hidden_size
    active_share = spec.moe.top_k / spec.moe.num_experts if spec.moe else 0.0
    batch = workload.concurrency or workload.requests
    output = workload.turns * workload.output_tokens
    prompt = workload.input_tokens / workload.group_size
    prompt += (workload.turns - 1) * workload.turn_tokens

    # Each decode step reads the weights once, but only the experts that its batch is routed to.
    share_read = 1 - (1 - active_share) ** batch
    step_bytes = dense.num_bytes + ITEM_BYTES * lm_head + routed.num_bytes * share_read
    token_seconds = gemm_seconds(dense) + gemm_seconds(routed) * active_share
    request_seconds = (prompt + output) * token_seconds
    request_seconds += output * 2 * lm_head / FLOPS
    seconds = max(output * step_bytes / bytes_per_second, batch * request_seconds)

    for attention in spec.attentions.values():
        seconds += attention_seconds(attention, workload, bytes_per_second)
    if states := state_group(spec, max_drafts=0, limits=StateLimits()):
        state_bytes = states.page_bytes(range(spec.num_layers), ITEM_BYTES)
        seconds += batch * output * 2 * state_bytes / bytes_per_second  # Read, and written.
    return batch * output / seconds if output > 1 else 1e3 * seconds


def gemm_seconds(weights: LayerWeights) -> float:
    """The time of one token's arithmetic with these weights."""
    num_16_bit = weights.num_weights - weights.num_w8a8_weights
    return 2 * (num_16_bit / FLOPS + weights.num_w8a8_weights / FP8_FLOPS)


def attention_seconds(
    attention: AttentionSpec, workload: Workload, bytes_per_second: float
) -> float:
    """One layer's time for a batch of sessions: its KV reads in decode, and its arithmetic."""
    batch = workload.concurrency or workload.requests
    output = workload.output_tokens
    window = attention.window or sys.maxsize

    def num_pairs(start: int, stop: int) -> float:
        """Of the queries at these positions, and the keys that they see."""
        full_from = min(max(window, start), stop)
        return (full_from**2 - start**2) / 2 + (stop - full_from) * window

    prefill_pairs = kv_reads = 0.0
    length = workload.shared_prefix
    for prompt in [workload.input_tokens, *[workload.turn_tokens] * (workload.turns - 1)]:
        prefill_pairs += batch / workload.group_size * num_pairs(length, length + prompt)
        kv_reads += batch * num_pairs(length + prompt, length + prompt + output)
        length += prompt + output
    shared_pairs = 0
    if not attention.window:
        # A shared prefix's KV is read once for all who have it, and then costs compute instead.
        shared, num_copies = workload.shared_prefix, 1
        if workload.group_size > 1:
            shared, num_copies = workload.input_tokens, batch // workload.group_size
        kv_reads -= (batch - num_copies) * workload.turns * output * shared
        shared_pairs = batch * workload.turns * output * shared
    token_bytes = ITEM_BYTES * attention.kv_parts * attention.num_kv_heads * attention.head_dim
    pair_flops = 2 * attention.num_heads * (attention.head_dim + attention.value_dim)
    flops = (prefill_pairs + shared_pairs) * pair_flops
    return kv_reads * token_bytes / bytes_per_second + flops / FLOPS


def read_spec(shape: str, quantization: Any = None) -> DecoderSpec:
    settings = Settings(load_format="dummy", skip_tokenizer_init=True, quantization=quantization)
    model, _ = read_model(str(HERE / "shapes" / shape), settings)
    assert model.decoder
    return model.decoder


def read_runs(folder: Path, server: str, shape: str) -> Runs:
    file = folder / f"{server}-{shape}.json"
    return json.loads(file.read_text())["workloads"] if file.exists() else {}


def figures(runs: list[dict[str, float]]) -> list[float]:
    """Each run's throughput, or its time to the first token if it has only one."""
    return [run.get("tokens_per_s") or run["ttft_ms"] for run in runs]


def speedup(workload: str, ours: float, theirs: float) -> float:
    """How many times faster `ours` is. W4's figure is a latency, and the others' a throughput."""
    return theirs / ours if workload.startswith("W4") else ours / theirs


def format_figure(value: float) -> str:
    return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


def median_and_range(values: list[float]) -> str:
    if not values:
        return ""
    middle, low, high = map(format_figure, (median(values), min(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def print_table(comparison: Comparison) -> None:
    shape, ours, theirs, floors = comparison
    print(f"\n| {shape} | Appliance | SGLang | Speed | Floor | Of the floor |")
    for name, limit in floors.items():
        our_figures = figures(ours.get(name, []))
        their_figures = figures(theirs.get(name, []))
        ratio = share_of_floor = ""
        if our_figures:
            share_of_floor = f"{speedup(name, median(our_figures), limit):.0%}"
        if our_figures and their_figures:
            ratio = f"{speedup(name, median(our_figures), median(their_figures)):.2f}x"
        cells = map(median_and_range, (our_figures, their_figures))
        print("", name, *cells, ratio, format_figure(limit), share_of_floor, "", sep=" | ")
    if "W5" in ours:
        gaps = [[run["gap_p99_ms"] for run in runs.get("W5", [])] for runs in (ours, theirs)]
        print("", "W5, p99 ITL, ms", *map(median_and_range, gaps), "", "", "", "", sep=" | ")


def draw_bars(chart: Any, comparison: Comparison) -> None:
    shape, ours, theirs, floors = comparison
    names = [name for name in WORKLOADS if name in ours]
    for offset, label, results in (-0.2, "Appliance", ours), (0.2, "SGLang 0.5.17", theirs):
        percents = [
            100 * speedup(name, median(figures(results[name])), floors[name]) for name in names
        ]
        positions = [index + offset for index in range(len(percents))]
        bars = chart.bar(positions, percents, width=0.4, label=label)
        chart.bar_label(bars, fmt="%.0f")
    chart.set(title=shape, xticks=range(len(names)), xticklabels=names, ylim=(0, 108))


def draw_chart(comparisons: list[Comparison]) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=[2, 1])
    for chart, comparison in zip((left, right), comparisons, strict=True):
        draw_bars(chart, comparison)
    left.set_ylabel("Speed, in % of the floor's")
    figure.legend(
        *left.get_legend_handles_labels(), loc="outside lower center", frameon=False, ncols=2
    )
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(
            HERE.parents[1] / "docs" / "performance.svg", metadata={"Date": None, "Creator": None}
        )


def workload_of(name: str) -> Workload:
    """Reads a name as `appliance bench` writes it, with the flags that changed its sizes."""
    standard, *flags = name.split(" --")
    sizes: dict[str, Any] = {
        flag.replace("-", "_"): int(size) for flag, size in map(str.split, flags)
    }
    return replace(WORKLOADS[standard], **sizes)


def compare(folder: Path, name: str, card: str) -> Comparison:
    spec = read_spec(*VARIANTS.get(name, (name, None)))
    ours = read_runs(folder, "appliance", name)
    floors = {key: floor(spec, workload_of(key), BYTES_PER_SECOND[card]) for key in ours}
    return Comparison(name, ours, read_runs(folder, "sglang", name), floors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", choices=CARDS, default=".")
    folder = parser.parse_args().folder
    comparisons = [
        compare(HERE / "results" / folder, name, card) for name, card in CARDS[folder].items()
    ]
    for comparison in comparisons:
        print_table(comparison)
    if folder == ".":
        draw_chart([comparison for comparison in comparisons if comparison.shape in COMPARED])


if __name__ == "__main__":
    main()
