"""The page that Prometheus scrapes: all processes' counters, and gauges read at that moment."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.registry import Collector

from appliance import __version__
from appliance.config.cache_groups import SlidingWindowSpec
from appliance.config.telemetry import TelemetryConfig
from appliance.protocol.client import EngineClient
from appliance.protocol.messages import BALANCE_WINDOWS, EngineInfo, Load
from appliance.protocol.plan import PAGE_SIZE
from appliance.protocol.replica import Replica
from appliance.protocol.supervisor_status import SupervisorStatus
from appliance.telemetry.gpu import GpuReader
from appliance.telemetry.metrics import TENANT_MODE, Reading, engine_labels, short_labels

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_FULL_KV_USAGE = 0.9  # As in SGLang, the KV cache usage at which `utilization` is 1.
# With prefill/decode disaggregation: SGLang's names for the bootstrap queue and the transfer queue.
_TRANSFER_QUEUES = {
    "prefill": ("prefill_bootstrap", "prefill_inflight"),
    "decode": ("decode_prealloc", "decode_transfer"),
}


def gauge(name: str, help_text: str, value: float, **labels: str) -> Metric:
    """A gauge with one sample."""
    family = GaugeMetricFamily(name, help_text, labels=list(labels))
    family.add_metric(list(labels.values()), value)
    return family


class Exposition:
    """The renderer of the `/metrics` page."""

    def __init__(
        self,
        folder: Path,
        engines: Callable[[], Sequence[tuple[TelemetryConfig, EngineClient]]],
        admin_gauges: Callable[[], Iterable[Metric]] | None = None,
    ) -> None:
        """`engines` gives each model's, the default's first.

        `admin_gauges` is given on the admin port, which also shows per-tenant totals.
        """
        self._folder = folder
        self._engines = engines
        self._admin_gauges = admin_gauges
        self._gpu = GpuReader()
        self._lock = threading.Lock()

    def render(self) -> bytes:
        """Renders the page in Prometheus's text format. It reads files, so call it in a thread."""
        with self._lock:
            return generate_latest(cast(Collector, SimpleNamespace(collect=self._collect)))

    def _collect(self) -> Iterator[Metric]:
        files = set(self._folder.glob("*.db"))
        tenant_files = set(self._folder.glob(f"gauge_{TENANT_MODE}_*.db"))
        yield from MultiProcessCollector.merge(list(map(str, files - tenant_files)))
        engines = self._engines()
        families: dict[str, Metric] = {}  # All samples of a metric go into one family.
        for config, engine in engines:
            for metric in _engine_gauges(config, engine):
                if metric.name in families:
                    families[metric.name].samples += metric.samples
                else:
                    families[metric.name] = metric
        yield from families.values()
        _, default = engines[0]
        yield from _supervisor_gauges(default.supervisor_status)
        yield from _model_gauges(default.supervisor_status)
        info = default.info
        if info and info.gpu_uuid:
            for name, help_text, value in self._gpu.read(info.gpu_uuid):
                yield gauge(f"appliance_gpu_{name}", help_text, value)
        if self._admin_gauges:
            for total in MultiProcessCollector.merge(list(map(str, tenant_files))):
                counter = CounterMetricFamily(total.name, total.documentation)
                counter.samples = total.samples
                yield counter
            yield from self._admin_gauges()


def _utilization(config: TelemetryConfig, info: EngineInfo, load: Load) -> float:
    """SGLang's `utilization`, of one replica."""
    if config.engine_type == "prefill":
        return -1
    full_batch = config.slo_running_requests or info.max_running_requests
    return max(load.running / full_batch, load.usage(info) / _FULL_KV_USAGE)


def _engine_gauges(config: TelemetryConfig, engine: EngineClient) -> Iterator[Metric]:
    yield gauge(
        "appliance_ready",
        "1 while the model's engine accepts requests.",
        not engine.unavailable_reason and engine.supervisor_status.state == "ready",
        model_name=config.model_name,
        version=__version__,
    )
    for replica in engine.replicas:
        if (info := replica.info) is None:
            continue
        labels = engine_labels(config, replica.number)
        for name, help_text, value in (
            *_scheduler_readings(config, replica, info),
            *_kv_cache_readings(replica, info),
            *_transfer_readings(replica, config.engine_type),
        ):
            yield gauge(f"sglang:{name}", help_text, value, **labels)
        yield from _appliance_gauges(replica, info, short_labels(labels))


