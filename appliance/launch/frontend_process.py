"""A front's process."""

import asyncio
import socket
import time

import uvloop

from appliance.launch.channel import StartFrontend
from appliance.launch.child import Parent
from appliance.models.files.without_torch import hide_torch
from appliance.telemetry.logs import configure_logs
from appliance.telemetry.traces import Tracing
from appliance.web.server import Server, private_listener


def run(parent: Parent) -> None:
    hide_torch()
    uvloop.run(_serve(parent))


async def _serve(parent: Parent) -> None:
    from appliance.frontend.app import build_frontend, create_app
    from appliance.frontend.batch_rows import BatchRowServer

    order = parent.orders.get()
    assert isinstance(order, StartFrontend)
    configure_logs("front", order.telemetry)
    tracing = Tracing("front", order.telemetry)
    frontend = build_frontend(order.config, order.paths, order.telemetry, order.number)
    service, routes = frontend.service, create_app(frontend)
    app, grpc = routes.observed(tracing), None
    server = Server(app, order.config.http.client_seconds)
    if order.config.grpc_address:
        from appliance.frontend.api.grpc.server import GrpcServer

        grpc = GrpcServer(frontend, routes, tracing)
    peer_socket = private_listener(order.paths.peer_socket(order.number))
    listeners = [await frontend.peers.listen(peer_socket)]
    await frontend.log_settings.apply()  # Only now, so that no change falls between.
    is_serving = asyncio.Event()

    async def serve() -> None:
        await service.engine.wait_until_available(seconds=0.5)
        if grpc:
            await grpc.start()
        if order.number == 0:
            rows = BatchRowServer(app, service.meter)
            listeners.append(await rows.listen(private_listener(order.paths.frontend_socket)))
        is_serving.set()
        await server.serve([socket.socket(fileno=order.listener)])

    def is_available() -> bool:
        replicas = service.engine.replicas
        return not (service.unavailable_reason or any(r.unavailable_reason for r in replicas))

    async def announce() -> None:
        await is_serving.wait()
        while not is_available():  # noqa: ASYNC110 (runs once)
            await asyncio.sleep(0.02)
        parent.ready()
        while True:
            await asyncio.sleep(1)
            for replica in service.engine.replicas:
                if replica.is_hung:
                    parent.report_hung(replica.address)

    async with asyncio.TaskGroup() as tasks:
        chores = service.run(), service.engine.run(), frontend.journal.run(), announce()
        background, serving = [*map(tasks.create_task, chores)], tasks.create_task(serve())
        drain = await parent.until_drain(service.engine.update_status)
        deadline = time.monotonic() + drain.seconds
        await service.drain(drain.seconds)
        # Replies that are complete may still be on their way to a slow reader.
        grace = max(int(deadline - time.monotonic()), 1)
        server.config.timeout_graceful_shutdown = grace
        server.should_exit = True
        if grpc:
            await grpc.stop(grace)
        await serving
        for listener in listeners:
            listener.close()
        for task in background:
            task.cancel()
    tracing.flush()
