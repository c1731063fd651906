"""Writes the dashboards: python ops/grafana/generate.py [FOLDER]"""

import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from panels import (
    Panel,
    board,
    gauge,
    graph,
    increase,
    latency,
    mean,
    quantile,
    rate,
    series,
    stacked,
    stat_panel,
    total,
)

TTFT = "sglang:time_to_first_token_seconds"
ITL = "sglang:inter_token_latency_seconds"
# In seconds, as in the alerts.
TTFT_SLO = 2
ITL_SLO = 0.2
RESPONSES = "sglang:http_responses_total"
OPERATIONS = "appliance_admin_operations_total"
TENANT_TOKENS = "appliance_tenant_tokens_total"
COMMITS = "appliance_weight_commit_seconds"
STATE = "appliance_model_state"
OF_ALL_MODELS = "Of all models, whichever are chosen."
INFERENCE = 'endpoint=~"/generate|/v1/.*"'
SUCCEEDED = 'outcome="success"'
OF_TENANT = "tenant, name"  # Two tenants may have one name.
BILLED = 'kind!="cached"'
ROUTINE = "cache.flush|request.*|weights.*|engine.*|memory.*"  # A trainer does these at each step.
Rows = list[list[Panel]]


def just_increased(name: str, by: str, *matchers: str) -> str:
    """A query that has a value only where a counter has just increased, for an annotation."""
    return f"{increase(name, *matchers, by=by, over='20s')} > 0"


def all_ready() -> str:
    """1 unless a model cannot serve. One that sleeps or is unloaded wakes on a request."""
    resting = series(STATE, 'state=~"asleep|unloaded"')
    failed = series(STATE, 'state="failed"')  # It may never have had an engine.
    ready = series("appliance_ready")
    return f"min(max by (instance, model_name) ({ready} or {resting} or 0 * {failed}))"


def worst(title: str, query: str, unit: str, limit: float) -> Panel:
    """A busy, fast model would hide a slow one in a figure of both."""
    panel = stat_panel(title, f"max({query})", unit, red_from=limit)
    return panel.description("Of the model where it is highest.")


def health() -> Rows:
    failures = rate(RESPONSES, INFERENCE, 'status_code=~"5.."')
    return [
        [
            stat_panel("Ready", all_ready(), "bool_yes_no", red_below=1).description(
                "No, if any chosen model cannot serve. A sleeping model can."
            ),
            stat_panel(
                "5xx responses",
                f"({failures} or vector(0)) / {rate(RESPONSES, INFERENCE)}",
                "percentunit",
                red_from=0.05,
            ).description(OF_ALL_MODELS),
            worst("TTFT, p95", quantile(0.95, TTFT), "s", TTFT_SLO),
            worst("Inter-token latency, p95", quantile(0.95, ITL), "s", ITL_SLO),
            worst("Utilization", series("sglang:utilization"), "percentunit", 0.95),
            stat_panel("Output tokens/s", f"sum({series('sglang:gen_throughput')})", "short"),
        ],
        [
            latency("Time to first token", TTFT, TTFT_SLO),
            latency("Inter-token latency", ITL, ITL_SLO),
            latency("End-to-end latency", "sglang:e2e_request_latency_seconds"),
        ],
        [
            graph(
                "Responses, by status",
                {"{{status_code}}": rate(RESPONSES, INFERENCE, by="status_code")},
                "reqps",
                f"{OF_ALL_MODELS} 499: the client disconnected.",
            ),
            graph(
                "Sequences",
                {
                    "running": gauge("sglang:num_running_reqs"),
                    "queued": gauge("sglang:num_queue_reqs"),
                    "full batch": gauge("sglang:max_running_requests_under_SLO"),
                },
                "short",
            ),
            graph(
                "Tokens per second",
                {
                    "prompt": rate("sglang:prompt_tokens_total"),
                    "cached": rate("sglang:cached_tokens_total"),
                    "output": rate("sglang:generation_tokens_total"),
                },
                "short",
                "Counted when a request ends.",
            ),
        ],
    ]


def shared_memory() -> list[Panel]:
    """How the models share the devices."""

    def memory(place: str) -> dict[str, str]:
        held = series("appliance_model_memory_bytes", f'place="{place}"')
        return {"": f"sum by (model_name) ({held})"}

    return [
        stacked(
            graph(
                "Device memory, by model",
                memory("device"),
                "bytes",
                "What each model has been given, on all its devices.",
            )
        ),
        stacked(
            graph(
                "Host memory, by model",
                memory("host"),
                "bytes",
                "Copies of weights, for a fast wake. --max-sleeping-bytes limits them.",
            )
        ),
        stacked(graph("Models, by state", {"{{state}}": gauge(STATE, "state")}, "short")),
        graph(
            "Sleeps in five minutes",
            {"": increase("appliance_model_sleeps_total", over="5m")},
            "short",
            "Constant sleeping means that more models are in use than fit.",
        ),
    ]


