"""Sleep and wake: giving the device's memory back, and taking it again."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial

import torch

from appliance.engine.engine import Engine
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import Memory, ReleaseMemory, ResumeMemory
from appliance.weight_sync.loop_calls import LoopCalls

log = logging.getLogger(__name__)
_ALL_MEMORY: frozenset[Memory] = frozenset(["weights", "kv_cache"])
_DRAIN_SECONDS = 5  # Requests that run for longer are preempted, and go on after the sleep.


class SleepController:
    """Releases and resumes memory on all ranks, for a trainer or for another model.

    The engine runs no step while any is released. The methods block, and so run in threads.
    """

    def __init__(
        self,
        engine: Engine,
        loop: LoopCalls,
        weights_lock: AbstractContextManager[object],
        has_open_update: Callable[[], bool],
    ) -> None:
        """`weights_lock` keeps weight updates out while memory moves."""
        self.is_asleep = False  # For another model. Requests and trainers then wait for a wake.
        self.num_commands = 0  # Of trainers, which need the engine awake.
        self._engine = engine
        self._loop = loop
        self._weights_lock = weights_lock
        self._has_open_update = has_open_update
        self._changed = threading.Condition()

    @property
    def is_locked(self) -> bool:
        """Whether a trainer is at work, so that no other model can have any of the memory."""
        if self.is_asleep:
            return False
        engine = self._engine
        return bool(
            self.num_commands
            or engine.scheduler.gate.is_paused
            or engine.memory.released
            or self._has_open_update()
        )

    @contextmanager
    def awake(self, seconds: float) -> Iterator[None]:
        """Waits until the engine is awake, and keeps it so for a trainer's command."""
        with self._changed:
            self.num_commands += 1
            is_awake = self._changed.wait_for(lambda: not self.is_asleep, seconds)
        try:
            if not is_awake:
                raise RefusedError("the model sleeps, and has not got room to wake", "late")
            yield
        finally:
            with self._changed:
                self.num_commands -= 1

    def release(self, tags: frozenset[Memory]) -> int:
        """Returns the bytes that all ranks have freed."""
        memory = self._engine.memory
        with self._weights_lock:
            self._loop.call(partial(self._stop_steps, tags))
            num_bytes = 0
            try:
                for tag in sorted(tags - memory.released):
                    num_bytes += memory.release(tag, self._version())
                    num_bytes += sum(self._engine.workers.call_all(ReleaseMemory(frozenset([tag]))))
            finally:
                self._loop.call(self._start_steps)
            return num_bytes

    def resume(self, tags: frozenset[Memory]) -> None:
        with self._weights_lock:
            self._resume(tags)
            self._loop.call(self._start_steps)

    def sleep(self) -> None:
        """Lets running requests finish for a while, and frees the device. Not if it is locked."""
        if not self._begin_sleep():
            return
        scheduler = self._engine.scheduler
        self._loop.call(partial(scheduler.gate.hold, "sleep"))
        with suppress(TimeoutError):
            self._loop.call(lambda: None, lambda: scheduler.is_drained, _DRAIN_SECONDS)
        self._loop.call(partial(self._stop_steps, _ALL_MEMORY))
        self._loop.call(self._engine.pools.empty)
        try:
            self.release(_ALL_MEMORY)
        except Exception:  # The host has no room for the weights, most likely.
            self.wake(self._engine.pools.num_bytes)
            raise

    def wake(self, pool_bytes: int) -> None:
        """Takes the device's memory again, with pools of this size. It may raise, and sleep on."""
        with self._weights_lock:
            self._resume(_ALL_MEMORY)
            self._loop.call(partial(self._allocate_pools, pool_bytes))
        with self._changed:
            self.is_asleep = False
            self._changed.notify_all()
        self._loop.call(self._start_steps)

    def resize(self, pool_bytes: int) -> None:
        """Empties the prefix cache, and has running requests computed again. Not if locked."""
        if self._begin_sleep():
            self._loop.call(partial(self._stop_steps, _ALL_MEMORY))
            self.wake(pool_bytes)

    def save_weights(self) -> None:
        """Copies rank 0's weights to host memory beside the steps, to make the next sleep quick."""
        with self._weights_lock:
            if not self._engine.memory.released:
                self._engine.memory.save_weights(self._version())

    def _version(self) -> str | None:
        """What the weights on the device are known by. Moves of experts leave no such mark."""
        return None if self._engine.expert_balancer else self._engine.registry.active.id

    def _begin_sleep(self) -> bool:
        with self._changed:
            if self.is_asleep or self.is_locked:
                return False
            self.is_asleep = True
            return True

    def _resume(self, tags: frozenset[Memory]) -> None:
        memory = self._engine.memory
        for tag in sorted(tags & memory.released, reverse=True):
            self._engine.workers.call_all(ResumeMemory(frozenset([tag])))
            memory.resume(tag)

    def _allocate_pools(self, num_bytes: int) -> None:
        pools = self._engine.pools
        try:
            pools.resize(num_bytes)
        except torch.OutOfMemoryError:
            log.warning("Another program has taken GPU memory, so the KV pool is at its smallest")
            pools.resize(pools.needs.min_pools)

    def _stop_steps(self, tags: frozenset[Memory]) -> None:
        scheduler = self._engine.scheduler
        if "kv_cache" in tags and scheduler.kv.has_lent_pages:
            raise RefusedError("an update is staged in the KV pool: end it first", "conflict")
        scheduler.gate.sleep()
        self._engine.runner.free_graphs()

    def _start_steps(self) -> None:
        gate = self._engine.scheduler.gate
        if gate.is_asleep and not (self.is_asleep or self._engine.memory.released):
            self._engine.runner.recapture_graphs()
            gate.wake()
