"""Holding, pausing and sleeping: the ways in which control commands stop the scheduler."""

from collections.abc import Callable

from appliance.protocol.weights import PauseMode, RunningPolicy
from appliance.scheduler.adapters import AdapterSlots
from appliance.scheduler.outputs import OutputProcessor
from appliance.scheduler.sequence_table import SequenceTable


class PauseGate:
    """Decides whether new requests join the queue, and whether steps run at all.

    A hold keeps new requests out of the queue. A pause and a sleep also stop the steps. Every
    method runs on the engine's loop, with no step in flight.
    """

    def __init__(
        self,
        sequences: SequenceTable,
        outputs: OutputProcessor,
        adapters: AdapterSlots,
        clock: Callable[[], float],
    ) -> None:
        self.is_paused = False
        self.is_asleep = False
        # An abort must also reach the requests that a frontend has yet to send. So frontends
        # learn of it as a time, and end those that arrived earlier.
        self.aborted_before = 0.0
        self._sequences = sequences
        self._outputs = outputs
        self._adapters = adapters
        self._clock = clock
        self._held_since: dict[str, float] = {}  # By the reason for each hold.

    @property
    def is_holding(self) -> bool:
        return bool(self._held_since)

    @property
    def is_stopped(self) -> bool:
        return self.is_paused or self.is_asleep

    def hold(self, reason: str) -> None:
        self._held_since.setdefault(reason, self._clock())

    def release(self, reason: str) -> None:
        """Ends one hold. The held requests are queued when the last has ended."""
        self._held_since.pop(reason, None)
        if not self._held_since:
            self._sequences.release_held()

    def pause(self, mode: PauseMode) -> None:
        """Stops the steps. Running requests are aborted, preempted, or left in place."""
        self.is_paused = True
        self.hold("pause")
        if mode == "abort":
            self._abort_unheld(before=self._clock())
        elif mode == "retract":
            self._sequences.preempt_all()

    def resume(self) -> None:
        self.is_paused = False
        self.release("pause")

    def sleep(self) -> None:
        """Gives up all that is on the device, so that its memory can be released."""
        self.is_asleep = True
        self.hold("sleep")
        self._sequences.preempt_all()
        self._sequences.flush_prefixes(lambda identity: True)
        self._adapters.clear()

    def wake(self) -> None:
        self.is_asleep = False
        self.release("sleep")

    def change_weights(self, running: RunningPolicy, *, is_same: bool) -> None:
        """Deals with the running requests and the prefix cache when an update commits."""
        if running == "abort":
            # Requests that came during a hold are waiting for the new weights.
            self._abort_unheld(before=min(self._held_since.values(), default=self._clock()))
        elif running == "recompute":
            self._sequences.preempt_all()
        if not is_same:
            self._sequences.flush_prefixes(lambda identity: True)

    def _abort_unheld(self, before: float) -> None:
        self.aborted_before = max(self.aborted_before, before)
        held_requests = {sequence.request.id for sequence in self._sequences.held}
        unfinished = self._sequences.unfinished.values()
        self._outputs.abort_all(s.id for s in unfinished if s.request.id not in held_requests)
