"""Prometheus counters and histograms.

Each process writes its own files in the shared folder, so that counts add up over processes and
outlast a child. Every label's values come from the code or the operator, and none from a caller.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import product
from typing import Final, NamedTuple

from prometheus_client import Counter, Gauge, Histogram

from appliance.config.telemetry import TelemetryConfig

STEP_KINDS = ("prompt", "decode")
STAGES = ("tokenize", "prefill_waiting", "prefill_forward", "decode_loop")
# Per-tenant totals are kept as gauges of this mode, which puts them in files of their own. The
# data port never opens those; the admin port shows them as the counters that they are.
TENANT_MODE: Final = "sum"

_SHORT_SECONDS = (0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.03, 0.04, 0.06, 0.08)
_LATENCY_BUCKETS = (
    *_SHORT_SECONDS,
    0.1,
    0.2,
    0.4,
    0.6,
    0.8,
    1,
    2,
    4,
    6,
    8,
    10,
    20,
    40,
    60,
    80,
    100,
    200,
    400,
)
_STEP_BUCKETS = (0.0005, *(bound for bound in _LATENCY_BUCKETS if bound <= 8))
_LENGTH_BUCKETS = (
    1,
    10,
    30,
    100,
    300,
    500,
    1000,
    2000,
    4000,
    8000,
    16e3,
    32e3,
    66e3,
    132e3,
    262e3,
    1.1e6,
)
_POWERS_OF_TWO = tuple(2**power for power in range(15))


class Reading(NamedTuple):
    """The current value of a gauge, with its name and help text."""

    name: str
    help_text: str
    value: float


def engine_labels(config: TelemetryConfig, replica: int | None = None) -> dict[str, str]:
    """The labels of SGLang's engine metrics. `dp_rank` is there only with several replicas."""
    labels = {
        "model_name": config.model_name,
        "engine_type": config.engine_type,
        "tp_rank": "0",
        "pp_rank": "0",
    }
    if replica is not None and config.replicas > 1:
        labels["dp_rank"] = str(replica)
    return labels


def short_labels(engine: dict[str, str]) -> dict[str, str]:
    """The subset of `engine_labels` that the `appliance_*` metrics carry."""
    return {name: value for name, value in engine.items() if name in ("model_name", "dp_rank")}


class _Histogram(Histogram):
    """A histogram that can record many equal observations at the cost of one."""

    def observe_many(self, value: float, count: int) -> None:
        self._sum.inc(value * count)
        self._buckets[bisect_left(self._upper_bounds, value)].inc(count)


def _counter(name: str, help_text: str, **labels: str) -> Counter:
    """A counter's series, created now, since `rate` misses the first increase of a new one."""
    return Counter(name, help_text, list(labels), registry=None).labels(**labels)


def _histogram(name: str, help_text: str, buckets: Sequence[float], **labels: str) -> _Histogram:
    return _Histogram(name, help_text, list(labels), buckets=buckets, registry=None).labels(
        **labels
    )


class StepMetrics:
    """The engine's metrics for one kind of step, `prompt` (prefill) or `decode`."""

    def __init__(self, engine: dict[str, str], kind: str) -> None:
        labels = short_labels(engine) | {"kind": kind}
        self.seconds = _histogram(
            "appliance_step_seconds", "Duration of an engine step.", _STEP_BUCKETS, **labels
        )
        self.rows = _histogram(
            "appliance_step_rows", "Sequences in a step.", _POWERS_OF_TWO, **labels
        )
        self.tokens = _histogram(
            "appliance_step_tokens", "Tokens in a step.", _POWERS_OF_TWO, **labels
        )
        self.bytes = _counter(
            "appliance_step_bytes_total",
            "Bytes of weights and KV cache that steps had to read.",
            **labels,
        )
        self.flops = _counter(
            "appliance_step_flops_total", "FLOPs that steps had to compute.", **labels
        )
        stage = "prefill" if kind == "prompt" else "decode"
        self.passes = {
            used_graph: _counter(
                "sglang:cuda_graph_passes_total",
                "Forward passes, by whether they replayed CUDA graphs.",
                **engine,
                mode=f"{stage}_cuda_graph" if used_graph else f"{stage}_none",
            )
            for used_graph in (False, True)
        }


