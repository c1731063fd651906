"""Holds a new cookie back until the other appliances know it.

A load balancer may send the browser's very next call to any of them.
"""

import asyncio
import time
from contextlib import suppress

from admin.db.database import Database
from admin.nodes.models import online_nodes
from admin.workers.background import STORAGE_ERRORS

_MAX_WAIT_SECONDS = 2  # An appliance that has just died still counts as online.
_POLL_SECONDS = 0.1


async def wait_for_fleet(database: Database, revision: int) -> None:
    """Waits, briefly, until every appliance has published this revision of the keys."""
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    with suppress(*STORAGE_ERRORS):  # The session exists all the same.
        while time.monotonic() < deadline:
            if await asyncio.to_thread(_is_published, database, revision):
                return
            await asyncio.sleep(_POLL_SECONDS)


def _is_published(database: Database, revision: int) -> bool:
    with database.read() as session:
        nodes = online_nodes(session)
    return len(nodes) < 2 or all(node.keys_revision >= revision for node in nodes)
