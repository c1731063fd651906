"""Runs work in the background: that of requests answered with 202, and tasks that repeat."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, NoReturn

import sqlalchemy as sa
from msgspec.structs import replace

from admin.db.database import driver_message
from appliance.access.journal import Audit, Journal
from appliance.protocol.client import EngineUnavailableError
from appliance.protocol.commands import RefusedError
from appliance.web.errors import ApiError, conflict

log = logging.getLogger(__name__)
TICK_SECONDS = 0.5
STORAGE_ERRORS = sa.exc.SQLAlchemyError, OSError
_TRANSIENT_ERRORS = *STORAGE_ERRORS, EngineUnavailableError, RefusedError
_MAX_ERRORS = 1000


class Cancellation:
    """Decides the race between a task's commit, in any thread, and the call that cancels it."""

    def __init__(self) -> None:
        self.is_cancelled = False
        self._first = threading.Lock()  # It is never released.

    def cancel(self) -> bool:
        """Returns whether that came in time."""
        self.is_cancelled |= self._first.acquire(blocking=False)
        return self.is_cancelled

    def commit(self) -> None:
        """Raises if the task was cancelled. From then on it cannot be."""
        if not self._first.acquire(blocking=False):
            raise conflict("it was cancelled")


class _Running(NamedTuple):
    """A task, and what cancels it."""

    task: asyncio.Task[None]
    cancellation: Cancellation | None


class BackgroundTasks:
    """Running tasks, by the name of what each one creates.

    A task's error is remembered until the next request for that name.
    """

    def __init__(self, journal: Journal) -> None:
        self.errors: dict[str, str] = {}
        self._journal = journal
        self._running: dict[str, _Running] = {}
        self._cancelled: set[asyncio.Task[None]] = set()  # The loop keeps no reference to them.

    def __contains__(self, name: str) -> bool:
        return name in self._running

    def check_idle(self, name: str) -> None:
        """Raises 409 if a task for `name` still runs, and otherwise forgets its last error."""
        if name in self._running:
            raise conflict(f"an earlier call for {name!r} is still at work: wait for it")
        self.errors.pop(name, None)

    def start(
        self,
        name: str,
        work: Coroutine[Any, Any, object],
        entry: Audit,
        cancellation: Cancellation | None = None,
    ) -> None:
        """Starts a task. If it fails, `entry` is written to the audit log with the error."""
        task = asyncio.create_task(self._run(name, work, entry))
        self._running[name] = _Running(task, cancellation)

    async def cancel(self, name: str, entry: Audit) -> bool:
        """Frees the name of a task that has not committed, and returns whether there was one.

        A thread cannot be stopped, so the task runs on until it tries to commit. One that has
        committed is waited for.
        """
        if name not in self._running:
            return False
        task, cancellation = self._running[name]
        if not (cancellation and cancellation.cancel()):
            await asyncio.wait([task])
            return False
        del self._running[name]
        self._cancelled.add(task)
        task.add_done_callback(self._cancelled.remove)
        self._journal.write(replace(entry, target=name, detail="before it was stored"))
        return True

    async def _run(self, name: str, work: Coroutine[Any, Any, object], entry: Audit) -> None:
        task = asyncio.current_task()
        try:
            await work
        except Exception as error:  # No caller is waiting to be told.
            if task in self._cancelled:
                return
            is_refusal = isinstance(error, ApiError | RefusedError)
            detail = str(error) if is_refusal else driver_message(error)
            self.errors[name] = detail
            if len(self.errors) > _MAX_ERRORS:
                del self.errors[next(iter(self.errors))]
            outcome = "refused" if is_refusal else "failed"
            self._journal.write(replace(entry, target=name, detail=detail[:300], outcome=outcome))
            log.warning("%s of %r: %s", entry.action, name, detail)
        finally:
            if task not in self._cancelled:
                del self._running[name]


async def repeat(task: Callable[[], Awaitable[object]]) -> NoReturn:
    """Runs a task at each tick, in a loop of its own.

    A large trace or a busy engine thus holds up no other task.
    """
    while True:
        await asyncio.sleep(TICK_SECONDS)
        await attempt(task)


async def attempt(task: Callable[[], Awaitable[object]]) -> object:
    """Returns the task's result, or None after an error that a later try may not meet."""
    try:
        return await task()
    except _TRANSIENT_ERRORS as error:
        log.debug("%s must wait: %s", task.__qualname__, driver_message(error))
        return None
