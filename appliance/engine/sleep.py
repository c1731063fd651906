"""Sleep and wake: giving the device's memory back, and taking it again."""

from contextlib import AbstractContextManager

from appliance.engine.engine import Engine
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import Memory, ReleaseMemory, ResumeMemory
from appliance.weight_sync.loop_calls import LoopCalls


class SleepController:
    """Releases and resumes memory on all ranks. The engine sleeps while any is released.

    Its methods block, and so run in a command's thread.
    """

    def __init__(
        self, engine: Engine, loop: LoopCalls, weights_lock: AbstractContextManager[object]
    ) -> None:
        """`weights_lock` keeps weight updates out while memory moves."""
        self._engine = engine
        self._loop = loop
        self._weights_lock = weights_lock

    def release(self, tags: frozenset[Memory]) -> int:
        """Returns the bytes that all ranks have freed."""
        memory = self._engine.memory
        with self._weights_lock:
            self._loop.call(lambda: self._fall_asleep(tags))
            num_bytes = 0
            try:
                for tag in sorted(tags - memory.released):
                    num_bytes += memory.release(tag)
                    num_bytes += sum(self._engine.workers.call_all(ReleaseMemory(frozenset([tag]))))
            finally:
                self._loop.call(self._wake_if_resumed)
            return num_bytes

    def resume(self, tags: frozenset[Memory]) -> None:
        memory = self._engine.memory
        with self._weights_lock:
            for tag in sorted(tags & memory.released, reverse=True):
                self._engine.workers.call_all(ResumeMemory(frozenset([tag])))
                memory.resume(tag)
            self._loop.call(self._wake_if_resumed)

    def _fall_asleep(self, tags: frozenset[Memory]) -> None:
        scheduler = self._engine.scheduler
        if "kv_cache" in tags and scheduler.kv.has_lent_pages:
            raise RefusedError("an update is staged in the KV pool: end it first", "conflict")
        scheduler.gate.sleep()
        self._engine.runner.free_graphs()

    def _wake_if_resumed(self) -> None:
        gate = self._engine.scheduler.gate
        if gate.is_asleep and not self._engine.memory.released:
            self._engine.runner.recapture_graphs()
            gate.wake()
