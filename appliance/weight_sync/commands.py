"""Carries out trainers' commands, each in a thread of its own."""

import logging
import threading
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import assert_never

import torch

from appliance.config.errors import first_line
from appliance.distributed.worker_links import answers
from appliance.engine.calls import LoopCalls
from appliance.engine.loop import Engine
from appliance.engine.pause_gate import PauseGate
from appliance.protocol import weights as orders
from appliance.protocol.commands import Ack, Command, RefusedError
from appliance.protocol.weights import Memory, State, TrainerAction
from appliance.weight_sync.checksum import checksum
from appliance.weight_sync.groups import Group
from appliance.weight_sync.updater import Updates

log = logging.getLogger(__name__)
_MAX_GROUPS = 64
_MAX_READ = 1 << 22  # Values in a reply.


class Trainers:
    def __init__(self, engine: Engine, loop: LoopCalls, seconds: float) -> None:
        self._engine = engine
        self._workers = engine.registry.whole.workers
        self._loop = loop
        self._seconds = seconds
        self._device = engine.runner.kv.device
        self._stream: torch.cuda.Stream | None = None
        self._groups: dict[str, Group] = {}
        self._groups_lock = threading.Lock()
        self._gate = PauseGate(engine.scheduler)
        self._updates = Updates(engine, loop, self._gate, self._groups, seconds)
        self._hold: threading.Timer | None = None
        self._remembered: str | None = None

    def state(self) -> State:
        engine, active = self._engine, self._engine.registry.active
        return State(
            active.label,
            active.id,
            self._updates.staged_label,
            engine.registry.warning,
            engine.scheduler.is_paused,
            frozenset(engine.released),
            engine.registry.changed_at,
            self._gate.aborted_before,
        )

    def start(
        self, command: Command, action: TrainerAction, reply: Callable[[Ack], object]
    ) -> None:
        def work() -> None:
            try:
                if self._device.type == "cuda":  # Beside the steps, and not among them.
                    torch.cuda.set_device(self._device)
                    self._stream = self._stream or torch.cuda.Stream()
                with torch.cuda.stream(self._stream) if self._stream else nullcontext():
                    ack = Ack(command.id, self._apply(action, command))
            except RefusedError as error:
                ack = Ack(command.id, refusal=(str(error), error.kind))
            except Exception as error:  # Out of memory or disk, most likely. Serving goes on.
                log.exception("%s failed", type(action).__name__)
                ack = Ack(command.id, refusal=(first_line(error)[:300], "bad"))
            self._loop.post(lambda: None)  # All learn of the new state before the caller does.
            self._loop.call(partial(reply, ack))

        threading.Thread(target=work, daemon=True).start()

    def _apply(self, action: TrainerAction, command: Command) -> object:
        updates = self._updates
        match action:
            case orders.UpdateWeights():
                return updates.update(action, command)
            case orders.FailUpdate(reason):
                updates.fail(reason)
            case orders.BeginUpdate():
                updates.begin()
            case orders.EndUpdate():
                return updates.leave("begin", command)
            case orders.Pause(mode):
                updates.pause(mode)
            case orders.Continue():
                return updates.leave("pause", command)
            case orders.Hold(is_on):
                self._set_hold(is_on)
            case orders.Ping():
                pass
            case orders.ReleaseMemory(tags):
                return self._release(tags)
            case orders.ResumeMemory(tags):
                self._resume(tags)
            case orders.JoinGroup():
                self._join(action)
            case orders.LeaveGroup(name):
                if group := self._groups.pop(name, None):
                    group.close()
                    self._workers.ask(action)
                    updates.group_left(group)
            case orders.ListGroups():
                return {name: group.state for name, group in self._groups.copy().items()}
            case orders.ListVersions(with_checksum):
                registry = self._engine.registry
                if with_checksum and not registry.active.checksum and not self._engine.released:
                    self._checksum()
                return [registry.first, *registry.files.versions()]
            case orders.ForgetVersions(ids):
                self._engine.registry.files.forget(ids)
            case orders.ReadWeight(name, rows):
                return self._read(name, rows)
            case orders.CheckWeights(kind):
                return self._check(kind)
            case _:
                assert_never(action)
        return None

    def _join(self, order: orders.JoinGroup) -> None:
        if order.backend == "nccl" and self._device.type != "cuda":
            raise RefusedError("the backend nccl needs a GPU: use gloo")
        with self._groups_lock:
            live = [name for name, g in self._groups.copy().items() if g.state.status != "failed"]
            if order.name in live:
                raise RefusedError(f"the group {order.name!r} exists: destroy it first", "conflict")
            if len(live) >= _MAX_GROUPS:
                raise RefusedError(f"there are {_MAX_GROUPS} groups: destroy one", "conflict")
            group = self._groups[order.name] = Group(
                order, self._device, self._updates.group_failed
            )
        others = self._workers.start_all(order)
        try:
            group.join()
            answers(others)
        except RefusedError as error:
            self._workers.ask(orders.LeaveGroup(order.name))
            if group.state.status == "ready":
                group.fail(f"another rank could not join: {error}")
            raise

    def _set_hold(self, is_on: bool) -> None:
        if self._hold:
            self._hold.cancel()
        self._loop.call(partial(self._gate.hold if is_on else self._gate.release, "caller"))
        if is_on:
            self._hold = threading.Timer(self._seconds, self._set_hold, [False])
            self._hold.daemon = True
            self._hold.start()

    def _release(self, tags: frozenset[Memory]) -> int:
        engine = self._engine

        def stop() -> None:
            if "kv_cache" in tags and engine.scheduler.lent_pages:
                raise RefusedError("an update is staged in the KV pool: end it first", "conflict")
            self._gate.hold("sleep")
            engine.scheduler.sleep()
            engine.runner.forget_graphs()

        with self._updates.lock:
            self._loop.call(stop)
            size = 0
            try:
                for tag in sorted(tags - engine.released):
                    size += engine.memories[tag].release()
                    engine.released |= {tag}
                    size += sum(self._workers.ask(orders.ReleaseMemory(frozenset([tag]))))
            finally:
                self._wake_if_whole()
            return size

    def _resume(self, tags: frozenset[Memory]) -> None:
        engine = self._engine
        with self._updates.lock:
            for tag in sorted(tags & engine.released, reverse=True):
                self._workers.ask(orders.ResumeMemory(frozenset([tag])))
                engine.memories[tag].resume()
                engine.released -= {tag}
            self._wake_if_whole()

    def _wake_if_whole(self) -> None:
        def wake() -> None:
            if self._engine.scheduler.is_asleep and not self._engine.released:
                self._engine.runner.record_graphs()
                self._engine.scheduler.wake()
                self._gate.release("sleep")

        self._loop.call(wake)

    def _read(self, name: str, rows: int) -> object:
        table, weights = self._engine.registry.shapes, self._engine.registry.weights
        name = weights.table_name(name) or name
        name = weights.tied_names.get(name, name)
        if name not in table:
            raise RefusedError(f"the model has no tensor named {name[:200]!r}")
        if not table[name].is_floating_point():
            raise RefusedError(f"{name} is quantized, and cannot be read")
        if min(rows, len(table[name])) * (table[name].numel() // len(table[name])) > _MAX_READ:
            raise RefusedError(f"that is more than {_MAX_READ:,} values: lower truncate_size")
        with self._updates.lock:
            self._need_weights()
            return self._engine.registry.whole.value(name, self._updates.staged, rows).tolist()

    def _check(self, kind: str) -> str:
        found = self._checksum()
        if kind == "snapshot":
            self._remembered = found
        if kind == "compare" and found != self._remembered:
            raise RefusedError("the weights differ from the last snapshot, or none was taken")
        return found

    def _checksum(self) -> str:
        with self._updates.lock:
            self._need_weights()
            return checksum(self._engine.registry.sums(self._updates.staged))

    def _need_weights(self) -> None:
        if "weights" in self._engine.released:
            raise RefusedError("the weights' memory is released: resume it first", "conflict")
