"""KV offloading: the step hook that copies pages to host memory and to disk."""

from collections.abc import Callable, Mapping
from concurrent.futures import Future

from prometheus_client import Counter

from appliance.config.kv_sharing import OffloadConfig
from appliance.kv_cache.connector import KVConnector
from appliance.kv_cache.events import KVCacheEvents
from appliance.kv_cache.offload.disk import DiskTier
from appliance.kv_cache.offload.page_store import PageStore
from appliance.kv_cache.offload.prefetch_policy import PrefetchPolicy
from appliance.kv_cache.offload.queue import OffloadQueue
from appliance.kv_cache.offload.resizer import HostTierResizer
from appliance.kv_cache.transfer.decode import KVReceiver
from appliance.protocol.commands import FlushCache
from appliance.protocol.plan import PendingKV, Plan
from appliance.protocol.request import Request
from appliance.protocol.step_hook import RetiredStep, StepHook


class KVOffloader(StepHook):
    """Writes full pages through to host memory, and from there to the disk.

    All pages that come back, from the disk or from a prefill worker, pass through host memory.
    """

    def __init__(
        self,
        config: OffloadConfig,
        store: PageStore,
        *,
        kv_format: str,
        weights_fingerprint: Callable[[], str],
        events: KVCacheEvents | None,
        receiver: KVReceiver | None,
        resizer: HostTierResizer | None = None,
        page_counters: Mapping[str, Counter],
    ) -> None:
        self.store = store
        self.kv_format = kv_format
        self.weights_fingerprint = weights_fingerprint
        self._prefetch_policy = PrefetchPolicy(config.prefetch_policy)
        self.disk = None
        if config.folder:
            self.disk = DiskTier(config, store, self._prefetch_policy, page_counters)
        self._receiver = receiver
        self._page_counters = page_counters
        self.resizer = resizer
        self._queue = OffloadQueue(
            store.table, saves=config.saves_pages, is_selective=config.is_automatic
        )
        self.connector = KVConnector(
            namespace=lambda: kv_format + weights_fingerprint(),
            events=events,
            offload=self._queue,
            fetch=self._fetch if self.disk or receiver else None,
        )

    def before_plan(self, drain: Callable[[], None]) -> None:
        self.save()  # The plan may give the offered pages to others.

    def after_plan(self, plan: Plan) -> None:
        if plan.restores:
            self._page_counters["restored"].inc(len(plan.restores))

    def after_commit(self, step: RetiredStep) -> None:
        plan = step.plan
        self._prefetch_policy.record_step(step.planned_at, plan.num_tokens - plan.num_decode_rows)

    def after_drain(self) -> None:
        self.save()
        self.store.pages.wait()

    def save(self) -> None:
        """Starts to copy the pages that the scheduler has offered."""
        self._queue.unpin_restored()
        if offers := self._queue.take_offers():
            if self.resizer:
                self.resizer.start()
            changed = self.store.save(offers)
            self._page_counters["saved"].inc(len(changed))
            if self.disk:
                self.disk.write(changed)

    def flush(self, flush: FlushCache) -> tuple[int, Future[int] | None]:
        """Returns the pages that have left host memory, and those that will have left the disk."""
        self.save()
        host_pages = self.store.table.flush(flush.covers) if flush.reaches("host") else 0
        disk_pages = self.disk.flush(flush) if self.disk and flush.reaches("disk") else None
        return host_pages, disk_pages

    def _fetch(
        self, request: Request, block_hashes: list[bytes], num_on_device: int
    ) -> PendingKV | None:
        if self._receiver and request.bootstrap_room:
            weights = self.weights_fingerprint()
            return self._receiver.fetch(request, block_hashes, num_on_device, weights)
        missing = block_hashes[num_on_device:]
        return self.disk.fetch(request.identity, missing) if self.disk and missing else None
