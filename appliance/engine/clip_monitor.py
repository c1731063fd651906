"""The step hook that reports the values that an FP8 KV cache has clipped."""

import logging
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic

from prometheus_client import Counter

from appliance.distributed.worker_links import Workers
from appliance.protocol.step_hook import StepHook
from appliance.protocol.workers import ClearClipCount, ReadClipCount
from appliance.runner.clip_counter import ClipCounter

log = logging.getLogger(__name__)
_POLL_SECONDS = 1
_WARNING_SECONDS = 600


class ClipMonitor(StepHook):
    """Adds up the counts of all ranks in a metric, and warns while it grows. It never waits."""

    def __init__(
        self, counter: ClipCounter, workers: Workers, metric: Counter, kv_dtype: str
    ) -> None:
        """Counts from now on, and so leaves out the warm-up."""
        counter.clear()
        workers.send(ClearClipCount())
        self._counter = counter
        self._workers = workers
        self._metric = metric
        self._kv_dtype = kv_dtype
        self._worker_counts: list[Future[int]] = []  # The answers to the last poll.
        self._total = 0
        self._total_at_warning = 0
        self._next_poll_at = 0.0
        self._next_warning_at = 0.0

    def before_plan(self, drain: Callable[[], None]) -> None:
        now = monotonic()
        if now < self._next_poll_at or not all(count.done() for count in self._worker_counts):
            return
        self._next_poll_at = now + _POLL_SECONDS
        total = self._counter.read() + sum(count.result() for count in self._worker_counts)
        self._worker_counts = self._workers.submit_all(ReadClipCount())
        self._metric.inc(total - self._total)
        self._total = total
        if total > self._total_at_warning and now >= self._next_warning_at:
            self._warn(total - self._total_at_warning)
            self._total_at_warning = total
            self._next_warning_at = now + _WARNING_SECONDS

    def _warn(self, num_clipped: int) -> None:
        remedy = "use --kv-cache-dtype auto"
        if self._kv_dtype == "fp8_e4m3":
            remedy += " or fp8_e5m2, or a checkpoint with KV scales calibrated on such prompts"
        log.warning(
            "The FP8 KV cache clipped %d values, which makes outputs less accurate: %s",
            num_clipped,
            remedy,
        )
