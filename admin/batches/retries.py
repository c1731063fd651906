"""Retries of a running batch's reads and writes, while the database or the disk fails."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from admin.db.database import driver_message

T = TypeVar("T")
log = logging.getLogger(__name__)
RETRY_SECONDS = 1


async def retry_until_stored(work: Callable[..., T], *args: object) -> T:
    """Runs `work` in a thread, and again until the database is back or the disk has space."""
    has_warned = False
    while True:
        try:
            return await asyncio.to_thread(work, *args)
        except (sa.exc.SQLAlchemyError, OSError) as error:
            if not has_warned:
                log.error("A batch waits until it can be stored: %s", driver_message(error))
            has_warned = True
            await asyncio.sleep(RETRY_SECONDS)
