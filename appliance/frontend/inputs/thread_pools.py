"""Shares the frontend's threads among tenants."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from fastapi import Request

from appliance.web.errors import ApiError
from appliance.web.routing import caller_of

T = TypeVar("T")
ID_BYTES = 128  # Bytes of ids that count as one of text: they are checked far faster.
JSON_BYTES = 16  # Bytes of JSON that are validated in the time that one of text is tokenized.
_INLINE_BYTES = 1 << 10  # So much text is tokenized in about the time that a thread takes to wake.
_QUICK_BYTES = 8 << 10  # And so much in a few milliseconds.
_THREADS = 6
_THREADS_PER_TENANT = 2


class TenantSemaphores:
    """A semaphore for each tenant, which exists only while it is held or awaited."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._semaphores: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, tenant: str) -> asyncio.Semaphore:
        return self._semaphores.setdefault(tenant, asyncio.Semaphore(self._count))


class FairThreadPool:
    """A thread pool in which tenants take turns.

    A tenant's backlog waits outside the pool, so no tenant fills the threads or their queue.
    """

    def __init__(self, name: str) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, thread_name_prefix=name)
        self._slots = TenantSemaphores(_THREADS_PER_TENANT)

    async def run(
        self,
        tenant: str,
        work: Callable[[], T],
        has_left: Callable[[], Awaitable[bool]] | None = None,
    ) -> T:
        """The result of `work`, which is skipped if its caller `has_left` while it waited."""
        slots = self._slots.of(tenant)
        must_wait = slots.locked()
        await slots.acquire()
        try:
            if must_wait and has_left and await has_left():
                raise ApiError(499, "the client left before its turn came")
            running = asyncio.get_running_loop().run_in_executor(self._threads, work)
        except BaseException:
            slots.release()
            raise
        # A thread cannot be cancelled, so its slot is taken until the work ends.
        running.add_done_callback(lambda _: slots.release())
        return await asyncio.shield(running)


class PreprocessingPool:
    """Where a request is parsed, validated, rendered and tokenized.

    Small requests have threads of their own, so that they never queue behind large ones.
    """

    def __init__(self) -> None:
        self._quick = FairThreadPool("prepare-quick")
        self._slow = FairThreadPool("prepare")

    async def run(
        self, request: Request, size: int, work: Callable[[], T], is_slow: bool = False
    ) -> T:
        """`size` is the work's cost, as bytes of text to tokenize."""
        if size <= _INLINE_BYTES and not is_slow:
            return work()
        pool = self._slow if is_slow or size > _QUICK_BYTES else self._quick
        return await pool.run(caller_of(request).tenant, work, request.is_disconnected)
