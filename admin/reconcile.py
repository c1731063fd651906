"""Admin's background work: usage into the database, and stored state out of it."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

import sqlalchemy as sa

from admin.context import Services
from admin.db import cause
from appliance.protocol.client import EngineUnavailableError
from appliance.protocol.commands import RefusedError

log = logging.getLogger(__name__)
_TICK_SECONDS = 0.5
_PRUNE_SECONDS = 3600


def catch_up(services: Services) -> None:
    try:
        services.ingester.ingest()  # First, since published keys carry what they have spent.
    finally:
        services.catalog.sync()  # Before the keys, which make the appliance ready.
        services.publisher.sync()
    services.nodes.report(services.publisher.revision)


def _prune(services: Services) -> None:
    services.files.prune(services.batches.files_in_use())
    for service in services.ingester, services.responses, services.batches:
        service.prune()


async def reconcile(services: Services) -> NoReturn:
    next_prune = 0.0
    while True:
        try:
            await asyncio.to_thread(catch_up, services)
            if time.monotonic() > next_prune:
                await asyncio.to_thread(_prune, services)
                next_prune = time.monotonic() + _PRUNE_SECONDS
        except (sa.exc.SQLAlchemyError, OSError) as error:
            if services.nodes.database_is_up:
                log.error(
                    "Cannot store (%s); inference goes on, and usage will catch up", cause(error)
                )
            services.nodes.database_is_up = False
        else:
            if not services.nodes.database_is_up:
                log.info("The database is back")
            services.nodes.database_is_up = True
        await asyncio.sleep(_TICK_SECONDS)


async def repeat(chore: Callable[[], Awaitable[None]]) -> NoReturn:
    """Apart from `reconcile`, which a large trace or a busy engine must not hold up."""
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        try:
            await chore()
        except (sa.exc.SQLAlchemyError, OSError, EngineUnavailableError, RefusedError) as error:
            log.debug("%s must wait: %s", chore.__qualname__, cause(error))