def _scheduler_readings(
    config: TelemetryConfig, replica: Replica, info: EngineInfo
) -> list[Reading]:
    load = replica.load
    rates = replica.rates
    num_paused = load.running + load.waiting if replica.state.paused else 0
    full_batch = config.slo_running_requests or info.max_running_requests
    return [
        Reading("num_running_reqs", "Sequences in the running batch.", load.running),
        Reading("num_queue_reqs", "Sequences in the waiting queue.", load.waiting),
        Reading(
            "num_grammar_queue_reqs",
            "Requests that wait for their grammar to compile.",
            rates.compiling,
        ),
        Reading(
            "num_running_reqs_offline_batch",
            "Running sequences that come from the Batch API.",
            load.offline,
        ),
        Reading("num_paused_reqs", "Sequences held while generation is paused.", num_paused),
        Reading("num_retracted_reqs", "Preemptions in the last ten seconds.", rates.preemptions),
        Reading(
            "gen_throughput",
            "Output tokens per second, over the last ten seconds.",
            rates.tokens_per_second,
        ),
        Reading(
            "spec_accept_length",
            "Mean tokens per sequence per speculative decode step, over the last minute.",
            rates.accept_length,
        ),
        Reading("context_len", "Maximum tokens in a request.", info.max_request_tokens),
        Reading(
            "max_running_requests_under_SLO",
            "The batch size at which utilization is 1.",
            full_batch,
        ),
        Reading(
            "utilization",
            "1 when the running batch or the KV cache is full.",
            _utilization(config, info, load),
        ),
        Reading(
            "startup_available_gpu_memory_gb",
            "GPU memory that was free after startup, in GiB.",
            info.free_bytes / 2**30,
        ),
    ]


