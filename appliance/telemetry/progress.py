"""Progress of the slow parts of a start: a bar on a terminal, a few lines in a log."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
log = logging.getLogger(__name__)
_LINE_SECONDS = 5


def progress(items: Sequence[T], label: str) -> Iterator[T]:
    started = reported = time.monotonic()
    on_terminal = sys.stderr.isatty()
    for done, item in enumerate(tqdm(items, desc=label, leave=False, disable=not on_terminal)):
        if not on_terminal and time.monotonic() - reported > _LINE_SECONDS:
            reported = time.monotonic()
            log.info("%s: %d of %d", label, done, len(items))
        yield item
    log.info("%s: done in %.1f s", label, time.monotonic() - started)


class Phases:
    """Times the consecutive phases of a start."""

    def __init__(self, on_end: Callable[[dict[str, float]], None] = lambda seconds: None) -> None:
        self._on_end = on_end
        self.seconds: dict[str, float] = {}
        self._last = time.monotonic()

    def end(self, name: str) -> None:
        now = time.monotonic()
        self.seconds[name], self._last = round(now - self._last, 3), now
        self._on_end(self.seconds)