class AdapterMetrics:
    """The engine's LoRA metrics.

    No label names an adapter, since any key with the scope could add names.
    """

    def __init__(self, model: str) -> None:
        self.copies = _counter(
            "appliance_adapter_copies_total", "Adapters copied to the device.", model_name=model
        )
        self._reads = _histogram(
            "appliance_adapter_read_seconds",
            "Time to read an adapter from disk into host memory.",
            _STEP_BUCKETS,
            model_name=model,
        )
        self._on_host = Gauge(
            "appliance_adapters_on_host",
            "Adapters in host memory.",
            registry=None,
            multiprocess_mode="livesum",
        )

    def read(self, seconds: float, on_host: int) -> None:
        """Records that an adapter was read from disk, and how many are now in host memory."""
        self._reads.observe_many(seconds, 1)
        self._on_host.set(on_host)


class DraftMetrics:
    """The engine's metrics of speculative decoding."""

    def __init__(self, model: str) -> None:
        self.proposed = _counter(
            "appliance_drafts_proposed_total", "Draft tokens that were verified.", model_name=model
        )
        self.accepted = _counter(
            "appliance_drafts_accepted_total", "Draft tokens that were accepted.", model_name=model
        )


class WeightMetrics:
    """The engine's metrics of weight updates."""

    def __init__(self, model: str) -> None:
        self.failures = _counter(
            "appliance_weight_update_failures_total",
            "Weight updates that failed.",
            model_name=model,
        )
        self._commits = _histogram(
            "appliance_weight_commit_seconds",
            "Time for which a weight update paused decoding.",
            _STEP_BUCKETS,
            model_name=model,
        )

    def committed(self, seconds: float) -> None:
        """Records how long the commit of an update paused decoding."""
        self._commits.observe_many(seconds, 1)


class KVTransferMetrics:
    """The KV transfer metrics of a prefill or a decode worker."""

    def __init__(self, engine: dict[str, str]) -> None:
        self.bootstrap_failures = _counter(
            "sglang:num_bootstrap_failed_reqs_total",
            "Requests whose prefill or decode peer never arrived.",
            **engine,
        )
        self.transfer_failures = _counter(
            "sglang:num_transfer_failed_reqs_total", "KV transfers that failed.", **engine
        )
        self.recomputed_pages = _counter(
            "appliance_handover_missed_pages_total",
            "KV pages that a decode worker did not receive, and recomputed.",
            **engine,
        )
        self._speed = _histogram(
            "sglang:kv_transfer_speed_gb_s",
            "Speed of a KV transfer, in GB/s.",
            _LATENCY_BUCKETS,
            **engine,
        )
        self._latency = _histogram(
            "sglang:kv_transfer_latency_ms",
            "Duration of a KV transfer, in ms.",
            _POWERS_OF_TWO,
            **engine,
        )

    def observe_transfer(self, num_bytes: int, seconds: float) -> None:
        self._latency.observe_many(seconds * 1e3, 1)
        if num_bytes:
            self._speed.observe_many(num_bytes / 1e9 / seconds, 1)


def offload_page_counters(model: str) -> dict[str, Counter]:
    """The counters of KV offloading, by event."""
    help_text = (
        "Offloaded KV pages: saved to host memory or restored from it; "
        "written to disk, read from it, or found corrupt."
    )
    return {
        event: _counter("appliance_tier_pages_total", help_text, model_name=model, event=event)
        for event in ("saved", "restored", "written", "read", "corrupt")
    }


def expert_move_counter(model: str) -> Counter:
    return _counter(
        "appliance_expert_moves_total",
        "Experts copied to another slot by load balancing.",
        model_name=model,
    )


def clipped_kv_counter(model: str) -> Counter:
    return _counter(
        "appliance_kv_clipped_values_total",
        "Numbers that were too large for the FP8 KV cache.",
        model_name=model,
    )


@cache
def flashinfer_failure_counter() -> Counter:
    """The counter of failed FlashInfer plans, for any rank and for a draft model too.

    A process has only one, since two would overwrite each other in its file.
    """
    help_text = (
        "FlashInfer plans that failed. Triton runs prefill attention for a while after each."
    )
    return Counter("appliance_flashinfer_plan_failures_total", help_text, registry=None)


def preemption_counter(engine: dict[str, str]) -> Counter:
    return _counter("sglang:num_retracted_requests_total", "Preemptions.", **engine)


