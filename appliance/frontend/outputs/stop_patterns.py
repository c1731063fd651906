"""The regexes of `stop_regex`, which run on the event loop and so have a budget of CPU time."""

from time import thread_time
from typing import Any

from appliance.web.patterns import compile_pattern

MAX_MATCH_LENGTH = 1024  # A match also sees as many characters before it.
_BURST_SECONDS = 0.1  # The most that the budget holds.
_SECONDS_PER_TOKEN = 0.0002  # What each search adds to it.


class StopPatterns:
    """A request's compiled stop patterns, and the time budget that its choices share."""

    def __init__(self, sources: list[str]) -> None:
        """Raises ValueError for a pattern that cannot be used."""
        self._patterns = [*map(compile_pattern, sources)]
        self._seconds_left = _BURST_SECONDS
        _, empty_matches = self.search("", 0)
        if empty_matches:
            raise ValueError("it matches the empty text")

    @property
    def is_out_of_time(self) -> bool:
        return self._seconds_left <= 0

    def search(self, text: str, start: int) -> tuple[int, list[tuple[int, int]]]:
        """Where a match could still begin, and the spans of those that are complete."""
        partial_start = len(text)
        spans: list[tuple[int, int]] = []
        if self.is_out_of_time:
            return partial_start, spans
        deadline = thread_time() + min(self._seconds_left + _SECONDS_PER_TOKEN, _BURST_SECONDS)
        try:
            for pattern in self._patterns:
                if match := _search(pattern, text, start, deadline, is_partial=False):
                    partial_start = min(partial_start, match.start())
                    spans.append(match.span())
                if match := _search(pattern, text, start, deadline, is_partial=True):
                    partial_start = min(partial_start, match.start())
            self._seconds_left = deadline - thread_time()
        except (TimeoutError, MemoryError):
            self._seconds_left = 0
        return max(partial_start, len(text) - MAX_MATCH_LENGTH), spans


def _search(pattern: Any, text: str, start: int, deadline: float, is_partial: bool) -> Any:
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
