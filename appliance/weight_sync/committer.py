"""Commits a transaction: its tensors replace the weights between two steps."""

import logging
import time
from collections.abc import Callable
from functools import partial

from appliance.kernels.download import Fence
from appliance.protocol.commands import Command, RefusedError
from appliance.protocol.weights import Continue, Pending, Restore, RunningPolicy, Version
from appliance.weight_sync.loop_calls import LoopCalls
from appliance.weight_sync.receiver import WeightReceiver
from appliance.weight_sync.staging import StagedTensor
from appliance.weight_sync.target import UpdateTarget
from appliance.weight_sync.transaction import WITHDRAWN, Transaction

log = logging.getLogger(__name__)
_CANNOT_FINISH = (
    "running requests cannot finish while generation is paused or memory is released: "
    "abort them, or let them go on in place"
)


class WeightCommitter:
    """Makes a transaction's version, deals with the running requests, and swaps the weights.

    Its caller holds the updater's lock, so there is one commit at a time.
    """

    def __init__(
        self,
        target: UpdateTarget,
        loop: LoopCalls,
        receiver: WeightReceiver,
        *,
        pause: Callable[[], None],
        timeout_seconds: float,
    ) -> None:
        """`pause` is called after a commit that is to leave generation paused."""
        self._target = target
        self._registry = target.registry
        self._gate = target.scheduler.gate
        self._loop = loop
        self._receiver = receiver
        self._pause = pause
        self._timeout_seconds = timeout_seconds

    def commit(self, transaction: Transaction, command: Command) -> Version:
        """Returns the new active version. Whether it succeeds or not, the stagings are released."""
        staged = transaction.staged()
        policy = self._running_policy(transaction, has_tensors=bool(staged))
        transaction.pending = Pending(transaction.label, "waiting")
        try:
            version = self._prepare_version(transaction, staged, command)
            if policy == "wait":
                self.hold_new_requests()
            swap = partial(self._swap_weights, transaction, version, staged, policy)
            self._loop.call(swap, partial(self._is_due, transaction, policy), self._timeout_seconds)
            # Before the hold is released, so that no request starts in between.
            wants_pause = any(call.action.then_pause for call in transaction.calls)
            if wants_pause and not isinstance(command.action, Continue):
                self._pause()
        except Exception as error:
            self._target.metrics.failures.inc()
            if isinstance(error, TimeoutError):
                raise RefusedError(
                    f"requests were still running after {self._timeout_seconds:g} s: "
                    "abort them, or let them go on in place",
                    "late",
                ) from None
            raise
        finally:
            self._receiver.release(transaction.stagings)
            if "wait" in (policy, transaction.running_policy):  # The caller may have held them.
                self._loop.call(partial(self._gate.release, "update"))
        log.info("Serving the weight version %r, from %s", version.label, version.source)
        self._registry.prune_snapshots()
        return version

    def hold_new_requests(self) -> None:
        """Keeps new requests waiting until a commit with the policy "wait" has ended."""
        self._loop.call(partial(self._gate.hold, "update"))

    def _running_policy(self, transaction: Transaction, *, has_tensors: bool) -> RunningPolicy:
        default: RunningPolicy = "in_place" if self._gate.is_stopped else "wait"
        policy = transaction.running_policy or default
        if not has_tensors and policy != "abort":  # A new label alone disturbs no request.
            return "in_place"
        return policy

    def _prepare_version(
        self, transaction: Transaction, staged: dict[str, StagedTensor], command: Command
    ) -> Version:
        """Does all that is slow or may be refused, while the engine still serves."""
        registry = self._registry
        self._target.require_weights()
        if command.has_stale_weights and len(staged) < len(registry.weights.global_tensors):
            raise RefusedError("it lacks the newest weights: send a whole update", "conflict")
        last_source = transaction.calls[-1].action.source
        if isinstance(last_source, Restore):
            registry.tensor_checksums({})  # Its first call must come before the weights change.
            version = last_source.version
        else:
            version = registry.new_version(
                staged,
                label=transaction.label,
                source=transaction.source,
                file_sets=transaction.file_sets,
                nonce=command.nonce,
            )
        registry.files.keep_latest()
        return version

    def _is_due(self, transaction: Transaction, policy: RunningPolicy) -> bool:
        """Runs on the engine's loop. Once the steps stop, waiting longer cannot help."""
        if transaction.is_withdrawn:
            return True
        return policy != "wait" or self._target.scheduler.is_drained or self._gate.is_stopped

    def _swap_weights(
        self,
        transaction: Transaction,
        version: Version,
        staged: dict[str, StagedTensor],
        policy: RunningPolicy,
    ) -> None:
        """Runs on the engine's loop, with no step in flight."""
        transaction.pending = None
        if transaction.is_withdrawn:
            raise RefusedError(f"{WITHDRAWN}, and the weights are as before")
        if policy == "wait" and not self._target.scheduler.is_drained:
            raise RefusedError(_CANNOT_FINISH, "conflict")
        self._registry.files.replace_latest(version)  # First: it is all that can fail.
        started_at = time.monotonic()
        self._registry.commit(version, staged, transaction.stagings)
        Fence(self._target.kv_pool.device).wait()
        self._gate.change_weights(policy, is_same=not staged)
        self._target.metrics.committed(time.monotonic() - started_at)