def engine() -> Rows:
    busy = rate("appliance_step_seconds_sum", by="kind")
    awake = series(STATE, 'state="ready"')
    uses = f"{series('appliance_memory_bytes')} and on (instance, model_name) {awake}"
    memory = f"sum by (model_name, use) ({uses})"
    pool = {
        use: gauge(f"sglang:kv_{name}_tokens")
        for use, name in (("in use", "used"), ("cached", "evictable"), ("free", "available"))
    }
    return [
        [
            graph(
                "Engine time, by kind of step",
                {"{{kind}}": busy},
                "percentunit",
                "The rest is idle time.",
            ),
            graph(
                "Request latency, by stage",
                {"{{stage}}": mean("sglang:per_stage_req_latency_seconds", "stage")},
                "s",
                "Means.",
            ),
            graph(
                "Step time",
                {
                    "{{kind}}, mean": mean("appliance_step_seconds", "kind"),
                    "{{kind}}, p99": quantile(0.99, "appliance_step_seconds", "kind, le"),
                },
                "s",
            ),
        ],
        [
            graph(
                "Batch size",
                {
                    "{{kind}} rows": mean("appliance_step_rows", "kind"),
                    "{{kind}} tokens": mean("appliance_step_tokens", "kind"),
                },
                "short",
            ),
            graph(
                "Memory bandwidth during steps",
                {"{{kind}}": f"{rate('appliance_step_bytes_total', by='kind')} / {busy}"},
                "Bps",
                "Computed from the batch. A shared prefix counts once for each row.",
            ),
            graph(
                "FLOP/s during steps",
                {"{{kind}}": f"{rate('appliance_step_flops_total', by='kind')} / {busy}"},
                "flops",
                "Computed from the batch.",
            ),
        ],
        [
            graph(
                "FlashInfer failures",
                {"plans": rate("appliance_flashinfer_plan_failures_total")},
                "ops",
                "After each, prefill uses a slower kernel for a while. The log has the cause.",
            ),
            graph(
                "Clipped in the FP8 KV cache",
                {"values": rate("appliance_kv_clipped_values_total")},
                "ops",
                "Outputs are less accurate. The log has the remedy.",
            ),
        ],
        [
            graph("KV cache, in tokens", pool, "short"),
            graph(
                "Prefix cache hit rate",
                {"share of prompt tokens": gauge("sglang:cache_hit_rate", aggregate="avg")},
                "percentunit",
            ),
            graph("Preemptions", {"sequences": rate("sglang:num_retracted_requests_total")}, "ops"),
            graph("Memory, by use", {"{{use}}": memory}, "bytes", "Of the models that are awake."),
        ],
        shared_memory(),
        [
            graph(
                "Adapters",
                {
                    "registered": gauge("appliance_adapters"),
                    "on the host": gauge("appliance_adapters_on_host"),
                    "on the device": gauge("appliance_adapters_on_device"),
                    "in use": gauge("appliance_adapters_in_use"),
                    "slots": gauge("appliance_adapter_slots"),
                },
                "short",
            ),
            graph(
                "Adapter loads",
                {
                    "from disk": rate("appliance_adapter_read_seconds_count"),
                    "to the device": rate("appliance_adapter_copies_total"),
                },
                "ops",
                "Constant loading means that more adapters are in use than fit.",
            ),
            graph("Adapter read time", {"mean": mean("appliance_adapter_read_seconds")}, "s"),
        ],
        [
            graph(
                "GPU memory",
                {
                    "used": gauge("appliance_gpu_memory_used_bytes"),
                    "installed": gauge("appliance_gpu_memory_total_bytes"),
                },
                "bytes",
            ),
            graph("GPU power", {"{{instance}}": series("appliance_gpu_power_watts")}, "watt"),
            graph(
                "GPU temperature",
                {"{{instance}}": series("appliance_gpu_temperature_celsius")},
                "celsius",
                limit=85,
            ),
        ],
    ]


