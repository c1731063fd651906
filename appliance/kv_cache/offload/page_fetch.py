"""One request's KV pages on their way into host memory, from a disk or from a prefill worker."""

from collections.abc import Callable
from concurrent.futures import Future

from appliance.kv_cache.offload.host_table import HostEntry, HostTable
from appliance.protocol.plan import PrerequisiteError
from appliance.protocol.request import Identity


class PageFetch:
    """The `PendingKV` that a fetching thread fills, and that the scheduler polls and closes.

    Its pages stay pinned until it is closed: when the sequence has its own, or has ended.
    """

    def __init__(
        self,
        table: HostTable,
        identity: Identity,
        *,
        is_overdue: Callable[[], bool] = lambda: False,
        on_close: Callable[[], None] | None = None,
    ) -> None:
        """While `is_overdue`, it counts as done with the pages so far."""
        self.is_closed = False
        self._table = table
        self._identity = identity
        self._is_overdue = is_overdue
        self._on_close = on_close
        self._num_flushes_at_start = table.num_flushes
        self._outcome: Future[int | None] = Future()
        self._pinned: list[HostEntry] = []

    def pin_present(self, block_hashes: list[bytes]) -> int:
        """Pins those of the first pages that are in host memory already. Returns their number."""
        entries = self._table.pin_prefix(block_hashes)
        self._hold(entries)
        return len(entries)

    def add_page(
        self, block_hash: bytes, group_mask: int, fill: Callable[[HostEntry], bool]
    ) -> bool:
        """Reserves a slot for `fill`. Returns whether there was one, and `fill` found it good."""
        entry = self._table.reserve(block_hash, self._identity, group_mask)
        if not entry:
            return False
        try:
            is_good = fill(entry)
            with self._table.lock:
                # A page that was under way during a flush must not outlast that flush.
                if is_good and self._table.num_flushes == self._num_flushes_at_start:
                    self._table.publish(entry)
        finally:
            self._hold([entry])
        return is_good

    def finish(self, num_cached_tokens: int | None = None) -> None:
        """Ends the fetch. A prefill worker also reports the tokens that it found cached."""
        self._outcome.set_result(num_cached_tokens)

    def fail(self, error: PrerequisiteError) -> None:
        self._outcome.set_exception(error)

    def done(self) -> bool:
        return self._outcome.done() or self._is_overdue()

    def result(self) -> int | None:
        return self._outcome.result() if self._outcome.done() else None

    def close(self) -> None:
        self.is_closed = True
        if self._on_close:
            self._on_close()
        self._hold([])

    def _hold(self, entries: list[HostEntry]) -> None:
        """Takes over pinned entries. The thread may go on after `close`, and must leave no pin."""
        with self._table.lock:
            self._pinned += entries
            if self.is_closed:
                self._table.unpin(self._pinned)
                self._pinned = []
