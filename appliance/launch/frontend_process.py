"""The entry point of a frontend process."""

import asyncio
import socket
import time
from typing import NoReturn

import uvloop

from appliance.frontend.served_models import ServedModels
from appliance.launch.channel import Released, StartFrontend, Wanted
from appliance.launch.child import Parent
from appliance.models.files.without_torch import hide_torch
from appliance.telemetry.logs import configure_logs
from appliance.telemetry.traces import Tracing
from appliance.web.server import Server, private_listener


def run(parent: Parent) -> None:
    """Serves the data port until the supervisor says to drain."""
    hide_torch()
    uvloop.run(_serve(parent))


async def _serve(parent: Parent) -> None:
    # These load `transformers`, and so come after `hide_torch`.
    from appliance.frontend.app import create_app
    from appliance.frontend.batch_rows import BatchRowServer
    from appliance.frontend.builder import FrontendBuilder

    start = parent.messages.get()
    assert isinstance(start, StartFrontend)
    configure_logs("front", start.telemetry)
    tracing = Tracing("front", start.telemetry)
    builder = FrontendBuilder(start.config, start.paths, start.telemetry, start.number)
    models = builder.models
    frontend = models.default.context
    service = frontend.service
    routes = create_app(frontend)
    app = routes.observed(tracing)
    http_server = Server(app, start.config.http.client_seconds)
    grpc_server = None
    if start.config.grpc_address:
        from appliance.frontend.api.grpc.server import GrpcServer

        grpc_server = GrpcServer(frontend, routes, tracing)
    peer_socket = private_listener(start.paths.peer_socket(start.number))
    private_servers = [await frontend.peers.listen(peer_socket)]
    await frontend.log_settings.apply()  # After peers can reach us, so that no change is missed.
    is_serving = asyncio.Event()

    async def serve() -> None:
        await service.engine.wait_until_available(seconds=0.5)
        if grpc_server:
            await grpc_server.start()
        if start.number == 0:
            batch_rows = BatchRowServer(app, service.meter)
            batch_socket = private_listener(start.paths.frontend_socket)
            private_servers.append(await batch_rows.listen(batch_socket))
        is_serving.set()
        await http_server.serve([socket.socket(fileno=start.listener)])

    def is_available() -> bool:
        if service.unavailable_reason:
            return False
        return not any(replica.unavailable_reason for replica in service.engine.replicas)

    async def report_to_supervisor() -> None:
        await is_serving.wait()
        while not is_available():  # noqa: ASYNC110 (runs once)
            await asyncio.sleep(0.02)
        parent.ready()
        await _report_hung_engines(parent, models)

    following = models.run(
        builder.open_model,
        want=lambda deployment: parent.send(Wanted(deployment)),
        release=lambda deployment: parent.send(Released(deployment)),
    )

    async with asyncio.TaskGroup() as tasks:
        background = [
            tasks.create_task(following),
            tasks.create_task(frontend.journal.run()),
            tasks.create_task(report_to_supervisor()),
        ]
        serving = tasks.create_task(serve())
        drain = await parent.until_drain(models.update_status)
        deadline = time.monotonic() + drain.seconds
        await models.drain(drain.seconds)
        # Replies that are complete may still be on their way to a slow reader.
        grace_seconds = max(int(deadline - time.monotonic()), 1)
        http_server.config.timeout_graceful_shutdown = grace_seconds
        http_server.should_exit = True
        if grpc_server:
            await grpc_server.stop(grace_seconds)
        await serving
        for server in private_servers:
            server.close()
        for task in background:
            task.cancel()
    tracing.flush()


async def _report_hung_engines(parent: Parent, models: ServedModels) -> NoReturn:
    while True:
        await asyncio.sleep(1)
        for model in models.by_deployment.values():
            for replica in model.engine.replicas:
                if replica.is_hung:
                    parent.report_hung(replica.address)
