"""The admin process: its startup, its HTTP servers and its background workers."""

import asyncio
import contextlib
import socket

import sqlalchemy as sa
import uvloop

from admin.app import create_app
from admin.context import Services
from admin.db import migrate
from admin.db.database import driver_message
from admin.db.sql_spans import trace_statements
from admin.nodes import membership
from admin.workers.background import repeat
from admin.workers.reconcile import Reconciler
from appliance.config.errors import StartError
from appliance.launch.channel import StartAdmin
from appliance.launch.child import Parent
from appliance.telemetry.logs import configure_logs
from appliance.telemetry.traces import Tracing
from appliance.web.auth import for_proxied_calls
from appliance.web.server import Server, private_listener


def run(parent: Parent) -> None:
    """The entry point of the admin process."""
    start = parent.messages.get()
    assert isinstance(start, StartAdmin)
    configure_logs("admin", start.telemetry)
    uvloop.run(_serve(parent, start))


async def _serve(parent: Parent, start: StartAdmin) -> None:
    tracing = Tracing("admin", start.telemetry)
    services = Services(start.config, start.paths, start.telemetry, parent.send)
    trace_statements(services.database.engine, tracing.tracer)
    reconciler = Reconciler(services, start.config.is_in_fleet)
    if not services.key_ring.is_loaded:  # After a restart, status is served without the database.
        migrate.upgrade(services.database)
        try:
            if start.config.is_in_fleet:
                membership.join(services.database, start.paths.data)
            services.model_store.register_listed()
            services.adapters.register_from_flags()
            services.people.apply_flags()
            reconciler.catch_up()
        except (sa.exc.SQLAlchemyError, OSError) as error:
            raise StartError(
                f"cannot use {services.database} ({driver_message(error)}): check it"
            ) from None
    app = create_app(services)
    private = private_listener(start.paths.admin_socket)
    servers = {
        Server(app.observed(tracing)): socket.socket(fileno=start.listener),
        # The frontend counts the operations that it proxies.
        Server(for_proxied_calls(app.observed(tracing, counts_operations=False))): private,
    }
    async with asyncio.TaskGroup() as tasks:
        draining = tasks.create_task(parent.until_drain(services.served.update_status))
        workers = (
            reconciler.run(),
            repeat(services.webhooks.reconcile),
            repeat(services.profiles.reconcile),
            repeat(services.catalog.reconcile),
            repeat(services.responses.reconcile),
            repeat(services.served.default.weights.reconcile),
            repeat(services.models.reconcile),
            repeat(services.batch_runner.reconcile),
            services.engine.run(),
            services.journal.run(),
        )
        background = [tasks.create_task(worker) for worker in workers]
        await services.engine.wait_until_available(seconds=0.5)
        serving = [
            tasks.create_task(server.serve([listener])) for server, listener in servers.items()
        ]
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
