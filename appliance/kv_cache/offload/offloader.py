"""What the engine's loop asks of the tiers below the device."""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from appliance.config.kv_sharing import OffloadConfig
from appliance.kv_cache.events import KVCacheEvents
from appliance.kv_cache.offload.disk import DiskTier
from appliance.kv_cache.offload.page_store import PageStore
from appliance.kv_cache.transfer.decode import Collector
from appliance.protocol.commands import FlushCache
from appliance.protocol.plan import Delivery
from appliance.protocol.request import Request


class KVOffloader:
    """Each full page is written through. All that comes back passes through host memory."""

    def __init__(
        self,
        config: OffloadConfig,
        trail: KVCacheEvents,
        store: PageStore,
        kv_format: str,
        weights: Callable[[], str],
    ) -> None:
        self.trail = trail
        self.store = store
        self.kv_format = kv_format
        self.weights = weights
        self.disk = (
            DiskTier(Path(config.folder), config.disk_bytes, store) if config.folder else None
        )
        self.collector: Collector | None = None
        self.on_save: Callable[[int], None] = lambda pages: None

    def save(self) -> None:
        """Before a plan, which may give the pages to others."""
        trail = self.trail
        if trail.restoring:
            self.store.table.unpin(trail.restoring)
            trail.restoring = []
        if trail.offers:
            changed, trail.offers = self.store.save(trail.offers), []
            self.on_save(len(changed))
            if self.disk:
                self.disk.write(changed)

    def settle(self) -> None:
        """After it, another thread may write to any page that no sequence holds."""
        self.save()
        self.store.pages.wait()

    def deliver(self, request: Request, digests: list[bytes], present: int) -> Delivery | None:
        if self.collector and request.bootstrap_room:
            return self.collector.fetch(request, digests, present, self.weights())
        if self.disk and digests[present:]:
            return self.disk.fetch(request.identity, digests[present:])
        return None

    def flush(self, order: FlushCache) -> tuple[int, Future[int] | None]:
        """The pages that left host memory, and those that will have left the disk."""
        self.save()
        on_host = self.store.table.flush(order.covers) if order.reaches("host") else 0
        return on_host, self.disk.flush(order) if self.disk and order.reaches("disk") else None
