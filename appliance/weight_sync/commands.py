"""Applies trainers' commands about weights: updates, groups, versions and reads."""

import threading
from typing import assert_never

from appliance.distributed.worker_links import answers
from appliance.protocol import weights as orders
from appliance.protocol.commands import Command, RefusedError
from appliance.weight_sync.checksum import checksum
from appliance.weight_sync.groups import Group
from appliance.weight_sync.loop_calls import LoopCalls
from appliance.weight_sync.updater import Updates, UpdateTarget

_MAX_GROUPS = 64
_MAX_READ = 1 << 22  # Values in a reply.

_UpdateAction = (
    orders.UpdateWeights
    | orders.FailUpdate
    | orders.BeginUpdate
    | orders.EndUpdate
    | orders.Pause
    | orders.Continue
)
WeightAction = (
    _UpdateAction
    | orders.JoinGroup
    | orders.LeaveGroup
    | orders.ListGroups
    | orders.ListVersions
    | orders.ForgetVersions
    | orders.ReadWeight
    | orders.CheckWeights
)


class WeightSync:
    """The entry to this package. Its commands block, and each comes in a thread of its own."""

    def __init__(self, target: UpdateTarget, loop: LoopCalls, seconds: float) -> None:
        self._registry = target.registry
        self._memory = target.memory
        self._workers = target.registry.whole.workers
        self._device = target.kv_pool.device
        self._groups: dict[str, Group] = {}
        self._groups_lock = threading.Lock()
        self._updates = Updates(target, loop, self._groups, seconds)
        self._remembered: str | None = None
        self.lock = self._updates.lock  # No update commits while another thread holds it.

    @property
    def staged_label(self) -> str | None:
        return self._updates.staged_label

    def apply(self, action: WeightAction, command: Command) -> object:
        if isinstance(action, _UpdateAction):
            return self._apply_update(action, command)
        match action:
            case orders.JoinGroup():
                self._join(action)
            case orders.LeaveGroup(name):
                if group := self._groups.pop(name, None):
                    group.close()
                    self._workers.ask(action)
                    self._updates.group_left(group)
            case orders.ListGroups():
                return {name: group.state for name, group in self._groups.copy().items()}
            case orders.ListVersions(with_checksum):
                registry = self._registry
                if with_checksum and not registry.active.checksum and not self._memory.released:
                    self._checksum()
                return [registry.first, *registry.files.versions()]
            case orders.ForgetVersions(ids):
                self._registry.files.forget(ids)
            case orders.ReadWeight(name, rows):
                return self._read(name, rows)
            case orders.CheckWeights(kind):
                return self._check(kind)
            case _:
                assert_never(action)
        return None

    def _apply_update(self, action: _UpdateAction, command: Command) -> object:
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

    def _read(self, name: str, rows: int) -> object:
        table, weights = self._registry.shapes, self._registry.weights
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
            return self._registry.whole.value(name, self._updates.staged, rows).tolist()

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
            return checksum(self._registry.sums(self._updates.staged))

    def _need_weights(self) -> None:
        if "weights" in self._memory.released:
            raise RefusedError("the weights' memory is released: resume it first", "conflict")
