"""Runs this appliance's batches, by sending each row to the frontend in its key's name."""

import asyncio
import time
from pathlib import Path
from weakref import WeakValueDictionary

from admin.batches.claims import Claims
from admin.batches.models import BatchRow
from admin.batches.retries import retry_until_stored
from admin.batches.sender import RowSender
from admin.batches.service import Batches
from admin.usage.budgets import Budgets
from appliance.protocol.client import EngineClient
from appliance.web.errors import ApiError

_SAVE_SECONDS = 0.25
_ORPHAN_SECONDS = 600  # After this long past its end, any appliance may finalize a batch.


class BatchRunner:
    """The worker that keeps a task for each batch that this appliance has claimed."""

    def __init__(
        self, batches: Batches, claims: Claims, budgets: Budgets, engine: EngineClient, socket: Path
    ) -> None:
        self._batches = batches
        self._claims = claims
        self._budgets = budgets
        self._engine = engine
        self._socket = socket
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._tenant_slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._validating = asyncio.Lock()

    async def reconcile(self) -> None:
        """Claims batches, starts their tasks, and finalizes those that were abandoned."""
        self._tasks = {name: task for name, task in self._tasks.items() if not task.done()}
        unfinished = await asyncio.to_thread(self._batches.unfinished)
        ours = await asyncio.to_thread(self._claims.take, unfinished)
        for batch in unfinished:
            if batch.id in self._tasks:
                continue
            if batch.id in ours:
                self._tasks[batch.id] = asyncio.create_task(self._advance(batch))
            elif _is_orphaned(batch):
                await asyncio.to_thread(self._batches.finalize, batch)

    async def _advance(self, batch: BatchRow) -> None:
        """Advances a batch by one status or more. `reconcile` starts it again for the rest."""
        batches = self._batches
        try:
            batch = await retry_until_stored(batches.get, batch.tenant, batch.id)
            if not self._is_ours(batch):
                return
            if batch.status in ("validating", "cancelling") and not batch.counts:
                async with self._validating:
                    await retry_until_stored(batches.validate, batch)
                batch = await retry_until_stored(batches.get, batch.tenant, batch.id)
            if batch.status == "in_progress" and self._is_ours(batch) and self._engine.info:
                batch = await self._run(batch, self._engine.info.max_running_requests)
            if batch.status in ("in_progress", "finalizing", "cancelling") and self._is_ours(batch):
                await retry_until_stored(batches.finalize, batch)
        except ApiError:  # A restore has removed it, or another appliance has taken it.
            return

    def _is_ours(self, batch: BatchRow) -> bool:
        return batch.runner == self._claims.start_id

    async def _run(self, batch: BatchRow, max_running: int) -> BatchRow:
        """Sends rows until none is left, the batch ends, or another appliance takes it over."""
        slots = self._tenant_slots.setdefault(batch.tenant, asyncio.Semaphore(max_running))
        sender = RowSender(self._batches, batch, self._socket, slots)
        sending = asyncio.create_task(sender.run())
        try:
            while not sending.done() and self._is_ours(batch) and not _is_over(batch):
                await asyncio.wait([sending], timeout=_SAVE_SECONDS)
                batch = await self._store(batch, sender)
            if self._is_ours(batch) and _is_over(batch):
                await sender.stop("expired" if batch.status == "in_progress" else "cancelled")
            sending.cancel()
            await asyncio.wait([sending])
            if not sending.cancelled():
                sending.result()
            return await self._store(batch, sender)
        finally:
            sending.cancel()
            sender.release(len(sender.results))

    async def _store(self, batch: BatchRow, sender: RowSender) -> BatchRow:
        """Stores and charges the results so far. Returns the batch as it is now."""
        results = sender.results[:]
        batch = await retry_until_stored(self._batches.record, batch, results)
        if results:  # The budget counts the rows as spent before they cease to be reserved.
            await retry_until_stored(self._budgets.catch_up, batch.key_id)
        sender.release(len(results))
        return batch


def _is_over(batch: BatchRow) -> bool:
    return batch.status != "in_progress" or time.time() >= batch.expires_at


def _is_orphaned(batch: BatchRow) -> bool:
    ended_at = batch.reached.get("cancelling", batch.expires_at)
    return time.time() > ended_at + _ORPHAN_SECONDS
