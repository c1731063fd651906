"""Sizes the default host tier while the engine serves, by its use and by the host's free memory."""

import logging
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from appliance.config.errors import StartError, first_line
from appliance.kv_cache.offload.page_store import PageStore
from appliance.protocol.commands import RefusedError
from appliance.protocol.plan import PAGE_SIZE, cdiv

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.1
_RESERVED_SHARE = 0.25  # Of the memory that was free at the start. With less, the tier shrinks.
_MIN_RESERVED_BYTES = 4 << 30
_GROWTH_RESERVE = 1.5  # Growth leaves so many times the reserve, so that it causes no shrinking.
_SPARE_SHARE = 0.25  # Of the largest size. So much is kept ready, since pinning is slower than KV.


class HostTierResizer:
    """A thread that takes memory ahead of need, and gives it back when the host runs short.

    So the tier has only what nothing else wants: adapters, sleeping models' weights, a trainer or
    another server need no budget from it.
    """

    def __init__(self, store: PageStore, max_slots: int, free_bytes: Callable[[], int]) -> None:
        """`free_bytes` measures the host's memory, which all the store's ranks must share."""
        self._store = store
        self._max_slots = max_slots
        self._free_bytes = free_bytes
        self._reserved_bytes = max(int(free_bytes() * _RESERVED_SHARE), _MIN_RESERVED_BYTES)
        self._thread = threading.Thread(target=self._run, name="host-tier", daemon=True)

    def start(self) -> None:
        """Called whenever pages are offered. Until the first call, the tier takes no memory."""
        if self._thread.ident is None:
            self._thread.start()

    def adjust(self) -> bool:
        """Shrinks the tier, or grows it by a few segments. Returns whether its size changed."""
        store = self._store
        num_slots = store.table.num_slots
        free_bytes = self._free_bytes()
        spare_bytes = free_bytes - int(self._reserved_bytes * _GROWTH_RESERVE)
        if free_bytes < self._reserved_bytes and num_slots:
            store.resize(max(num_slots - cdiv(-spare_bytes, store.page_bytes), 0))
            log.info(
                "Host memory is short, so the KV cache there shrinks to %d tokens",
                store.table.num_slots * PAGE_SIZE,
            )
            return True
        wanted = len(store.table) + max(int(self._max_slots * _SPARE_SHARE), 1)
        grown = min(num_slots + store.pages.growth_slots, self._max_slots)
        if num_slots < min(wanted, grown) and (grown - num_slots) * store.page_bytes <= spare_bytes:
            self._grow(grown)
        return store.table.num_slots != num_slots

    def _grow(self, num_slots: int) -> None:
        try:
            self._store.resize(num_slots)
        except (StartError, RefusedError, OSError) as error:  # A limit on pinned or mapped memory.
            self._max_slots = self._store.table.num_slots
            self._store.resize(self._max_slots)  # Some ranks may have got their part.
            log.info(
                "The KV cache in host memory stays at %d tokens (%s)",
                self._max_slots * PAGE_SIZE,
                first_line(error).partition(":")[0],
            )

    def _run(self) -> NoReturn:
        while True:
            if not self.adjust():
                time.sleep(_POLL_SECONDS)
