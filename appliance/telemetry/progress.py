"""Progress of the slow parts of startup: a bar on a terminal, a few lines in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
log = logging.getLogger(__name__)
_LOG_INTERVAL_SECONDS = 5


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    """Yields the items, and reports how many are done."""
    started = reported = time.monotonic()
    on_terminal = sys.stderr.isatty()
    for done, item in enumerate(tqdm(items, desc=label, leave=False, disable=not on_terminal)):
        if not on_terminal and time.monotonic() - reported > _LOG_INTERVAL_SECONDS:
            reported = time.monotonic()
            log.info("%s: %d of %d", label, done, len(items))
        yield item
    log.info("%s: done in %.1f s", label, time.monotonic() - started)


class Phases:
    """A timer of the consecutive phases of startup."""

    def __init__(self, on_end: Callable[[dict[str, float]], None] = lambda seconds: None) -> None:
        self._on_end = on_end
        self.seconds: dict[str, float] = {}
        self._phase_started_at = time.monotonic()

    def end(self, name: str) -> None:
        """Ends the current phase under `name`, and starts the next one."""
        now = time.monotonic()
        self.seconds[name] = round(now - self._phase_started_at, 3)
        self._phase_started_at = now
        self._on_end(self.seconds)
