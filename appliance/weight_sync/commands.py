"""Applies trainers' commands about weights: updates, groups, versions and reads."""

import threading
from typing import assert_never

from appliance.distributed.worker_links import wait_for_all
from appliance.protocol import weights as actions
from appliance.protocol.commands import Command, RefusedError
from appliance.weight_sync.checksum import model_checksum
from appliance.weight_sync.loop_calls import LoopCalls
from appliance.weight_sync.quantization import dequantize
from appliance.weight_sync.target import UpdateTarget
from appliance.weight_sync.trainer_group import TrainerGroup
from appliance.weight_sync.updater import WeightUpdater

_MAX_GROUPS = 64
_MAX_VALUES_IN_REPLY = 1 << 22

_UpdateAction = (
    actions.UpdateWeights
    | actions.FailUpdate
    | actions.WithdrawUpdate
    | actions.BeginUpdate
    | actions.EndUpdate
    | actions.Pause
    | actions.Continue
)
WeightAction = (
    _UpdateAction
    | actions.JoinGroup
    | actions.LeaveGroup
    | actions.ListGroups
    | actions.ListVersions
    | actions.ForgetVersions
    | actions.ReadWeight
    | actions.CheckWeights
)


class WeightSync:
    """The entry to this package. Its commands block, and each comes in a thread of its own."""

    def __init__(self, target: UpdateTarget, loop: LoopCalls, timeout_seconds: float) -> None:
        self._target = target
        self._registry = target.registry
        self._workers = target.registry.global_weights.workers
        self._device = target.kv_pool.device
        # Other threads add and remove groups, so whoever iterates takes a copy.
        self._groups: dict[str, TrainerGroup] = {}
        self._join_lock = threading.Lock()  # Two joins must not take the same name.
        self._updater = WeightUpdater(target, loop, self._groups, timeout_seconds)
        self._snapshot_checksum: str | None = None  # From the last check with "snapshot".
        self.lock = self._updater.lock  # No update commits while another thread holds it.

    @property
    def staged_label(self) -> str | None:
        return self._updater.staged_label

    @property
    def pending(self) -> actions.Pending | None:
        return self._updater.pending

    @property
    def is_updating(self) -> bool:
        """Whether a trainer has begun a transaction that has not ended."""
        return self._updater.is_in_transaction

    def apply(self, action: WeightAction, command: Command) -> object:
        """Carries out one command, and returns the value for its acknowledgement."""
        if isinstance(action, _UpdateAction):
            return self._apply_update(action, command)
        match action:
            case actions.JoinGroup():
                self._join_group(action)
            case actions.LeaveGroup():
                self._leave_group(action)
            case actions.ListGroups():
                return {name: group.state for name, group in self._groups.copy().items()}
            case actions.ListVersions():
                return self._list_versions(with_checksum=action.with_checksum)
            case actions.ForgetVersions(ids):
                self._registry.files.forget(ids)
            case actions.ReadWeight(name, num_rows):
                return self._read_weight(name, num_rows)
            case actions.CheckWeights(kind):
                return self._check_weights(kind)
            case _:
                assert_never(action)
        return None

    def _apply_update(self, action: _UpdateAction, command: Command) -> object:
        updater = self._updater
        match action:
            case actions.UpdateWeights():
                return updater.update(action, command)
            case actions.FailUpdate(reason, is_restore):
                updater.fail(reason, is_restore=is_restore)
            case actions.WithdrawUpdate(label):
                updater.withdraw(label)
            case actions.BeginUpdate():
                updater.begin()
            case actions.EndUpdate():
                return updater.end(command)
            case actions.Pause(mode):
                updater.pause(mode)
            case actions.Continue():
                return updater.resume(command)
            case _:
                assert_never(action)
        return None

    def _join_group(self, action: actions.JoinGroup) -> None:
        if action.backend == "nccl" and self._device.type != "cuda":
            raise RefusedError("the backend nccl needs a GPU: use gloo")
        group = self._add_group(action)
        worker_joins = self._workers.submit_all(action)  # The trainer waits for all ranks at once.
        try:
            group.join()
            wait_for_all(worker_joins)
        except RefusedError as error:
            self._workers.call_all(actions.LeaveGroup(action.name))
            if group.state.status == "ready":
                group.fail(f"another rank could not join: {error}")
            raise

    def _add_group(self, action: actions.JoinGroup) -> TrainerGroup:
        """Makes a group that has not joined yet. It may take the name of one that has failed."""
        with self._join_lock:
            groups = self._groups.copy().values()
            live_names = [group.name for group in groups if group.state.status != "failed"]
            if action.name in live_names:
                message = f"the group {action.name!r} exists: destroy it first"
                raise RefusedError(message, "conflict")
            if len(live_names) >= _MAX_GROUPS:
                raise RefusedError(f"there are {_MAX_GROUPS} groups: destroy one", "conflict")
            group = TrainerGroup(action, self._device, on_failure=self._updater.on_group_failed)
            self._groups[action.name] = group
            return group

    def _leave_group(self, action: actions.LeaveGroup) -> None:
        if group := self._groups.pop(action.name, None):
            group.close()
            self._workers.call_all(action)
            self._updater.on_group_left(group)

    def _list_versions(self, *, with_checksum: bool) -> list[actions.Version]:
        registry = self._registry
        if with_checksum and not registry.active.checksum and not self._target.memory.released:
            self._checksum()  # The registry fills in the checksum of dummy weights on first use.
        return [registry.first, *registry.files.versions()]

    def _read_weight(self, name: str, num_rows: int) -> object:
        """A tensor's first rows as lists, as they would be after the open transaction's commit.

        A matrix that was quantized here gives the values that its codes stand for.
        """
        weights = self._registry.weights
        name = weights.table_name(name) or name
        name = weights.tied_names.get(name, name)
        tensor = weights.global_tensors.get(name)
        if tensor is None:
            raise RefusedError(f"the model has no tensor named {name[:200]!r}")
        scales_name = weights.scales_names.get(name)
        if not (tensor.is_floating_point() or scales_name):
            raise RefusedError(f"{name} is quantized, and cannot be read")
        values_per_row = tensor.numel() // len(tensor)
        if min(num_rows, len(tensor)) * values_per_row > _MAX_VALUES_IN_REPLY:
            raise RefusedError(
                f"that is more than {_MAX_VALUES_IN_REPLY:,} values: lower truncate_size"
            )
        with self._updater.lock:
            self._target.require_weights()
            staged = self._updater.staged
            read = self._registry.global_weights.read
            rows = read(name, staged, num_rows)
            if scales_name:
                rows = dequantize(rows, read(scales_name, staged, num_rows))
        return rows.tolist()

    def _check_weights(self, kind: str) -> str:
        checksum = self._checksum()
        if kind == "snapshot":
            self._snapshot_checksum = checksum
        if kind == "compare" and checksum != self._snapshot_checksum:
            raise RefusedError("the weights differ from the last snapshot, or none was taken")
        return checksum

    def _checksum(self) -> str:
        """The weights' checksum, as it would be after the open transaction's commit."""
        with self._updater.lock:
            self._target.require_weights()
            return model_checksum(self._registry.tensor_checksums(self._updater.staged))
