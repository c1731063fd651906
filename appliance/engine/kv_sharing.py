"""Builds the parts through which KV leaves an engine: KV events, offloading and KV transfer."""

import logging
from dataclasses import dataclass

from appliance.config.engine import EngineConfig
from appliance.config.errors import StartError
from appliance.config.host_memory import free_and_total_on_host
from appliance.engine.compatibility import kv_format
from appliance.engine.metrics import EngineMetrics
from appliance.engine.rank import LoadedRank
from appliance.kv_cache.connector import KVConnector
from appliance.kv_cache.events import KVCacheEvents
from appliance.kv_cache.offload.host_table import HostTable
from appliance.kv_cache.offload.offloader import KVOffloader
from appliance.kv_cache.offload.page_store import PageStore
from appliance.kv_cache.offload.resizer import HostTierResizer
from appliance.kv_cache.transfer.decode import KVReceiver
from appliance.kv_cache.transfer.prefill import BootstrapServer
from appliance.protocol.commands import RefusedError
from appliance.protocol.plan import PAGE_SIZE
from appliance.runner.memory import GIB
from appliance.runner.model_runner import ModelRunner
from appliance.runner.steps import Runner
from appliance.scheduler.scheduler import Scheduler
from appliance.telemetry.metrics import KVTransferMetrics
from appliance.weight_sync.registry import WeightRegistry

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class KVSharing:
    """KV events, offloading and transfer where enabled, and the scheduler's connector to them."""

    connector: KVConnector | None = None
    events: KVCacheEvents | None = None
    offloader: KVOffloader | None = None
    receiver: KVReceiver | None = None


def build_kv_sharing(
    rank: LoadedRank, runner: Runner, registry: WeightRegistry, metrics: EngineMetrics
) -> KVSharing:
    config = rank.config
    num_slots = rank.plan.runner.host_pages
    if not (isinstance(runner, ModelRunner) and (num_slots or config.events)):
        return KVSharing()
    page_format = kv_format(config, rank.plan, rank.kv_scales)
    events = KVCacheEvents() if config.events else None
    if not (config.offload and num_slots):
        connector = KVConnector(namespace=lambda: page_format + registry.fingerprint, events=events)
        return KVSharing(connector=connector, events=events)

    assert runner.state.host_pages
    weights = registry.global_weights
    store = PageStore(
        HostTable(0, rank.plan.runner.host_pages_per_snapshot),
        runner.state.host_pages,
        weights.workers,
        [description.host_page_bytes for description in weights.worker_descriptions],
    )
    resizer = None
    if config.offload.is_automatic:
        resizer = HostTierResizer(store, num_slots, lambda: free_and_total_on_host()[0])
        log.info(
            f"KV offloading may take {num_slots * store.page_bytes / GIB:.1f} GiB of host memory, "
            f"for {num_slots * PAGE_SIZE:,} tokens; --disable-hierarchical-cache turns it off"
        )
    else:
        try:
            store.resize(num_slots)
        except RefusedError as error:  # A worker rank cannot pin its part.
            raise StartError(str(error)) from None
    receiver = None
    if config.kv_transfer and config.kv_transfer.mode == "decode":
        transfer_metrics = KVTransferMetrics(metrics.labels)
        receiver = KVReceiver(config.kv_transfer, store, page_format, transfer_metrics)
    offloader = KVOffloader(
        config.offload,
        store,
        kv_format=page_format,
        weights_fingerprint=lambda: registry.fingerprint,
        events=events,
        receiver=receiver,
        resizer=resizer,
        page_counters=metrics.offload_pages,
    )
    return KVSharing(
        connector=offloader.connector, events=events, offloader=offloader, receiver=receiver
    )


def build_bootstrap_server(
    config: EngineConfig, sharing: KVSharing, scheduler: Scheduler, metrics: EngineMetrics
) -> BootstrapServer | None:
    """A prefill worker's server, which listens from now on."""
    if not (config.kv_transfer and config.kv_transfer.mode == "prefill" and sharing.offloader):
        return None
    return BootstrapServer(
        config.kv_transfer,
        replica=config.replica,
        offloader=sharing.offloader,
        abort=scheduler.outputs.abort,
        metrics=KVTransferMetrics(metrics.labels),
    )
