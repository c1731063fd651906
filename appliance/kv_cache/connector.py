"""The prefix cache's connections to everything outside the device."""

from collections.abc import Callable
from dataclasses import dataclass

from appliance.kv_cache.block_hashes import BlockHashes
from appliance.kv_cache.events import KVCacheEvents
from appliance.kv_cache.offload.queue import OffloadQueue
from appliance.kv_cache.radix_tree import PrefixKey
from appliance.protocol.plan import PendingKV
from appliance.protocol.request import Request

# Takes a request, the block hashes of its prompt, and how many of those pages the device has.
FetchKV = Callable[[Request, list[bytes], int], PendingKV | None]


@dataclass(frozen=True, kw_only=True)
class KVConnector:
    """What KV events, offloading and KV transfer give the scheduler.

    All three name pages by block hash. An engine with none of them has no connector, and so
    computes no hashes.
    """

    namespace: Callable[[], str]  # Of the block hashes. It changes with the weights.
    events: KVCacheEvents | None = None
    offload: OffloadQueue | None = None
    fetch: FetchKV | None = None  # Starts to bring pages from a disk or a prefill worker.

    def block_hashes(self, key: PrefixKey, earlier: BlockHashes | None = None) -> BlockHashes:
        """A sequence's hashes under today's weights: `earlier`, if those are still right."""
        namespace = self.namespace()
        if earlier and earlier.namespace == namespace:
            return earlier
        return BlockHashes(namespace, key)
