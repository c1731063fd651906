"""Admin's periodic work: usage goes into the database, and stored state comes out of it."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from admin.context import Services
from admin.db.database import driver_message
from admin.workers.background import STORAGE_ERRORS, TICK_SECONDS, attempt, repeat

log = logging.getLogger(__name__)
_START_TICK_SECONDS = 0.05
_ALERT_SECONDS = 2
_PRUNE_SECONDS = 3600


class Reconciler:
    """The loops that keep this appliance and the database in step.

    Each task has a thread of its own, so that a wait for the usage rows cannot hold up a
    revocation.
    """

    def __init__(self, services: Services, is_in_fleet: bool) -> None:
        self._services = services
        # The first keys that are published make the appliance ready, so they come last.
        self._has_weights = services.key_ring.is_loaded or not is_in_fleet
        self._failing_tasks: set[str] = set()

    def catch_up(self) -> None:
        """Ingests the journal and publishes the stored state once, at startup."""
        self._services.ingester.ingest()  # First, since published keys carry what they have spent.
        self._publish()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._sync_weights())
            tasks.create_task(self._repeat_in_thread(self._publish, TICK_SECONDS))
            tasks.create_task(self._repeat_in_thread(self._sync_usage, TICK_SECONDS))
            tasks.create_task(self._repeat_in_thread(self._services.alerts.watch, _ALERT_SECONDS))
            tasks.create_task(self._repeat_in_thread(self._prune, _PRUNE_SECONDS))

    def _publish(self) -> None:
        services = self._services
        services.catalog.sync()
        if self._has_weights:
            services.key_publisher.sync()
        services.nodes.report(services.key_publisher.revision)

    def _sync_usage(self) -> None:
        self._services.budgets.sync(self._services.key_publisher.revision)

    def _prune(self) -> None:
        services = self._services
        services.files.prune(services.batches.files_in_use)
        for service in services.ingester, services.responses, services.batches, services.nodes:
            service.prune()
        services.alerts.prune()

    async def _sync_weights(self) -> NoReturn:
        while not self._has_weights:
            await asyncio.sleep(_START_TICK_SECONDS)
            self._has_weights = bool(
                await attempt(self._services.served.default.weight_sync.reconcile)
            )
        await repeat(self._services.served.default.weight_sync.reconcile)

    async def _repeat_in_thread(self, task: Callable[[], None], seconds: float) -> NoReturn:
        thread = ThreadPoolExecutor(1)
        loop = asyncio.get_running_loop()
        while True:
            try:
                await loop.run_in_executor(thread, task)
            except STORAGE_ERRORS as error:
                self._record_outcome(task.__name__, driver_message(error))
                await asyncio.sleep(TICK_SECONDS)
            else:
                self._record_outcome(task.__name__, None)
                await asyncio.sleep(seconds)

    def _record_outcome(self, task: str, error: str | None) -> None:
        """Counts the database as down while any task fails, and logs each change."""
        was_up = not self._failing_tasks
        if error is None:
            self._failing_tasks.discard(task)
        else:
            self._failing_tasks.add(task)
        is_up = not self._failing_tasks
        self._services.nodes.database_is_up = is_up
        if was_up and not is_up:
            log.error("Cannot store (%s); inference goes on, and usage will catch up", error)
        elif is_up and not was_up:
            log.info("The database is back")
