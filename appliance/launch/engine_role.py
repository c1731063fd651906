"""The engine's process. Its imports run while the supervisor is still reading the model."""

from appliance.engine.builder import build_engine
from appliance.engine.monitor import Monitor
from appliance.engine.server import EngineServer
from appliance.launch.channel import StartEngine
from appliance.launch.child import Parent
from appliance.telemetry.logs import configure_logs
from appliance.telemetry.progress import Phases


def run(parent: Parent) -> None:
    order = parent.orders.get()
    assert isinstance(order, StartEngine)
    configure_logs(order.name, order.telemetry)
    phases = Phases()
    engine = build_engine(order.config, phases)
    engine.monitor = Monitor(order.telemetry, order.config.model.spec, engine.info)
    engine.store.on_read = engine.monitor.adapters.read
    server = EngineServer(engine, order.address, order.config.updates.seconds)
    parent.ready(phases.seconds)
    server.run()
