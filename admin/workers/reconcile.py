"""Admin's background work: usage into the database, and stored state out of it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

import sqlalchemy as sa

from admin.context import Services
from admin.db.database import cause
from appliance.protocol.client import EngineUnavailableError
from appliance.protocol.commands import RefusedError

log = logging.getLogger(__name__)
_TICK_SECONDS = 0.5
_START_TICK_SECONDS = 0.05
_PRUNE_SECONDS = 3600
_STORAGE_FAULTS = sa.exc.SQLAlchemyError, OSError
_PASSING_FAULTS = *_STORAGE_FAULTS, EngineUnavailableError, RefusedError


class Reconciler:
    """Each chore has a thread, so that a wait for usage's rows cannot hold up a revoke."""

    def __init__(self, services: Services, is_in_fleet: bool) -> None:
        self._services = services
        # The first keys that are published make the appliance ready, so they come last.
        self._has_weights = services.ring.is_loaded or not is_in_fleet
        self._failing: set[str] = set()

    def catch_up(self) -> None:
        self._services.ingester.ingest()  # First, since published keys carry what they have spent.
        self._apply()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._follow_weights())
            tasks.create_task(self._keep(self._apply, _TICK_SECONDS))
            tasks.create_task(self._keep(self._store, _TICK_SECONDS))
            tasks.create_task(self._keep(self._prune, _PRUNE_SECONDS))

    def _apply(self) -> None:
        services = self._services
        services.catalog.sync()
        if self._has_weights:
            services.publisher.sync()
        services.nodes.report(services.publisher.revision)

    def _store(self) -> None:
        self._services.budgets.sync(self._services.publisher.revision)

    def _prune(self) -> None:
        services = self._services
        services.files.prune(services.batches.files_in_use)
        for service in services.ingester, services.responses, services.batches, services.nodes:
            service.prune()

    async def _follow_weights(self) -> NoReturn:
        while not self._has_weights:
            await asyncio.sleep(_START_TICK_SECONDS)
            self._has_weights = bool(await _attempt(self._services.weight_sync.reconcile))
        await repeat(self._services.weight_sync.reconcile)

    async def _keep(self, chore: Callable[[], None], seconds: float) -> NoReturn:
        thread, loop = ThreadPoolExecutor(1), asyncio.get_running_loop()
        while True:
            try:
                await loop.run_in_executor(thread, chore)
            except _STORAGE_FAULTS as error:
                self._note(chore.__name__, cause(error))
                await asyncio.sleep(_TICK_SECONDS)
            else:
                self._note(chore.__name__, None)
                await asyncio.sleep(seconds)

    def _note(self, chore: str, fault: str | None) -> None:
        was_up = not self._failing
        (self._failing.discard if fault is None else self._failing.add)(chore)
        self._services.nodes.database_is_up = is_up = not self._failing
        if was_up and not is_up:
            log.error("Cannot store (%s); inference goes on, and usage will catch up", fault)
        elif is_up and not was_up:
            log.info("The database is back")


async def repeat(chore: Callable[[], Awaitable[object]]) -> NoReturn:
    """Apart from the others, which a large trace or a busy engine must not hold up."""
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        await _attempt(chore)


async def _attempt(chore: Callable[[], Awaitable[object]]) -> object:
    try:
        return await chore()
    except _PASSING_FAULTS as error:
        log.debug("%s must wait: %s", chore.__qualname__, cause(error))
        return None
