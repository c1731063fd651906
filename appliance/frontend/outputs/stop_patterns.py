"""Stop patterns, which run on the event loop and so have a budget of its CPU time."""

from time import thread_time
from typing import Any

from appliance.web.patterns import compile_pattern

REACH = 1024  # A match is at most this long, and sees as much text before it.
_SAVED_SECONDS, _SECONDS_PER_TOKEN = 0.1, 0.0002


class StopPatterns:
    """Shared by the choices of a request."""

    def __init__(self, sources: list[str]) -> None:
        self._patterns = [*map(compile_pattern, sources)]
        self._credit = _SAVED_SECONDS
        if self.search("", 0)[1]:
            raise ValueError("it matches the empty text")

    @property
    def is_spent(self) -> bool:
        return self._credit <= 0

    def search(self, text: str, start: int) -> tuple[int, list[tuple[int, int]]]:
        """Where a match could still begin, and the spans of those that are complete."""
        safe, spans, began = len(text), [], thread_time()
        credit = min(self._credit + _SECONDS_PER_TOKEN, _SAVED_SECONDS)
        try:
            for pattern in () if self.is_spent else self._patterns:
                for is_partial in False, True:
                    if match := _search(pattern, text, start, is_partial, began + credit):
                        safe = min(safe, match.start())
                        spans += [] if is_partial else [match.span()]
        except (TimeoutError, MemoryError):
            self._credit = 0
        if not self.is_spent:
            self._credit = credit - (thread_time() - began)
        return max(safe, len(text) - REACH), spans


def _search(pattern: Any, text: str, start: int, is_partial: bool, deadline: float) -> Any:
    """A search that raises TimeoutError once this thread's CPU time has reached `deadline`.

    The library's timeout counts the time of all threads, so others may make it end early.
    """
    while True:
        timeout = max(deadline - thread_time(), _SECONDS_PER_TOKEN)
        try:
            return pattern.search(
                text, start, partial=is_partial, concurrent=False, timeout=timeout
            )
        except TimeoutError:
            if thread_time() >= deadline:
                raise
