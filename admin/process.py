"""The admin process."""

import asyncio
import contextlib
import socket

import sqlalchemy as sa
import uvloop

from admin.app import create_app
from admin.context import Services
from admin.db import migrate
from admin.db.database import cause
from admin.db.sql_spans import trace_statements
from admin.nodes import membership
from admin.workers.reconcile import Reconciler, repeat
from appliance.config.errors import StartError
from appliance.launch.channel import StartAdmin
from appliance.launch.child import Parent
from appliance.telemetry.logs import configure_logs
from appliance.telemetry.traces import Tracing
from appliance.web.auth import for_proxied_calls
from appliance.web.server import Server, private_listener


def run(parent: Parent) -> None:
    order = parent.orders.get()
    assert isinstance(order, StartAdmin)
    configure_logs("admin", order.telemetry)
    uvloop.run(_serve(parent, order))


async def _serve(parent: Parent, order: StartAdmin) -> None:
    tracing = Tracing("admin", order.telemetry)
    services = Services(order.config, order.paths, order.telemetry)
    trace_statements(services.database.engine, tracing.tracer)
    reconciler = Reconciler(services, order.config.is_in_fleet)
    if not services.ring.is_loaded:  # After a restart, status is served without the database.
        migrate.upgrade(services.database)
        try:
            if order.config.is_in_fleet:
                membership.join(services.database, order.paths.data)
            services.adapters.register_from_flags()
            reconciler.catch_up()
        except (sa.exc.SQLAlchemyError, OSError) as error:
            raise StartError(f"cannot use {services.database} ({cause(error)}): check it") from None
    app = create_app(services)
    private = private_listener(order.paths.admin_socket)
    servers = {
        Server(app.observed(tracing)): socket.socket(fileno=order.listener),
        # The front counts what it relays.
        Server(for_proxied_calls(app.observed(tracing, counts_operations=False))): private,
    }
    async with asyncio.TaskGroup() as tasks:
        draining = tasks.create_task(parent.until_drain(services.engine.update_status))
        chores = (
            reconciler.run(),
            repeat(services.profiles.reconcile),
            repeat(services.catalog.reconcile),
            repeat(services.responses.reconcile),
            repeat(services.weights.reconcile),
            repeat(services.batch_runner.reconcile),
            services.engine.run(),
            services.journal.run(),
        )
        background = [*map(tasks.create_task, chores)]
        await services.engine.wait_until_available(seconds=0.5)
        serving = [tasks.create_task(server.serve([end])) for server, end in servers.items()]
        parent.ready()
        await draining
        for server in servers:
            server.should_exit = True
        await asyncio.wait(serving)
        for task in background:
            task.cancel()
    with contextlib.suppress(sa.exc.SQLAlchemyError):  # Then the journal waits for the next start.
        services.ingester.ingest()
        services.nodes.leave()
    tracing.flush()
