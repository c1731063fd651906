"""The page that Prometheus scrapes: all processes' counters, and gauges read at that moment."""

import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from appliance import __version__
from appliance.config.telemetry import TelemetryConfig
from appliance.protocol.client import EngineClient
from appliance.protocol.messages import BALANCE_WINDOWS, EngineInfo, Load
from appliance.protocol.plan import PAGE_SIZE
from appliance.protocol.replica import Replica
from appliance.protocol.supervisor_status import SupervisorStatus
from appliance.telemetry.gpu import GpuReader
from appliance.telemetry.metrics import TENANT_MODE, engine_labels, short_labels

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_QUEUES = {  # For the partner, and for the transfer.
    "prefill": ("prefill_bootstrap", "prefill_inflight"),
    "decode": ("decode_prealloc", "decode_transfer"),
}


def gauge(name: str, meaning: str, value: float, **labels: str) -> Metric:
    family = GaugeMetricFamily(name, meaning, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


class Exposition:
    def __init__(
        self,
        folder: Path,
        config: TelemetryConfig,
        engine: EngineClient,
        private: Callable[[], Iterable[Metric]] | None = None,
    ) -> None:
        """With `private`, which gives the admin port's own gauges, tenants are shown too."""
        self._folder = folder
        self._config = config
        self._engine = engine
        self._private = private
        self._gpu = GpuReader()
        self._lock = threading.Lock()

    def render(self) -> bytes:
        """Reads files: call it in a thread."""
        with self._lock:
            return generate_latest(cast(Collector, SimpleNamespace(collect=self._collect)))

    def utilization(self, info: EngineInfo, load: Load | None = None) -> float:
        """Of one replica's load, or else of all."""
        if self._config.engine_type == "prefill":
            return -1
        each = self._config.slo_running_requests
        slo = each * (1 if load else self._config.replicas) if each else info.max_running_requests
        load = load or self._engine.load
        return max(load.running / slo, load.usage(info) / 0.9)

    def _collect(self) -> Iterator[Metric]:
        files = set(self._folder.glob("*.db"))
        tenants = set(self._folder.glob(f"gauge_{TENANT_MODE}_*.db"))
        yield from MultiProcessCollector.merge(list(map(str, files - tenants)))
        yield from self._engine_gauges()
        yield from _supervisor_gauges(self._engine.supervisor_status)
        if (info := self._engine.info) and info.gpu_uuid:
            for name, meaning, value in self._gpu.read(info.gpu_uuid):
                yield gauge(f"appliance_gpu_{name}", meaning, value)
        if self._private:
            for total in MultiProcessCollector.merge(list(map(str, tenants))):
                counter = CounterMetricFamily(total.name, total.documentation)
                counter.samples = total.samples
                yield counter
            yield from self._private()

    def _engine_gauges(self) -> Iterator[Metric]:
        engine, model = self._engine, self._config.model_name
        is_ready = not engine.unavailable_reason and engine.supervisor_status.state == "ready"
        yield gauge(
            "appliance_ready",
            "1 while requests are taken.",
            is_ready,
            model_name=model,
            version=__version__,
        )
        families: dict[str, Metric] = {}
        for replica in engine.replicas:
            for one in self._replica_gauges(replica, replica.info) if replica.info else ():
                if (family := families.setdefault(one.name, one)) is not one:
                    family.samples += one.samples
        yield from families.values()

    def _replica_gauges(self, replica: Replica, info: EngineInfo) -> Iterator[Metric]:
        load, rates, total = replica.load, replica.rates, info.max_total_tokens
        usage, state, labels = (
            load.usage(info),
            replica.state,
            engine_labels(self._config, replica.number),
        )
        own = short_labels(labels)
        slo = self._config.slo_running_requests or info.max_running_requests
        for name, meaning, value in [
            ("num_running_reqs", "Sequences in the batch.", load.running),
            ("num_queue_reqs", "Sequences that wait.", load.waiting),
            ("num_grammar_queue_reqs", "Requests whose grammar compiles.", rates.compiling),
            ("num_running_reqs_offline_batch", "Those that are rows of a batch.", load.offline),
            (
                "num_paused_reqs",
                "Sequences that a pause holds.",
                (load.running + load.waiting) * state.paused,
            ),
            ("num_retracted_reqs", "Preemptions in the last ten seconds.", rates.preemptions),
            (
                "gen_throughput",
                "Output tokens a second, over ten seconds.",
                rates.tokens_per_second,
            ),
            (
                "cache_hit_rate",
                "Cached share of prompt tokens, over a minute.",
                rates.cache_hit_rate,
            ),
            (
                "spec_accept_length",
                "Tokens that a step gives a sequence, over a minute.",
                rates.accept_length,
            ),
            ("num_used_tokens", "KV that requests hold.", load.kv_tokens_in_use),
            ("kv_used_tokens", "KV that requests hold.", load.kv_tokens_in_use),
            ("kv_evictable_tokens", "KV that only the cache holds.", load.kv_tokens_cached),
            (
                "kv_available_tokens",
                "Free KV.",
                total - load.kv_tokens_in_use - load.kv_tokens_cached,
            ),
            ("token_usage", "Share of the fuller KV pool that requests hold.", usage),
            ("full_token_usage", "The same, of the main pool.", load.kv_tokens_in_use / total),
            ("swa_token_usage", "The same, of the windowed layers'.", load.window_usage(info)),
            ("swa_used_tokens", "KV that requests hold there.", load.window_tokens_in_use),
            ("max_total_num_tokens", "Size of the KV pool.", total),
            ("num_pages", "Pages in the KV pool.", total // PAGE_SIZE),
            ("context_len", "Most tokens in a request.", info.max_request_tokens),
            ("max_running_requests_under_SLO", "The batch that counts as full.", slo),
            (
                "utilization",
                "1 when the batch or the pool is full.",
                self.utilization(info, load),
            ),
            ("startup_available_gpu_memory_gb", "Free after the start.", info.free_bytes / 2**30),
        ]:
            yield gauge(f"sglang:{name}", meaning, value, **labels)
        queues = rates.awaiting_partner, rates.transferring
        for name, value in zip(_QUEUES.get(self._config.engine_type, ()), queues, strict=False):
            yield gauge(
                f"sglang:num_{name}_queue_reqs", "Requests that wait there.", value, **labels
            )
        for steps, value in zip(BALANCE_WINDOWS, rates.balance, strict=False):
            meaning = "The ranks' mean load of experts over the highest, in the last steps."
            yield gauge("appliance_expert_balance", meaning, value, **own, steps=str(steps))
        for name, meaning, value in [
            ("adapter_slots", "Adapters that the device can hold.", info.adapter_slots),
            ("adapters_on_device", "Adapters that it holds.", load.adapters_on_device),
            ("adapters_in_use", "Adapters that running sequences use.", load.adapters_in_use),
            ("grammar_cache_bytes", "Compiled grammars that are kept.", rates.grammar_bytes),
            ("host_cache_tokens", "KV in the cache's host tier.", rates.host_tokens),
            ("host_cache_capacity_tokens", "Size of that tier.", info.host_tokens),
            ("disk_cache_bytes", "KV in the cache's disk tier.", rates.disk_bytes),
            ("paused", "1 while generation is paused.", state.paused),
            ("asleep", "1 while memory is released.", bool(state.released)),
            ("weights_lost", "1 if a start could not restore the weights.", bool(state.warning)),
        ]:
            yield gauge(f"appliance_{name}", meaning, value, **own)
        replicas = {name: value for name, value in own.items() if name == "dp_rank"}
        memory = GaugeMetricFamily(
            "appliance_memory_bytes", "The device's memory, by use.", labels=["use", *replicas]
        )
        for use, size in (
            ("weights", info.weight_bytes),
            ("kv", info.kv_bytes),
            ("graphs", info.graph_bytes),
            ("adapters", info.adapter_bytes),
        ):
            memory.add_metric([use, *replicas.values()], size)
        yield memory


def _supervisor_gauges(supervisor_status: SupervisorStatus) -> Iterator[Metric]:
    restarts = CounterMetricFamily("appliance_restarts", "Deaths of a child.", labels=["role"])
    for role, count in supervisor_status.restarts.items():
        restarts.add_metric([role], count)
    phases = GaugeMetricFamily(
        "appliance_startup_phase_seconds", "The last start.", labels=["phase"]
    )
    for phase, seconds in supervisor_status.phases.items():
        phases.add_metric([phase], seconds)
    yield from (restarts, phases)
