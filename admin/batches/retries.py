"""How a running batch waits for its storage."""

import asyncio
import logging
from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa

from admin.db.database import cause

T = TypeVar("T")
log = logging.getLogger(__name__)
RETRY_SECONDS = 1


async def patiently(work: Callable[..., T], *args: object) -> T:
    """Runs `work` in a thread, again and again until the database is back or the disk has room."""
    has_warned = False
    while True:
        try:
            return await asyncio.to_thread(work, *args)
        except (sa.exc.SQLAlchemyError, OSError) as error:
            if not has_warned:
                log.error("A batch waits until it can be stored: %s", cause(error))
            has_warned = True
            await asyncio.sleep(RETRY_SECONDS)
