"""Writes the dashboards: python ops/grafana/generate.py [FOLDER]"""

import sys
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from panels import Panel, board, graph, latency, mean, number, quantile, rate, series, total

FIRST_TOKEN, GAP = "sglang:time_to_first_token_seconds", "sglang:inter_token_latency_seconds"
FIRST_TOKEN_SLO, GAP_SLO = 2, 0.2  # As in the alerts.
REPLIES, INFERENCE = "sglang:http_responses_total", 'endpoint=~"/generate|/v1/.*"'
OPERATIONS, TENANT_TOKENS = "appliance_admin_operations_total", "appliance_tenant_tokens_total"
DONE, BILLED = 'outcome="success"', 'kind!="cached"'
COMMITS = "appliance_weight_commit_seconds"
ROUTINE = "cache.flush|request.*|weights.*|engine.*|memory.*"  # A trainer does these at each step.
Rows = list[list[Panel]]


def now(name: str, by: str = "", fold: str = "sum") -> str:
    return f"{fold} by ({by}) ({series(name)})"


def happened(name: str, by: str, *matchers: str) -> str:
    return f"sum by ({by}) (increase({series(name, *matchers)}[20s])) > 0"


def health() -> Rows:
    failures = rate(REPLIES, INFERENCE, 'status_code=~"5.."')
    return [
        [
            number("Ready", now("appliance_ready", fold="min"), "bool_yes_no", least=1),
            number(
                "Failing",
                f"({failures} or vector(0)) / {rate(REPLIES, INFERENCE)}",
                "percentunit",
                0.05,
            ),
            number("First token, p95", quantile(0.95, FIRST_TOKEN), "s", FIRST_TOKEN_SLO),
            number("Token gap, p95", quantile(0.95, GAP), "s", GAP_SLO),
            number("Utilization", now("sglang:utilization", fold="max"), "percentunit", 0.95),
            number("Output tokens/s", now("sglang:gen_throughput"), "short"),
        ],
        [
            latency("Time to first token", FIRST_TOKEN, FIRST_TOKEN_SLO),
            latency("Gap between tokens", GAP, GAP_SLO),
            latency("Whole request", "sglang:e2e_request_latency_seconds"),
        ],
        [
            graph(
                "Replies",
                {"{{status_code}}": rate(REPLIES, INFERENCE, by="status_code")},
                "reqps",
                "499: the client left.",
            ),
            graph(
                "Sequences",
                {
                    "running": now("sglang:num_running_reqs"),
                    "queued": now("sglang:num_queue_reqs"),
                    "full batch": now("sglang:max_running_requests_under_SLO"),
                },
                "short",
            ),
            graph(
                "Tokens a second",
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


def engine() -> Rows:
    busy = rate("appliance_step_seconds_sum", by="kind")
    pool = {
        use: now(f"sglang:kv_{name}_tokens")
        for use, name in (("in use", "used"), ("cached", "evictable"), ("free", "available"))
    }
    return [
        [
            graph(
                "Engine time, by kind of step",
                {"{{kind}}": busy},
                "percentunit",
                "The rest is waiting for work.",
            ),
            graph(
                "A request's time, by stage",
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
                "Batch shape",
                {
                    "{{kind}} rows": mean("appliance_step_rows", "kind"),
                    "{{kind}} tokens": mean("appliance_step_tokens", "kind"),
                },
                "short",
            ),
            graph(
                "Memory bandwidth while stepping",
                {"{{kind}}": f"{rate('appliance_step_bytes_total', by='kind')} / {busy}"},
                "Bps",
                "Computed from the batch. A shared prefix counts once for each row.",
            ),
            graph(
                "Arithmetic while stepping",
                {"{{kind}}": f"{rate('appliance_step_flops_total', by='kind')} / {busy}"},
                "flops",
                "Computed from the batch.",
            ),
            graph(
                "FlashInfer failures",
                {"plans": rate("appliance_flashinfer_plan_failures_total")},
                "ops",
                "After each, prompts take a slower kernel for a while. The log has the cause.",
            ),
        ],
        [
            graph("KV pool, in tokens", pool, "short"),
            graph(
                "Prefix cache hits",
                {"share of prompt tokens": now("sglang:cache_hit_rate", fold="avg")},
                "percentunit",
            ),
            graph("Preemptions", {"sequences": rate("sglang:num_retracted_requests_total")}, "ops"),
            graph("Memory, by use", {"{{use}}": now("appliance_memory_bytes", "use")}, "bytes"),
        ],
        [
            graph(
                "Adapters",
                {
                    "registered": now("appliance_adapters"),
                    "on the host": now("appliance_adapters_on_host"),
                    "on the device": now("appliance_adapters_on_device"),
                    "in use": now("appliance_adapters_in_use"),
                    "slots": now("appliance_adapter_slots"),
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
                "Steady loads mean that more are in use than fit.",
            ),
            graph("Time to read an adapter", {"mean": mean("appliance_adapter_read_seconds")}, "s"),
        ],
        [
            graph(
                "GPU memory",
                {
                    "used": now("appliance_gpu_memory_used_bytes"),
                    "installed": now("appliance_gpu_memory_total_bytes"),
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
        rate(TENANT_TOKENS, f'kind="{kind}"', by="name") for kind in ("cached", "prompt")
    )
    refusals = rate("appliance_tenant_refusals_total", by="name, reason")
    return [
        [
            number("Requests", total("sglang:num_requests_total"), "short"),
            number("Prompt tokens", total("sglang:prompt_tokens_total"), "short"),
            number("Output tokens", total("sglang:generation_tokens_total"), "short"),
            number("Aborted requests", total("sglang:num_aborted_requests_total"), "short"),
        ],
        [
            graph(
                "Tokens a second, by tenant",
                top(rate(TENANT_TOKENS, BILLED, by="name")),
                "short",
                "For bills, use /admin/v1/usage.",
            ),
            graph(
                "Requests, by tenant",
                top(rate("appliance_tenant_requests_total", by="name")),
                "reqps",
            ),
        ],
        [
            graph("Refusals", {"{{name}}: {{reason}}": f"topk(10, {refusals})"}, "reqps"),
            graph("Cached share of prompts, by tenant", top(f"{cached} / {prompt}"), "percentunit"),
        ],
    ]


def changes() -> Rows:
    recent = f"sum by (action, outcome) (increase({series(OPERATIONS)}[$__rate_interval])) > 0"
    return [
        [
            number("Restarts", total("appliance_restarts_total"), "short", 1),
            number("Changes", total(OPERATIONS, DONE), "short"),
            number(
                "Database answers", now("appliance_database_up", fold="min"), "bool_yes_no", least=1
            ),
            number(
                "Usage not yet stored", now("appliance_journal_lag_seconds", fold="max"), "s", 120
            ),
        ],
        [
            latency("Time to first token, against the changes", FIRST_TOKEN, FIRST_TOKEN_SLO),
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
            graph("Pause at a commit", {"mean": mean(COMMITS)}, "s"),
            graph(
                "Stopped by a trainer",
                {"paused": now("appliance_paused"), "memory released": now("appliance_asleep")},
                "short",
            ),
        ],
        [
            graph(
                "Restarts so far", {"{{role}}": now("appliance_restarts_total", "role")}, "short"
            ),
            graph(
                "The last start",
                {"{{phase}}": now("appliance_startup_phase_seconds", "phase", "max")},
                "s",
            ),
            graph(
                "Version and model",
                {"{{version}} {{model_name}}": now("appliance_ready", "version, model_name")},
                "short",
            ),
        ],
    ]


def main(folder: Path) -> None:
    restarts = happened("appliance_restarts_total", "role")
    events = {
        "Restarts": (restarts, "The {{role}} restarted"),
        "Flushes": (happened(OPERATIONS, "action", DONE, 'action="cache.flush"'), "Cache flushed"),
        "Weights": (happened(f"{COMMITS}_count", "instance"), "New weights"),
        "Other changes": (
            happened(OPERATIONS, "action", DONE, f'action!~"{ROUTINE}"'),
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
