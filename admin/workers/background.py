"""Calls that go on after their 202."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from msgspec.structs import replace

from admin.db.database import cause
from appliance.access.journal import Audit, Journal
from appliance.protocol.commands import RefusedError
from appliance.web.errors import ApiError, conflict

log = logging.getLogger(__name__)
_MAX_REMEMBERED = 1000


class Background:
    """By the name of what they make. A failure is remembered until the next call for that name."""

    def __init__(self, journal: Journal) -> None:
        self.errors: dict[str, str] = {}
        self._journal = journal
        self._running: dict[str, asyncio.Task[None]] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._running

    def claim(self, name: str) -> None:
        if name in self._running:
            raise conflict(f"an earlier call for {name!r} is still at work: wait for it")
        self.errors.pop(name, None)

    def start(self, name: str, work: Coroutine[Any, Any, object], entry: Audit) -> None:
        self._running[name] = asyncio.create_task(self._run(name, work, entry))

    async def _run(self, name: str, work: Coroutine[Any, Any, object], entry: Audit) -> None:
        try:
            await work
        except Exception as error:  # Nobody else is there to hear of it.
            is_refusal = isinstance(error, ApiError | RefusedError)
            self.errors[name] = detail = str(error) if is_refusal else cause(error)
            if len(self.errors) > _MAX_REMEMBERED:
                del self.errors[next(iter(self.errors))]
            outcome = "refused" if is_refusal else "failed"
            self._journal.write(replace(entry, target=name, detail=detail[:300], outcome=outcome))
            log.warning("%s of %r: %s", entry.action, name, detail)
        finally:
            del self._running[name]