class TenantMetrics:
    """A frontend's totals by tenant, over all models."""

    def __init__(self) -> None:
        self.requests = _tenant_total("requests", "Finished requests.")
        self.tokens = _tenant_total("tokens", "Tokens: prompt, cached, completion.", "kind")
        self.cost = _tenant_total("cost", "The cost of finished requests, in `--currency`.")


class RequestMetrics:
    """A frontend's metrics of one model's requests, tokens and latency."""

    def __init__(self, model: str, tenants: TenantMetrics) -> None:
        self.tenants = tenants
        labels = {"model_name": model}
        engine = engine_labels(TelemetryConfig(model))

        def by_streaming(name: str, help_text: str) -> dict[bool, Counter]:
            return {
                is_streaming: _counter(
                    f"sglang:{name}_total",
                    help_text,
                    **labels,
                    is_streaming=str(is_streaming).lower(),
                )
                for is_streaming in (False, True)
            }

        def seconds(
            name: str, help_text: str, buckets: Sequence[float] = _LATENCY_BUCKETS
        ) -> _Histogram:
            return _histogram(f"sglang:{name}_seconds", help_text, buckets, **labels)

        def length(name: str, help_text: str) -> _Histogram:
            return _histogram(
                f"sglang:{name}_tokens_histogram", help_text, _LENGTH_BUCKETS, **labels
            )

        self.requests = by_streaming("num_requests", "Finished requests.")
        self.prompt_tokens = by_streaming("prompt_tokens", "Prompt tokens, cached ones included.")
        self.generation_tokens = by_streaming("generation_tokens", "Output tokens.")
        self.cached_tokens = _counter(
            "sglang:cached_tokens_total",
            "Prompt tokens found in the prefix cache.",
            **labels,
            cache_source="device",
        )
        self.aborted = _counter("sglang:num_aborted_requests_total", "Aborted requests.", **labels)
        self.time_to_first_token = seconds(
            "time_to_first_token", "Time from a request's arrival to its first token."
        )
        self.inter_token_latency = seconds(
            "inter_token_latency", "Time between two tokens of a sequence.", _STEP_BUCKETS
        )
        self.e2e_latency = seconds(
            "e2e_request_latency",
            "Time from a request's arrival to its end.",
            (*_LATENCY_BUCKETS, 600, 1200, 1800, 2400),
        )
        self.prompt_length = length("prompt", "Prompt tokens of a request.")
        self.uncached_length = length("uncached_prompt", "Prompt tokens that a request computed.")
        self.output_length = length("generation", "Output tokens of a request.")
        self.queue_time = _histogram(
            "sglang:queue_time_seconds",
            "Time that a request spent in the waiting queue.",
            _LATENCY_BUCKETS,
            **engine,
        )
        self.stages = {
            stage: _histogram(
                "sglang:per_stage_req_latency_seconds",
                "Time that a request spent in a stage.",
                _LATENCY_BUCKETS,
                **engine,
                stage=stage,
            )
            for stage in STAGES
        }


class HttpMetrics:
    """One port's HTTP metrics, under SGLang's names for the data port and ours for admin."""

    def __init__(self, port: str, actions: Iterable[str]) -> None:
        prefix = "sglang:http" if port == "data" else "appliance_admin_http"
        labels = ["endpoint", "method"]
        self.requests = Counter(f"{prefix}_requests_total", "HTTP requests.", labels, registry=None)
        self.responses = Counter(
            f"{prefix}_responses_total", "HTTP responses.", [*labels, "status_code"], registry=None
        )
        self.active = Gauge(
            f"{prefix}_requests_active",
            "HTTP requests in progress.",
            labels,
            registry=None,
            multiprocess_mode="livesum",
        )
        self.refusals = _tenant_total(
            "refusals", "Refused requests, by limit or status code.", "reason"
        )
        self.operations = {
            (action, outcome): _counter(
                "appliance_admin_operations_total",
                "Control operations.",
                action=action,
                outcome=outcome,
            )
            for action, outcome in product(actions, ("success", "refused", "failed"))
        }


def _tenant_total(name: str, help_text: str, *labels: str) -> Gauge:
    """A per-tenant total. Its `name` label is the tenant, or the key's name for a private one."""
    return Gauge(
        f"appliance_tenant_{name}_total",
        help_text,
        ["tenant", "name", *labels],
        registry=None,
        multiprocess_mode=TENANT_MODE,
    )
