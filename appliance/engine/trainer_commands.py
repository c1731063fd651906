"""The commands of trainers. They may block, so each runs in a thread of its own."""

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch

from appliance.config.errors import first_line
from appliance.engine.engine import Engine
from appliance.engine.sleep import SleepController
from appliance.protocol.commands import Ack, Command, RefusedError
from appliance.protocol.weights import (
    FailUpdate,
    ForgetVersions,
    Hold,
    LeaveGroup,
    ListGroups,
    ListVersions,
    Ping,
    ReleaseMemory,
    ResumeMemory,
    State,
    TrainerAction,
    WithdrawUpdate,
)
from appliance.weight_sync.commands import WeightSync
from appliance.weight_sync.loop_calls import LoopCalls
from appliance.weight_sync.target import UpdateTarget

log = logging.getLogger(__name__)
_NEEDS_NO_DEVICE = (
    Ping
    | Hold
    | FailUpdate
    | WithdrawUpdate
    | ListGroups
    | LeaveGroup
    | ListVersions
    | ForgetVersions
)


class TrainerCommands:
    """Runs each command beside the steps, and passes it to weight sync, to sleep or to the gate."""

    def __init__(self, engine: Engine, loop: LoopCalls, timeout_seconds: float) -> None:
        self._engine = engine
        self._loop = loop
        self._timeout_seconds = timeout_seconds
        self._device = engine.runner.kv_pool.device
        self._stream: torch.cuda.Stream | None = None
        self._weight_sync = WeightSync(update_target(engine), loop, timeout_seconds)
        self.sleep = SleepController(
            engine, loop, self._weight_sync.lock, lambda: self._weight_sync.is_updating
        )
        self._hold_timer: threading.Timer | None = None

    def state(self) -> State:
        """All that these commands have changed, for the frontends."""
        registry = self._engine.registry
        gate = self._engine.scheduler.gate
        return State(
            weight_version=registry.active.label,
            version_id=registry.active.id,
            staged_version=self._weight_sync.staged_label,
            pending=self._weight_sync.pending,
            warning=registry.warning,
            paused=gate.is_paused,
            released=frozenset() if self.sleep.is_asleep else self._engine.memory.released,
            is_asleep=self.sleep.is_asleep,
            changed_at=registry.changed_at,
            aborted_before=gate.aborted_before,
        )

    def start(
        self, command: Command, action: TrainerAction, reply: Callable[[Ack], object]
    ) -> None:
        threading.Thread(target=self._run, args=[command, action, reply], daemon=True).start()

    def _run(self, command: Command, action: TrainerAction, reply: Callable[[Ack], object]) -> None:
        try:
            if self._device.type == "cuda":  # Its copies run beside the steps, and not among them.
                torch.cuda.set_device(self._device)
                self._stream = self._stream or torch.cuda.Stream()
            needs_device = not isinstance(action, _NEEDS_NO_DEVICE)
            with (
                self.sleep.awake(self._timeout_seconds) if needs_device else nullcontext(),
                torch.cuda.stream(self._stream) if self._stream else nullcontext(),
            ):
                ack = Ack(command.id, self._apply(action, command))
        except RefusedError as error:
            ack = Ack(command.id, refusal=(str(error), error.kind))
        except Exception as error:  # Out of memory or disk, most likely. Serving goes on.
            log.exception("%s failed", type(action).__name__)
            ack = Ack(command.id, refusal=(first_line(error)[:300], "bad"))
        # A report follows each call, so all frontends learn of the new state before the caller.
        self._loop.post(lambda: None)
        self._loop.call(partial(reply, ack))

    def _apply(self, action: TrainerAction, command: Command) -> object:
        match action:
            case Ping():
                pass
            case Hold(True):
                self._hold_requests()
            case Hold():
                self._release_requests()
            case ReleaseMemory(tags):
                return self.sleep.release(tags)
            case ResumeMemory(tags):
                self.sleep.resume(tags)
            case _:
                return self._weight_sync.apply(action, command)
        return None

    def _hold_requests(self) -> None:
        """Keeps new requests out of the queue, until the caller releases them or times out."""
        if self._hold_timer:
            self._hold_timer.cancel()
        self._loop.call(partial(self._engine.scheduler.gate.hold, "caller"))
        self._hold_timer = threading.Timer(self._timeout_seconds, self._release_requests)
        self._hold_timer.daemon = True
        self._hold_timer.start()

    def _release_requests(self) -> None:
        if self._hold_timer:
            self._hold_timer.cancel()
        self._loop.call(partial(self._engine.scheduler.gate.release, "caller"))


def update_target(engine: Engine) -> UpdateTarget:
    """The parts of an engine that weight sync works on."""
    return UpdateTarget(
        registry=engine.registry,
        scheduler=engine.scheduler,
        kv_pool=engine.runner.kv_pool,
        memory=engine.memory,
        max_request_tokens=engine.info.max_request_tokens,
        metrics=engine.metrics.weights,
    )
