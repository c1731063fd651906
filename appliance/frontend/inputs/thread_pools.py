"""Thread pools that the tenants share fairly, for the CPU work of preparing requests."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from fastapi import Request

from appliance.web.errors import ApiError
from appliance.web.routing import caller_of

T = TypeVar("T")
# Work is costed in bytes of text to tokenize. So many bytes of another kind cost as much as one:
ID_BYTES_PER_COST = 128  # Token ids to check.
JSON_BYTES_PER_COST = 16  # JSON to validate.
_MAX_INLINE_COST = 1 << 10  # About the time that a thread takes to wake.
_MAX_QUICK_COST = 8 << 10  # A few milliseconds.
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
        self._semaphores = TenantSemaphores(_THREADS_PER_TENANT)

    async def run(
        self,
        tenant: str,
        work: Callable[[], T],
        is_disconnected: Callable[[], Awaitable[bool]] | None = None,
    ) -> T:
        """The result of `work`, which is skipped if its caller disconnected while it waited."""
        semaphore = self._semaphores.of(tenant)
        must_wait = semaphore.locked()
        await semaphore.acquire()
        try:
            if must_wait and is_disconnected and await is_disconnected():
                raise ApiError(499, "the client left before its turn came")
            running = asyncio.get_running_loop().run_in_executor(self._threads, work)
        except BaseException:
            semaphore.release()
            raise
        # A thread cannot be cancelled, so its slot is taken until the work ends.
        running.add_done_callback(lambda _: semaphore.release())
        return await asyncio.shield(running)


class PreprocessingPool:
    """The threads in which requests are parsed, validated, rendered and tokenized.

    Small requests have threads of their own, so that they never queue behind large ones.
    """

    def __init__(self) -> None:
        self._quick = FairThreadPool("prepare-quick")
        self._slow = FairThreadPool("prepare")

    async def run(
        self, request: Request, cost: int, work: Callable[[], T], is_slow: bool = False
    ) -> T:
        """The result of `work`, run where its `cost` suits. Slow work takes long at any size."""
        if cost <= _MAX_INLINE_COST and not is_slow:
            return work()
        pool = self._slow if is_slow or cost > _MAX_QUICK_COST else self._quick
        return await pool.run(caller_of(request).tenant, work, request.is_disconnected)
