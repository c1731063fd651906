"""Counters and histograms. Each process writes its own files in the shared folder, so that
counts add up over processes and outlast a child.

Every label's values come from the code or the operator, and none from a caller.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import product
from typing import Final

from prometheus_client import Counter, Gauge, Histogram

from appliance.config.telemetry import TelemetryConfig

STEP_KINDS = ("prompt", "decode")
STAGES = ("tokenize", "prefill_waiting", "prefill_forward", "decode_loop")
# Per-tenant totals are kept as gauges of this mode, which puts them in files of their own. The
# data port never opens those; the admin port shows them as the counters that they are.
TENANT_MODE: Final = "sum"

_FAST = (0.001, 0.002, 0.004, 0.006, 0.008, 0.01, 0.015, 0.02, 0.03, 0.04, 0.06, 0.08)
_SECONDS = (*_FAST, 0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
_GAPS = (0.0005, *(bound for bound in _SECONDS if bound <= 8))
_LENGTHS = (1, 10, 30, 100, 300, 500, 1000, 2000, 4000, 8000, 16e3, 32e3, 66e3, 132e3, 262e3, 1.1e6)
_POWERS = tuple(2**power for power in range(15))


def engine_labels(config: TelemetryConfig, replica: int | None = None) -> dict[str, str]:
    labels = {"model_name": config.model_name, "engine_type": config.engine_type}
    own = {"dp_rank": str(replica)} if replica is not None and config.replicas > 1 else {}
    return labels | {"tp_rank": "0", "pp_rank": "0"} | own


def short_labels(engine: dict[str, str]) -> dict[str, str]:
    """For our own metrics."""
    return {name: value for name, value in engine.items() if name in ("model_name", "dp_rank")}


class _Histogram(Histogram):
    def observe_many(self, value: float, count: int) -> None:
        self._sum.inc(value * count)
        self._buckets[bisect_left(self._upper_bounds, value)].inc(count)


def _counter(name: str, meaning: str, **labels: str) -> Counter:
    """A series exists from the start, since `rate` misses the first step of one that appears."""
    return Counter(name, meaning, list(labels), registry=None).labels(**labels)


def _histogram(name: str, meaning: str, buckets: Sequence[float], **labels: str) -> _Histogram:
    return _Histogram(name, meaning, list(labels), buckets=buckets, registry=None).labels(**labels)


class StepMetrics:
    """The engine's, for one kind of step."""

    def __init__(self, engine: dict[str, str], kind: str) -> None:
        own = short_labels(engine) | {"kind": kind}
        self.seconds = _histogram("appliance_step_seconds", "Time of a step.", _GAPS, **own)
        self.rows = _histogram("appliance_step_rows", "Sequences in a step.", _POWERS, **own)
        self.tokens = _histogram("appliance_step_tokens", "Tokens in a step.", _POWERS, **own)
        self.bytes = _counter(
            "appliance_step_bytes_total", "Weights and KV that steps had to read.", **own
        )
        self.flops = _counter(
            "appliance_step_flops_total", "Arithmetic that steps had to do.", **own
        )
        stage = "prefill" if kind == "prompt" else "decode"
        self.passes = {
            graphed: _counter(
                "sglang:cuda_graph_passes_total",
                "Forward passes, by whether they replayed graphs.",
                **engine,
                mode=f"{stage}_cuda_graph" if graphed else f"{stage}_none",
            )
            for graphed in (False, True)
        }


class AdapterMetrics:
    """The engine's. No adapter is named, since any key with the scope could add names."""

    def __init__(self, model: str) -> None:
        self.copies = _counter(
            "appliance_adapter_copies_total", "Adapters copied to the device.", model_name=model
        )
        self._reads = _histogram(
            "appliance_adapter_read_seconds", "From disk to host memory.", _GAPS, model_name=model
        )
        self._on_host = Gauge(
            "appliance_adapters_on_host",
            "Adapters in host memory.",
            registry=None,
            multiprocess_mode="livesum",
        )

    def read(self, seconds: float, on_host: int) -> None:
        self._reads.observe_many(seconds, 1)
        self._on_host.set(on_host)


class DraftMetrics:
    def __init__(self, model: str) -> None:
        self.proposed = _counter(
            "appliance_drafts_proposed_total", "Draft tokens that were verified.", model_name=model
        )
        self.accepted = _counter(
            "appliance_drafts_accepted_total", "Draft tokens that stood.", model_name=model
        )


class WeightMetrics:
    def __init__(self, model: str) -> None:
        self.failures = _counter(
            "appliance_weight_update_failures_total", "Updates that were dropped.", model_name=model
        )
        self._commits = _histogram(
            "appliance_weight_commit_seconds", "Decoding's pause.", _GAPS, model_name=model
        )

    def committed(self, seconds: float) -> None:
        self._commits.observe_many(seconds, 1)


