"""Exponential back-off for an operation that stalls serving while it fails."""

_MIN_PAUSE_SECONDS = 10.0
_PAUSE_PER_FAILED_SECOND = 100  # So that failed attempts take at most a hundredth of the time.
_MAX_DOUBLINGS = 5


class Backoff:
    """A pause that doubles with each failure in a row, and is longer after a slow failure."""

    def __init__(self) -> None:
        self.num_failures = 0  # Since the last success.
        self._retry_at = -float("inf")

    def may_retry(self, now: float) -> bool:
        return now >= self._retry_at

    def record_failure(self, started_at: float, now: float) -> float:
        """Begins a pause, and returns its length in seconds."""
        first_pause = max(_MIN_PAUSE_SECONDS, _PAUSE_PER_FAILED_SECOND * (now - started_at))
        pause = first_pause * 2.0 ** min(self.num_failures, _MAX_DOUBLINGS)
        self.num_failures += 1
        self._retry_at = now + pause
        return pause

    def record_success(self) -> None:
        self.num_failures = 0
