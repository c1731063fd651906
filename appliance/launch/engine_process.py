"""The process of one engine rank. Its imports run while the supervisor still reads the model."""

import os
import threading
from functools import partial

from appliance.engine.builder import build_engine, build_worker
from appliance.engine.server import EngineServer
from appliance.launch.channel import StartEngine
from appliance.launch.child import Parent
from appliance.telemetry.logs import configure_logs
from appliance.telemetry.progress import Phases


def run(parent: Parent) -> None:
    """Builds the rank that the supervisor names, and serves until the process ends."""
    start = parent.messages.get()
    assert isinstance(start, StartEngine)
    configure_logs(start.name, start.telemetry)
    config = start.config
    on_loss = partial(_exit_after_loss, parent)
    if config.parallel.rank:
        worker = build_worker(config, on_loss)
        parent.ready()
        worker.run()
    engine = build_engine(config, start.telemetry, Phases(parent.progress), on_loss)
    server = EngineServer(engine, config, start.address)
    parent.send(server.grants.use())
    threading.Thread(
        target=server.grants.run, args=[parent.messages, parent.send], daemon=True
    ).start()
    parent.ready()
    server.run()


def _exit_after_loss(parent: Parent, rank: int) -> None:
    """Exits at once, since the main thread may be waiting in a collective."""
    parent.fail(f"rank {rank} has gone: see the log of its node", is_secondary=True)
    os._exit(1)
