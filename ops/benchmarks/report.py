"""Prints the manual's tables from `results`, and draws their chart. It needs matplotlib."""

import json
from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

from appliance.bench.workloads import WORKLOADS, Workload
from appliance.config.layout import num_dense_weights, num_expert_weights
from appliance.config.model import DecoderSpec
from appliance.config.settings import Settings
from appliance.frontend.startup.model import read_model

HERE = Path(__file__).parent
BYTES_A_SECOND, FLOPS = 3.0e12, 700e12
COMPARED = "llama-3.1-8b", "qwen3-0.6b"
Runs = dict[str, list[float]]


def floor(spec: DecoderSpec, load: Workload) -> float:
    """In tokens a second, or for a lone first token in milliseconds."""
    attention, hidden = spec.layers[0].mixer, spec.hidden_size
    dense, routed = num_dense_weights(spec), num_expert_weights(spec)
    share = spec.moe.top_k / spec.moe.num_experts if spec.moe else 0.0
    rows, head = load.concurrency or load.requests, spec.vocab_size * hidden
    prompt, output, shared = load.input_tokens, load.output_tokens, load.shared_prefix
    weights = 2 * output * (dense + head + routed * (1 - (1 - share) ** rows))
    products = 2 * rows * ((prompt + output) * (dense + routed * share) + output * head)
    token = 2 * spec.num_layers * attention.kv_parts * attention.num_kv_heads * attention.head_dim
    kv = token * output * (shared + rows * (prompt + output / 2))
    pairs = rows * (prompt * (shared + prompt / 2) + output * shared)
    scores = (
        2
        * pairs
        * spec.num_layers
        * attention.num_heads
        * (attention.head_dim + attention.value_dim)
    )
    seconds = kv / BYTES_A_SECOND + max(weights / BYTES_A_SECOND, products / FLOPS) + scores / FLOPS
    return rows * output / seconds if output > 1 else 1e3 * seconds


def runs_of(server: str, shape: str) -> Runs:
    file = HERE / "results" / f"{server}-{shape}.json"
    found = json.loads(file.read_text())["workloads"] if file.exists() else {}
    return {
        name: [r.get("tokens_per_s", r["ttft_ms"]) for r in runs] for name, runs in found.items()
    }


def speed(name: str, ours: float, theirs: float) -> float:
    return theirs / ours if name == "W4" else ours / theirs


def spread(values: list[float]) -> str:
    middle, *ends = (f"{v:,.{int(v < 100)}f}" for v in (median(values), min(values), max(values)))
    return middle if ends[0] == ends[1] else f"{middle} ({ends[0]} to {ends[1]})"


def main() -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    charts = dict(zip(COMPARED, figure.subplots(1, 2, sharey=True), strict=True))
    for folder in sorted((HERE / "shapes").iterdir()):
        spec = read_model(str(folder), Settings(load_format="dummy", skip_tokenizer_init=True))[
            0
        ].decoder
        assert spec
        ours, theirs = runs_of("appliance", folder.name), runs_of("sglang", folder.name)
        floors = {name: floor(spec, WORKLOADS[name]) for name in ours}
        print(f"\n| {folder.name} | Appliance | SGLang | Speed | Floor | Of the floor |")
        for name, runs in ours.items():
            mine, peer = median(runs), ["", ""]
            if name in theirs:
                peer = [spread(theirs[name]), f"{speed(name, mine, median(theirs[name])):.2f}x"]
            best = spread([floors[name]]), f"{speed(name, mine, floors[name]):.0%}"
            print("", name, spread(runs), *peer, *best, "", sep=" | ")
        if chart := charts.get(folder.name):
            for shift, label, found in (-0.2, "Appliance", ours), (0.2, "SGLang 0.5.17", theirs):
                shares = [100 * speed(n, median(runs), floors[n]) for n, runs in found.items()]
                places = [place + shift for place in range(len(shares))]
                chart.bar_label(chart.bar(places, shares, 0.4, label=label), fmt="%.0f")
            chart.set(
                title=folder.name, xticks=range(len(ours)), xticklabels=[*ours], ylim=(0, 108)
            )
    charts[COMPARED[0]].set_ylabel("Speed, in % of the floor's")
    charts[COMPARED[1]].legend(frameon=False, ncols=2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(
            HERE.parents[1] / "docs" / "performance.svg", metadata={"Date": None, "Creator": None}
        )


if __name__ == "__main__":
    main()
