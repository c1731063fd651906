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
from appliance.protocol.messages import EngineInfo
from appliance.protocol.plan import PAGE_SIZE
from appliance.protocol.roster import Roster
from appliance.telemetry.gpu import GpuReader
from appliance.telemetry.metrics import TENANT_MODE, engine_labels

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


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

    def utilization(self, info: EngineInfo) -> float:
        load, slo = (
            self._engine.load,
            self._config.slo_running_requests or info.max_running_requests,
        )
        return max(load.running / slo, load.usage(info) / 0.9)

    def _collect(self) -> Iterator[Metric]:
        files = set(self._folder.glob("*.db"))
        tenants = set(self._folder.glob(f"gauge_{TENANT_MODE}_*.db"))
        yield from MultiProcessCollector.merge(list(map(str, files - tenants)))
        yield from self._engine_gauges()
        yield from _supervisor_gauges(self._engine.roster)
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
        is_ready = not engine.obstacle and engine.roster.state == "ready"
        yield gauge(
            "appliance_ready",
            "1 while requests are taken.",
            is_ready,
            model_name=model,
            version=__version__,
        )
        if not (info := engine.info):
            return
        load, rates, total = engine.load, engine.rates, info.max_total_tokens
        usage, state = load.usage(info), engine.state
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
                self.utilization(info),
            ),
            ("startup_available_gpu_memory_gb", "Free after the start.", info.free_bytes / 2**30),
        ]:
            yield gauge(f"sglang:{name}", meaning, value, **engine_labels(model))
        for name, meaning, value in [
            ("adapter_slots", "Adapters that the device can hold.", info.adapter_slots),
            ("adapters_on_device", "Adapters that it holds.", load.adapters_on_device),
            ("adapters_in_use", "Adapters that running sequences use.", load.adapters_in_use),
            ("grammar_cache_bytes", "Compiled grammars that are kept.", rates.grammar_bytes),
            ("paused", "1 while generation is paused.", state.paused),
            ("asleep", "1 while memory is released.", bool(state.released)),
            ("weights_lost", "1 if a start could not restore the weights.", bool(state.warning)),
        ]:
            yield gauge(f"appliance_{name}", meaning, value, model_name=model)
        memory = GaugeMetricFamily(
            "appliance_memory_bytes", "The device's memory, by use.", labels=["use"]
        )
        for use, size in (
            ("weights", info.weight_bytes),
            ("kv", info.kv_bytes),
            ("graphs", info.graph_bytes),
            ("adapters", info.adapter_bytes),
        ):
            memory.add_metric([use], size)
        yield memory


def _supervisor_gauges(roster: Roster) -> Iterator[Metric]:
    restarts = CounterMetricFamily("appliance_restarts", "Deaths of a child.", labels=["role"])
    for role, count in roster.restarts.items():
        restarts.add_metric([role], count)
    phases = GaugeMetricFamily(
        "appliance_startup_phase_seconds", "The last start.", labels=["phase"]
    )
    for phase, seconds in roster.phases.items():
        phases.add_metric([phase], seconds)
    yield from (restarts, phases)
