"""How long a request waits for its KV pages from the disk."""

import time
from collections.abc import Callable

from appliance.config.kv_sharing import PrefetchPolicyName
from appliance.protocol.plan import PAGE_SIZE

NUM_PAGES_IN_FLIGHT = 8  # That are read at once. One thread's CRC is slower than an SSD.
_MAX_WAIT_SECONDS = 10
_FIRST_READ_SECONDS = 0.02  # A disk's latency, and the waking of the threads that read it.
_MIN_PREFILL_TOKENS = 128  # The time of a smaller step is mostly that of reading the weights.
_DECAY = 0.9  # Of the weight of earlier steps, with each new one.


class PrefetchPolicy:
    """Under `timeout`, a request waits while the disk gives pages faster than prefill would.

    Pages of other requests count too, since the device would have had to compute those first.
    """

    def __init__(
        self, name: PrefetchPolicyName, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._name = name
        self._clock = clock
        self._last_retired_at = 0.0
        self._prefill_seconds = 0.0
        self._prefill_tokens = 0.0
        self._num_pages_read = 0

    def record_step(self, planned_at: float, num_prefill_tokens: int) -> None:
        """Call it as each step retires. One that overlaps another counts from that one's end."""
        now = self._clock()
        if num_prefill_tokens >= _MIN_PREFILL_TOKENS:
            seconds = now - max(planned_at, self._last_retired_at)
            self._prefill_seconds = _DECAY * self._prefill_seconds + seconds
            self._prefill_tokens = _DECAY * self._prefill_tokens + num_prefill_tokens
        self._last_retired_at = now

    def record_page_read(self) -> None:
        self._num_pages_read += 1

    def start_wait(self) -> Callable[[], bool]:
        """Returns a test of whether the request should go on with the pages that have come."""
        started_at = self._clock()
        num_read_before = self._num_pages_read

        def is_over() -> bool:
            num_read = self._num_pages_read - num_read_before
            return self._clock() - started_at >= self._seconds_to_wait(num_read)

        return is_over

    def _seconds_to_wait(self, num_pages_read: int) -> float:
        if self._name == "best_effort":
            return 0
        if self._name == "wait_complete" or not self._prefill_tokens:
            return _MAX_WAIT_SECONDS
        num_tokens = (num_pages_read + NUM_PAGES_IN_FLIGHT) * PAGE_SIZE
        seconds_saved = num_tokens * self._prefill_seconds / self._prefill_tokens
        return min(_FIRST_READ_SECONDS + seconds_saved, _MAX_WAIT_SECONDS)
