"""Prints the manual's tables from `results`, and draws their chart. It needs matplotlib."""

import json
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from appliance.bench.workloads import WORKLOADS, Workload
from appliance.config.layout import num_dense_weights, num_expert_weights
from appliance.config.model import DecoderSpec
from appliance.config.settings import Settings
from appliance.frontend.startup.model import read_model

HERE = Path(__file__).parent
# What an H100 sustains.
BYTES_PER_SECOND = 3.0e12
FLOPS = 700e12
COMPARED = "llama-3.1-8b", "qwen3-0.6b"
Runs = dict[str, list[float]]  # The figure of each run, by workload.


def floor(spec: DecoderSpec, workload: Workload) -> float:
    """The hardware's limit in tokens a second, or for a single output token in milliseconds."""
    attention = spec.layers[0].mixer
    dense = num_dense_weights(spec)
    routed = num_expert_weights(spec)
    lm_head = spec.vocab_size * spec.hidden_size
    active_share = spec.moe.top_k / spec.moe.num_experts if spec.moe else 0.0
    batch = workload.concurrency or workload.requests
    prompt = workload.input_tokens
    output = workload.output_tokens
    shared = workload.shared_prefix

    # Each decode step reads the weights once, but only the experts that its batch is routed to.
    share_read = 1 - (1 - active_share) ** batch
    weight_bytes = 2 * output * (dense + lm_head + routed * share_read)
    active = dense + routed * active_share
    gemm_flops = 2 * batch * ((prompt + output) * active + output * lm_head)
    gemm_seconds = max(weight_bytes / BYTES_PER_SECOND, gemm_flops / FLOPS)

    # A shared prefix's KV is read once for the whole batch, and then costs compute instead.
    token_bytes = (
        2 * spec.num_layers * attention.kv_parts * attention.num_kv_heads * attention.head_dim
    )
    kv_bytes = token_bytes * output * (shared + batch * (prompt + output / 2))
    query_key_pairs = batch * (prompt * (shared + prompt / 2) + output * shared)
    num_heads = spec.num_layers * attention.num_heads
    pair_flops = 2 * num_heads * (attention.head_dim + attention.value_dim)
    attention_seconds = kv_bytes / BYTES_PER_SECOND + query_key_pairs * pair_flops / FLOPS

    seconds = gemm_seconds + attention_seconds
    return batch * output / seconds if output > 1 else 1e3 * seconds


def read_runs(server: str, shape: str) -> Runs:
    file = HERE / "results" / f"{server}-{shape}.json"
    workloads = json.loads(file.read_text())["workloads"] if file.exists() else {}
    return {
        name: [run.get("tokens_per_s", run["ttft_ms"]) for run in runs]
        for name, runs in workloads.items()
    }


def speedup(workload: str, ours: float, theirs: float) -> float:
    """How many times faster `ours` is. W4's figure is a latency, and the others' a throughput."""
    return theirs / ours if workload == "W4" else ours / theirs


def format_figure(value: float) -> str:
    return f"{value:,.1f}" if value < 100 else f"{value:,.0f}"


def median_and_range(values: list[float]) -> str:
    middle, low, high = map(format_figure, (median(values), min(values), max(values)))
    return middle if low == high else f"{middle} ({low} to {high})"


def print_table(shape: str, ours: Runs, theirs: Runs, floors: dict[str, float]) -> None:
    print(f"\n| {shape} | Appliance | SGLang | Speed | Floor | Of the floor |")
    for name, runs in ours.items():
        sglang_cells = ["", ""]
        if name in theirs:
            ratio = speedup(name, median(runs), median(theirs[name]))
            sglang_cells = [median_and_range(theirs[name]), f"{ratio:.2f}x"]
        share_of_floor = speedup(name, median(runs), floors[name])
        floor_cells = [format_figure(floors[name]), f"{share_of_floor:.0%}"]
        print("", name, median_and_range(runs), *sglang_cells, *floor_cells, "", sep=" | ")


def draw_bars(chart: Any, shape: str, ours: Runs, theirs: Runs, floors: dict[str, float]) -> None:
    for offset, label, results in (-0.2, "Appliance", ours), (0.2, "SGLang 0.5.17", theirs):
        percents = [
            100 * speedup(name, median(runs), floors[name]) for name, runs in results.items()
        ]
        positions = [index + offset for index in range(len(percents))]
        bars = chart.bar(positions, percents, width=0.4, label=label)
        chart.bar_label(bars, fmt="%.0f")
    chart.set(title=shape, xticks=range(len(ours)), xticklabels=list(ours), ylim=(0, 108))


def main() -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    charts = dict(zip(COMPARED, figure.subplots(1, 2, sharey=True), strict=True))
    for folder in sorted((HERE / "shapes").iterdir()):
        model, _ = read_model(str(folder), Settings(load_format="dummy", skip_tokenizer_init=True))
        assert model.decoder
        shape = folder.name
        ours = read_runs("appliance", shape)
        theirs = read_runs("sglang", shape)
        floors = {name: floor(model.decoder, WORKLOADS[name]) for name in ours}
        print_table(shape, ours, theirs, floors)
        if shape in charts:
            draw_bars(charts[shape], shape, ours, theirs, floors)
    charts[COMPARED[0]].set_ylabel("Speed, in % of the floor's")
    charts[COMPARED[1]].legend(frameon=False, ncols=2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(
            HERE.parents[1] / "docs" / "performance.svg", metadata={"Date": None, "Creator": None}
        )


if __name__ == "__main__":
    main()
