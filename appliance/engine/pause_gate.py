"""Holding, pausing and aborting requests for trainers' commands."""

import time

from appliance.protocol.weights import PauseMode, Running
from appliance.scheduler.scheduler import Scheduler


class PauseGate:
    """The scheduler's holds and pause, with the times at which they began.

    An abort must also reach requests that a frontend has yet to send, so the frontends learn of it
    as a time. All methods run on the engine's loop, with no step in flight.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self.aborted_before = 0.0
        self._scheduler = scheduler
        self._held_since: dict[str, float] = {}

    def hold(self, reason: str) -> None:
        self._held_since.setdefault(reason, time.monotonic())
        self._scheduler.hold(reason)

    def release(self, reason: str) -> None:
        self._held_since.pop(reason, None)
        self._scheduler.release(reason)

    def pause(self, mode: PauseMode) -> None:
        now = time.monotonic()
        self._held_since.setdefault("pause", now)
        if mode == "abort":
            self.aborted_before = now
        self._scheduler.pause(mode)

    def resume(self) -> None:
        self._held_since.pop("pause", None)
        self._scheduler.resume()

    def change_weights(self, running: Running, is_same: bool) -> None:
        """Requests that came during a hold are waiting for the new weights, and are not aborted."""
        if running == "abort":
            first_hold = min(self._held_since.values(), default=time.monotonic())
            self.aborted_before = max(self.aborted_before, first_hold)
        self._scheduler.change_weights(running, is_same)