def _kv_cache_readings(replica: Replica, info: EngineInfo) -> list[Reading]:
    load = replica.load
    total = info.max_total_tokens
    used = load.kv_tokens_in_use
    cached = load.kv_tokens_cached
    return [
        Reading(
            "cache_hit_rate",
            "Share of prompt tokens found in the prefix cache, over the last minute.",
            replica.rates.cache_hit_rate,
        ),
        Reading("num_used_tokens", "KV cache tokens that requests hold.", used),
        Reading("kv_used_tokens", "KV cache tokens that requests hold.", used),
        Reading("kv_evictable_tokens", "KV cache tokens that only the prefix cache holds.", cached),
        Reading("kv_available_tokens", "Free KV cache tokens.", total - used - cached),
        Reading("token_usage", "Share of the fullest KV pool in use.", load.usage(info)),
        Reading("full_token_usage", "Share of the full-attention KV pool in use.", used / total),
        Reading(
            "swa_token_usage",
            "Share of the sliding-window KV pool in use.",
            load.group_usage(SlidingWindowSpec.name, info),
        ),
        Reading(
            "swa_used_tokens",
            "Sliding-window KV cache tokens that requests hold.",
            load.group_tokens_in_use.get(SlidingWindowSpec.name, 0),
        ),
        Reading("max_total_num_tokens", "Size of the KV cache, in tokens.", total),
        Reading("num_pages", "Size of the KV cache, in pages.", total // PAGE_SIZE),
    ]


def _transfer_readings(replica: Replica, engine_type: str) -> list[Reading]:
    if engine_type not in _TRANSFER_QUEUES:
        return []
    bootstrap_queue, transfer_queue = _TRANSFER_QUEUES[engine_type]
    return [
        Reading(
            f"num_{bootstrap_queue}_queue_reqs",
            "Requests that wait for their prefill or decode peer.",
            replica.rates.awaiting_partner,
        ),
        Reading(
            f"num_{transfer_queue}_queue_reqs",
            "Requests that wait for their KV transfer.",
            replica.rates.transferring,
        ),
    ]


def _appliance_gauges(
    replica: Replica, info: EngineInfo, labels: dict[str, str]
) -> Iterator[Metric]:
    """A replica's gauges that SGLang has no name for."""
    load = replica.load
    rates = replica.rates
    state = replica.state
    for steps, value in zip(BALANCE_WINDOWS, rates.balance, strict=False):
        help_text = "Mean expert load of the ranks divided by the highest, over the last steps."
        yield gauge("appliance_expert_balance", help_text, value, **labels, steps=str(steps))
    for name, help_text, value in [
        ("adapter_slots", "Adapters that the device can hold.", info.adapter_slots),
        ("adapters_on_device", "Adapters in device memory.", load.adapters_on_device),
        ("adapters_in_use", "Adapters that running sequences use.", load.adapters_in_use),
        ("grammar_cache_bytes", "Size of the cached compiled grammars.", rates.grammar_bytes),
        ("host_cache_tokens", "KV cache tokens offloaded to host memory.", rates.host_tokens),
        (
            "host_cache_capacity_tokens",
            "KV cache tokens that host memory can hold.",
            info.host_tokens,
        ),
        ("disk_cache_bytes", "Size of the KV cache offloaded to disk.", rates.disk_bytes),
        ("state_snapshots", "Recurrent states that the prefix cache can hold.", info.max_snapshots),
        ("state_snapshots_in_use", "Snapshots that requests hold.", load.snapshots_in_use),
        ("state_snapshots_cached", "Snapshots that only the cache holds.", load.snapshots_cached),
        ("paused", "1 while generation is paused.", state.paused),
        ("asleep", "1 while device memory is released.", bool(state.released)),
        ("weights_lost", "1 if a restart could not restore the weights.", bool(state.warning)),
    ]:
        yield gauge(f"appliance_{name}", help_text, value, **labels)
    memory = GaugeMetricFamily(
        "appliance_memory_bytes", "Device memory, by use.", labels=["use", *labels]
    )
    for use, size in (
        ("weights", info.weight_bytes),
        ("kv", info.kv_bytes),
        ("state", info.state_bytes),
        ("graphs", info.graph_bytes),
        ("adapters", info.adapter_bytes),
    ):
        memory.add_metric([use, *labels.values()], size)
    yield memory


def _supervisor_gauges(supervisor_status: SupervisorStatus) -> Iterator[Metric]:
    restarts = CounterMetricFamily(
        "appliance_restarts", "Restarts of a child process.", labels=["role"]
    )
    for role, count in supervisor_status.restarts.items():
        restarts.add_metric([role], count)
    phases = GaugeMetricFamily(
        "appliance_startup_phase_seconds",
        "Duration of each phase of the last startup.",
        labels=["phase"],
    )
    for phase, seconds in supervisor_status.phases.items():
        phases.add_metric([phase], seconds)
    yield from (restarts, phases)


def _model_gauges(supervisor_status: SupervisorStatus) -> Iterator[Metric]:
    """How the models share the devices. Of two deployments with one name, the older one counts."""
    by_name = {model.name: model for model in reversed(supervisor_status.models.values())}
    state = GaugeMetricFamily(
        "appliance_model_state",
        "1 for the state that a model is in.",
        labels=["model_name", "state"],
    )
    memory = GaugeMetricFamily(
        "appliance_model_memory_bytes",
        "Memory that a model has been given, on its devices or on the host.",
        labels=["model_name", "place"],
    )
    sleeps = CounterMetricFamily(
        "appliance_model_sleeps", "Times that a model slept or was unloaded.", labels=["model_name"]
    )
    for name, model in by_name.items():
        state.add_metric([name, model.state], 1)
        memory.add_metric([name, "device"], model.rank_bytes * len(model.devices))
        memory.add_metric([name, "host"], model.host_bytes)
        sleeps.add_metric([name], model.num_sleeps)
    yield from (state, memory, sleeps)
