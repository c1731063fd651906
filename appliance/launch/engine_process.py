"""A rank's process. Its imports run while the supervisor is still reading the model."""

import os
from functools import partial

from appliance.engine.builder import build_engine, build_worker
from appliance.engine.event_publisher import EventPublisher
from appliance.engine.loop import Engine
from appliance.engine.monitor import Monitor
from appliance.engine.server import EngineServer
from appliance.kv_cache.transfer.decode import Collector
from appliance.kv_cache.transfer.prefill import BootstrapServer
from appliance.launch.channel import StartEngine
from appliance.launch.child import Parent
from appliance.telemetry.logs import configure_logs
from appliance.telemetry.metrics import KVTransferMetrics, engine_labels
from appliance.telemetry.progress import Phases


def run(parent: Parent) -> None:
    order = parent.orders.get()
    assert isinstance(order, StartEngine)
    configure_logs(order.name, order.telemetry)
    config, phases, on_loss = order.config, Phases(parent.progress), partial(_leave, parent)
    if config.parallel.rank:
        worker = build_worker(config, on_loss)
        parent.ready()
        worker.run()
    engine = build_engine(config, phases, on_loss)
    _watch(engine, Monitor(order.telemetry, config.model.spec, engine.info, config.replica))
    events = EventPublisher(config.events, config.replica, order.address) if config.events else None
    server = EngineServer(
        engine, order.address, config.updates.seconds, _pair(engine, order), events
    )
    parent.ready()
    server.run()


def _watch(engine: Engine, monitor: Monitor) -> None:
    engine.monitor, engine.store.on_read = monitor, monitor.adapters.read
    if engine.balancer:
        engine.balancer.on_move = monitor.expert_moves.inc
    if tiers := engine.tiers:
        tiers.on_save = monitor.tier_pages["saved"].inc
        if tiers.disk:
            tiers.disk.on_page = lambda event: monitor.tier_pages[event].inc()


def _pair(engine: Engine, order: StartEngine) -> BootstrapServer | None:
    config, replica, tiers = order.config.kv_transfer, order.config.replica, engine.tiers
    if not (config and tiers):
        return None
    metrics = KVTransferMetrics(engine_labels(order.telemetry, replica))
    if config.mode == "prefill":
        return BootstrapServer(config, replica, tiers, engine.scheduler, metrics)
    tiers.collector = Collector(config, tiers.store, tiers.kv_format, metrics)
    return None


def _leave(parent: Parent, rank: int) -> None:
    """At once, since the main thread may be waiting in a collective."""
    parent.fail(f"rank {rank} has gone: see the log of its node", is_echo=True)
    os._exit(1)
