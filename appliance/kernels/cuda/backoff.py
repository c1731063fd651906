"""When to try again something that has failed."""

_LEAST_SECONDS = 10.0
_COST_FACTOR = 100  # So that failed attempts take at most a hundredth of the time.
_MOST_DOUBLINGS = 5


class Backoff:
    """A pause that doubles with each failure in a row, and is longer after a slow failure."""

    def __init__(self) -> None:
        self.failures = 0  # Since the last success.
        self._retry_at = -float("inf")

    def is_due(self, now: float) -> bool:
        return now >= self._retry_at

    def failed(self, started_at: float, now: float) -> float:
        """Begins a pause, and returns its length in seconds."""
        first_pause = max(_LEAST_SECONDS, _COST_FACTOR * (now - started_at))
        pause = first_pause * 2.0 ** min(self.failures, _MOST_DOUBLINGS)
        self.failures += 1
        self._retry_at = now + pause
        return pause

    def succeeded(self) -> None:
        self.failures = 0
