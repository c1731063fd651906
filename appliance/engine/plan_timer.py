"""Holds a step's plan back until the device nearly needs it."""

from appliance.protocol.plan import Plan

_MARGIN_SECONDS = 0.002  # For a step that is slower to launch, and for the host's jitter.
_MIN_WAIT_SECONDS = 0.0003  # After a shorter wait for a result, the device may have been idle.


class PlanTimer:
    """Finds the time by which the next step must be planned.

    A request that comes before then joins that step. Planned at once, the step would be fixed for
    as long as the one before it runs. Only decode steps last alike, so only they are waited out.
    """

    def __init__(self) -> None:
        self.deadline = 0.0
        self._retired_at: float | None = None  # None unless the device has been busy since.

    def note_retired(
        self, retired: Plan, running: Plan, *, planned_at: float, waited_from: float, now: float
    ) -> None:
        """The host planned and launched `running`, and then waited for `retired` until `now`."""
        self.deadline = now
        is_steady = retired.kind == running.kind == "decode" and (
            len(running.slots) >= len(retired.slots)
        )
        if is_steady and self._retired_at is not None and now - waited_from >= _MIN_WAIT_SECONDS:
            spare_seconds = (planned_at - self._retired_at) + (now - waited_from)
            self.deadline += spare_seconds - _MARGIN_SECONDS
        self._retired_at = now

    def note_drained(self) -> None:
        self.deadline = 0.0
        self._retired_at = None