class KVTransferMetrics:
    """Of a prefill or a decode worker."""

    def __init__(self, engine: dict[str, str]) -> None:
        self.bootstrap_failures = _counter(
            "sglang:num_bootstrap_failed_reqs_total", "Requests whose partner never came.", **engine
        )
        self.transfer_failures = _counter(
            "sglang:num_transfer_failed_reqs_total", "Transfers that broke.", **engine
        )
        self.recomputed_pages = _counter(
            "appliance_handover_missed_pages_total",
            "Pages that a decode worker computed again.",
            **engine,
        )
        self._speed = _histogram(
            "sglang:kv_transfer_speed_gb_s", "Of a transfer.", _SECONDS, **engine
        )
        self._latency = _histogram(
            "sglang:kv_transfer_latency_ms", "Of a transfer.", _POWERS, **engine
        )

    def observe_transfer(self, size: int, seconds: float) -> None:
        self._latency.observe_many(seconds * 1e3, 1)
        if size:
            self._speed.observe_many(size / 1e9 / seconds, 1)


def offload_page_counters(model: str) -> dict[str, Counter]:
    meaning = "Pages saved to host memory or restored from it; written to disk, read, or corrupt."
    return {
        event: _counter("appliance_tier_pages_total", meaning, model_name=model, event=event)
        for event in ("saved", "restored", "written", "read", "corrupt")
    }


def expert_move_counter(model: str) -> Counter:
    return _counter("appliance_expert_moves_total", "Experts copied to a slot.", model_name=model)


@cache
def flashinfer_failure_counter() -> Counter:
    """The counter of failed FlashInfer plans, for any rank and for a draft model too.

    A process has only one, since two would overwrite each other in its file.
    """
    meaning = "FlashInfer plans that failed. Triton attends to prompts for a while after each."
    return Counter("appliance_flashinfer_plan_failures_total", meaning, registry=None)


def preemption_counter(engine: dict[str, str]) -> Counter:
    return _counter("sglang:num_retracted_requests_total", "Preemptions.", **engine)


class RequestMetrics:
    """A front's."""

    def __init__(self, model: str) -> None:
        own, engine = {"model_name": model}, engine_labels(TelemetryConfig(model))

        def by_streaming(name: str, meaning: str) -> dict[bool, Counter]:
            return {
                flag: _counter(
                    f"sglang:{name}_total", meaning, **own, is_streaming=str(flag).lower()
                )
                for flag in (False, True)
            }

        def seconds(name: str, meaning: str, buckets: Sequence[float] = _SECONDS) -> _Histogram:
            return _histogram(f"sglang:{name}_seconds", meaning, buckets, **own)

        def length(name: str, meaning: str) -> _Histogram:
            return _histogram(f"sglang:{name}_tokens_histogram", meaning, _LENGTHS, **own)

        self.requests = by_streaming("num_requests", "Requests that have ended.")
        self.prompt_tokens = by_streaming("prompt_tokens", "Prompt tokens, cached ones included.")
        self.generation_tokens = by_streaming("generation_tokens", "Output tokens.")
        self.cached_tokens = _counter(
            "sglang:cached_tokens_total",
            "Prompt tokens from the cache.",
            **own,
            cache_source="device",
        )
        self.aborted = _counter("sglang:num_aborted_requests_total", "Requests cut short.", **own)
        self.time_to_first_token = seconds(
            "time_to_first_token", "From arrival to the first token."
        )
        self.inter_token_latency = seconds(
            "inter_token_latency", "Between two tokens of a sequence.", _GAPS
        )
        self.e2e_latency = seconds(
            "e2e_request_latency", "From arrival to the end.", (*_SECONDS, 600, 1200, 1800, 2400)
        )
        self.prompt_length = length("prompt", "Prompt tokens of a request.")
        self.uncached_length = length("uncached_prompt", "Prompt tokens that a request computed.")
        self.output_length = length("generation", "Output tokens of a request.")
        self.queue_time = _histogram(
            "sglang:queue_time_seconds", "Wait for a slot.", _SECONDS, **engine
        )
        self.stages = {
            stage: _histogram(
                "sglang:per_stage_req_latency_seconds",
                "Time in a stage.",
                _SECONDS,
                **engine,
                stage=stage,
            )
            for stage in STAGES
        }
        self.tenant_requests = _tenant_total("requests", "Requests that have ended.")
        self.tenant_tokens = _tenant_total("tokens", "Tokens: prompt, cached, completion.", "kind")


class HttpMetrics:
    """The data port has SGLang's names, and the admin port ours."""

    def __init__(self, port: str, actions: Iterable[str]) -> None:
        prefix = "sglang:http" if port == "data" else "appliance_admin_http"
        labels = ["endpoint", "method"]
        self.requests = Counter(f"{prefix}_requests_total", "Calls.", labels, registry=None)
        self.responses = Counter(
            f"{prefix}_responses_total", "Replies.", [*labels, "status_code"], registry=None
        )
        self.active = Gauge(
            f"{prefix}_requests_active",
            "Open calls.",
            labels,
            registry=None,
            multiprocess_mode="livesum",
        )
        self.refusals = _tenant_total("refusals", "Calls refused, by the limit or fault.", "reason")
        self.operations = {
            (action, outcome): _counter(
                "appliance_admin_operations_total",
                "Control operations.",
                action=action,
                outcome=outcome,
            )
            for action, outcome in product(actions, ("success", "refused", "failed"))
        }


def _tenant_total(name: str, meaning: str, *labels: str) -> Gauge:
    """`name` is the tenant, or the key's name where the key is its own tenant."""
    return Gauge(
        f"appliance_tenant_{name}_total",
        meaning,
        ["tenant", "name", *labels],
        registry=None,
        multiprocess_mode=TENANT_MODE,
    )