def tenants() -> Rows:
    def top(query: str) -> dict[str, str]:
        return {"{{name}}": f"topk(10, {query})"}

    cached, prompt = (
        rate(TENANT_TOKENS, f'kind="{kind}"', by=OF_TENANT) for kind in ("cached", "prompt")
    )
    refusals = rate("appliance_tenant_refusals_total", by=f"{OF_TENANT}, reason")
    used, limit = (
        gauge(f"appliance_tenant_budget_{name}", by="tenant, budget", aggregate="max")
        for name in ("used", "limit")
    )
    cost = "appliance_tenant_cost_total"
    return [
        [
            stat_panel("Requests", total("sglang:num_requests_total"), "short"),
            stat_panel("Prompt tokens", total("sglang:prompt_tokens_total"), "short"),
            stat_panel("Output tokens", total("sglang:generation_tokens_total"), "short"),
            stat_panel("Aborted requests", total("sglang:num_aborted_requests_total"), "short"),
            stat_panel("Cost", f"sum(increase({series(cost)}[$__range]))", "short"),
        ],
        [
            graph(
                "Tokens per second, by tenant",
                top(rate(TENANT_TOKENS, BILLED, by=OF_TENANT)),
                "short",
                f"{OF_ALL_MODELS} For bills, use /admin/v1/usage.",
            ),
            graph(
                "Requests, by tenant",
                top(rate("appliance_tenant_requests_total", by=OF_TENANT)),
                "reqps",
                OF_ALL_MODELS,
            ),
        ],
        [
            graph(
                "Cost per hour, by tenant",
                top(f"3600 * {rate(cost, by=OF_TENANT)}"),
                "short",
                f"In --currency. {OF_ALL_MODELS} For bills, use `appliance statement`.",
            ),
            graph(
                "Budgets used",
                {"{{tenant}}: {{budget}}": f"topk(10, {used} / ({limit} > 0))"},
                "percentunit",
                "In each budget's current period.",
                limit=0.8,
            ),
        ],
        [
            graph(
                "Tokens per second, by model",
                {
                    "prompt": rate("sglang:prompt_tokens_total"),
                    "output": rate("sglang:generation_tokens_total"),
                },
                "short",
            ),
            graph("Requests, by model", {"": rate("sglang:num_requests_total")}, "reqps"),
        ],
        [
            graph(
                "Refusals",
                {"{{name}}: {{reason}}": f"topk(10, {refusals})"},
                "reqps",
                OF_ALL_MODELS,
            ),
            graph(
                "Cached share of prompts, by tenant",
                top(f"{cached} / {prompt}"),
                "percentunit",
                OF_ALL_MODELS,
            ),
        ],
    ]


def changes() -> Rows:
    recent = f"{increase(OPERATIONS, by='action, outcome')} > 0"
    return [
        [
            stat_panel("Restarts", total("appliance_restarts_total"), "short", red_from=1),
            stat_panel("Changes", total(OPERATIONS, SUCCEEDED), "short"),
            stat_panel(
                "Database up",
                gauge("appliance_database_up", aggregate="min"),
                "bool_yes_no",
                red_below=1,
            ),
            stat_panel(
                "Usage journal lag",
                gauge("appliance_journal_lag_seconds", aggregate="max"),
                "s",
                red_from=120,
            ),
        ],
        [
            latency("Time to first token, with changes marked", TTFT, TTFT_SLO),
            graph(
                "Admin operations",
                {"{{action}}: {{outcome}}": recent},
                "short",
                "`appliance audit` says by whom.",
            ),
        ],
        [
            graph(
                "Weight updates",
                {
                    "committed": rate(f"{COMMITS}_count"),
                    "dropped": rate("appliance_weight_update_failures_total"),
                },
                "ops",
            ),
            graph("Pause for a weight commit", {"mean": mean(COMMITS)}, "s"),
            graph(
                "Paused or asleep",
                {"paused": gauge("appliance_paused"), "memory released": gauge("appliance_asleep")},
                "short",
            ),
        ],
        [
            graph(
                "Restarts so far", {"{{role}}": gauge("appliance_restarts_total", "role")}, "short"
            ),
            graph(
                "Last startup, by phase",
                {"{{phase}}": gauge("appliance_startup_phase_seconds", "phase", "max")},
                "s",
            ),
            graph(
                "Version and model",
                {"{{version}}": gauge("appliance_ready", "version")},
                "short",
            ),
        ],
    ]


def main(folder: Path) -> None:
    restarts = just_increased("appliance_restarts_total", "role")
    events = {
        "Restarts": (restarts, "The {{role}} restarted"),
        "Flushes": (
            just_increased(OPERATIONS, "action", SUCCEEDED, 'action="cache.flush"'),
            "Cache flushed",
        ),
        "Weights": (
            just_increased(f"{COMMITS}_count", "instance"),
            "New weights for {{model_name}}",
        ),
        "Other changes": (
            just_increased(OPERATIONS, "action", SUCCEEDED, f'action!~"{ROUTINE}"'),
            "{{action}}",
        ),
    }
    for rows, title in [
        (health, "Is it healthy and within its SLO?"),
        (engine, "Where do the engine's time and memory go?"),
        (tenants, "Who uses what?"),
        (changes, "What changed?"),
    ]:
        built = board(rows.__name__, title, rows(), events).build()
        for control in [*(built.links or ()), *(built.annotations.list_val or ())]:
            control.placement = None  # The builder's default hides them in a menu.
        text = JSONEncoder(sort_keys=True, indent=1).encode(built)
        (folder / f"{rows.__name__}.json").write_text(text + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent / "dashboards")
