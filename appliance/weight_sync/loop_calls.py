"""The way by which a command's thread has something done on the engine's loop."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from math import inf
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class _Call(NamedTuple):
    """A function that waits for the loop."""

    work: Callable[[], Any]
    is_due: Callable[[], bool]
    deadline: float
    result: Future[Any]


class LoopCalls:
    """A queue of functions that the engine's loop runs with no step in flight."""

    def __init__(self) -> None:
        self.wakeup_fd, self._wakeup_writer = os.pipe()  # An idle loop waits for it to be readable.
        os.set_blocking(self._wakeup_writer, False)
        self._arrived: SimpleQueue[_Call] = SimpleQueue()
        self._waiting: list[_Call] = []

    def call(
        self, work: Callable[[], T], when: Callable[[], bool] = lambda: True, seconds: float = inf
    ) -> T:
        """Runs `work` on the loop. Raises TimeoutError if `when` does not hold in time."""
        return self.post(work, when, seconds).result()

    def post(
        self, work: Callable[[], T], when: Callable[[], bool] = lambda: True, seconds: float = inf
    ) -> Future[T]:
        """As `call`, without waiting. Calls that are due run in the order of their posting."""
        result: Future[T] = Future()
        self._arrived.put(_Call(work, when, time.monotonic() + seconds, result))
        with suppress(BlockingIOError):  # A busy loop does not read the pipe, and need not.
            os.write(self._wakeup_writer, b"\0")
        return result

    def run_due(self, before: Callable[[], None], after: Callable[[], None]) -> None:
        """The loop's side. `before` precedes each call, and `after` follows each that succeeds."""
        while not self._arrived.empty():
            self._waiting.append(self._arrived.get())
        for call in self._waiting[:]:
            if call.is_due():
                before()
                try:
                    value = call.work()
                except Exception as error:  # Its thread decides what that means.
                    call.result.set_exception(error)
                else:
                    after()
                    call.result.set_result(value)
            elif time.monotonic() > call.deadline:
                call.result.set_exception(TimeoutError())
            else:
                continue
            self._waiting.remove(call)

    def clear_wakeup(self) -> None:
        os.read(self.wakeup_fd, 1 << 16)
