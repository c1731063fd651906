"""The transactions of weight updates: how they open, take calls, end, fail and time out.

An update is staged, checked, and committed between two steps, and only then reports success. With
no transaction open, a call is a transaction by itself.
"""

import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from appliance.config.errors import first_line
from appliance.protocol.commands import Command, RefusedError
from appliance.protocol.weights import (
    Broadcast,
    PauseMode,
    Payload,
    Pending,
    Restore,
    UpdateWeights,
    Version,
)
from appliance.weight_sync.committer import WeightCommitter
from appliance.weight_sync.loop_calls import LoopCalls
from appliance.weight_sync.receiver import WeightReceiver
from appliance.weight_sync.staging import StagedTensor
from appliance.weight_sync.target import UpdateTarget
from appliance.weight_sync.trainer_group import TrainerGroup
from appliance.weight_sync.transaction import WITHDRAWN, Scope, StagedCall, Transaction, Transport

log = logging.getLogger(__name__)
_TRAINER_FIRST = "a trainer has an update open"
# For a trainer that has destroyed its groups to end what it began. Its death would go unnoticed.
_GROUPLESS_TIMEOUT_SECONDS = 10


class WeightUpdater:
    """Keeps the one open transaction, and drops it if its trainer dies or falls silent.

    Each command has a thread. They receive tensors side by side, and take `lock` for all else.
    """

    def __init__(
        self,
        target: UpdateTarget,
        loop: LoopCalls,
        groups: Mapping[str, TrainerGroup],
        timeout_seconds: float,
    ) -> None:
        """`groups` is a live view, which other threads change."""
        self.lock = threading.RLock()  # A commit holds it, and may pause.
        self.staged_label: str | None = None  # For the engine's loop, which never takes the lock.
        self._target = target
        self._registry = target.registry
        self._gate = target.scheduler.gate
        self._loop = loop
        self._groups = groups
        self._timeout_seconds = timeout_seconds
        self._receiver = WeightReceiver(target, loop)
        self._committer = WeightCommitter(
            target,
            loop,
            self._receiver,
            pause=partial(self.pause, "in_place"),
            timeout_seconds=timeout_seconds,
        )
        self._timer: threading.Timer | None = None
        self._open: Transaction | None = None
        self._under_way: list[Transaction] = []  # Those that a command's thread is working on.
        # A transaction that its trainer did not end. The rest of its calls must fail too, and not
        # be committed one by one.
        self._dropped: Transaction | None = None
        if self._registry.open_transaction_file.exists():
            self._dropped = Transaction(transports={"unknown"}, error="the engine restarted")

    @property
    def is_in_transaction(self) -> bool:
        return self._open is not None

    @property
    def pending(self) -> Pending | None:
        """The oldest update that is not committed yet. It takes no lock."""
        transactions = *self._under_way, self._open
        return next((each.pending for each in transactions if each and each.is_pending()), None)

    @property
    def staged(self) -> dict[str, StagedTensor]:
        """The tensors of the open transaction. The caller holds `lock`."""
        return self._open.staged() if self._open else {}

    def update(self, action: UpdateWeights, command: Command) -> Version | None:
        """Stages one call's tensors. Returns the new version, or None if a transaction is open."""
        transport = self._transport(action)
        staging = self._receiver.new_staging(transport)
        replaced_id = self._replaced_version_id(action, command)
        with self.lock:
            if self._must_yield(replaced_id):
                raise RefusedError(_TRAINER_FIRST, "conflict")
            enclosing = self._enclosing_transaction(action, transport)
            transaction = enclosing or Transaction()
            transaction.begin_call(action, transport)
        with self._working_on(transaction):
            self._receive_call(transaction, StagedCall(action, staging), transport)
            with self.lock:
                if self._must_yield(replaced_id):  # A trainer may have come meanwhile.
                    self._receiver.release([staging])
                    raise RefusedError(_TRAINER_FIRST, "conflict")
                return None if enclosing else self._committer.commit(transaction, command)

    def withdraw(self, label: str | None) -> None:
        """Drops what is pending. A pause stays, and a trainer's further calls fail."""
        # With no lock, whose holder may be the update. On the loop, so that no swap is midway.
        has_withdrawn = self._loop.call(partial(self._mark_withdrawn, label))
        if (transaction := self._open) and transaction.is_pending(label):
            with self.lock:
                if transaction is self._open:
                    self._fail(transaction, WITHDRAWN)
                    self._forget_restores(transaction)
                    self._restart_timer(transaction)
                    return
        if not has_withdrawn:
            which = f"the version {label!r} is not" if label else "no version is"
            raise RefusedError(f"{which} pending", "conflict")

    def fail(self, reason: str, *, is_restore: bool = False) -> None:
        """Fails the open transaction, if there is one, for a call that never got to `update`."""
        if not self._open:  # Checked with no lock, which a lone update may hold until its deadline.
            return
        with self.lock:
            transaction = self._open
            if transaction and not transaction.error:
                if not is_restore:
                    transaction.transports.add("unknown")
                    transaction.has_only_restores = False
                self._fail(transaction, reason)
                self._restart_timer(transaction)

    def begin(self) -> None:
        with self.lock:
            if self._open and "begin" in self._open.scopes and not self._open.error:
                raise RefusedError("an update has begun already: end it first", "conflict")
            self._restart_timer(self._enter_scope("begin"))

    def end(self, command: Command) -> Version | None:
        """Ends what `begin` began, and commits unless generation is still paused."""
        with self.lock:
            transaction = self._transaction_of("begin")
            if not transaction:
                raise RefusedError("no update has begun", "conflict")
            must_commit = self._leave_scope(transaction, "begin")
            with self._working_on(transaction):
                return self._committer.commit(transaction, command) if must_commit else None

    def pause(self, mode: PauseMode) -> None:
        """Pauses generation, and opens a transaction. Its timer starts only with its first call."""
        # Before the lock, whose holder may be an update that waits for the running requests.
        self._loop.call(partial(self._gate.pause, mode))
        with self.lock:
            if not self._gate.is_paused:  # The lock's holder was a `resume`.
                self._loop.call(partial(self._gate.pause, mode))
            self._enter_scope("pause")

    def resume(self, command: Command) -> Version | None:
        """Commits what was staged during a pause. Generation goes on even if that fails."""
        with self.lock:
            has_resumed = False
            try:
                transaction = self._transaction_of("pause")
                if not (transaction and self._leave_scope(transaction, "pause")):
                    return None
                with self._working_on(transaction):
                    if transaction.running_policy == "wait":
                        # The paused requests must run to finish, while the new ones go on waiting.
                        self._committer.hold_new_requests()
                        self._loop.call(self._gate.resume)
                        has_resumed = True  # A pause that comes during the commit must stand.
                    return self._committer.commit(transaction, command)
            finally:
                if not has_resumed:
                    self._loop.call(self._gate.resume)

    def on_group_failed(self, group: TrainerGroup) -> None:
        """Drops the transaction that the group's trainer may have opened, and will never end."""
        with self.lock:
            transaction = self._open
            if transaction and (transaction.may_have_used(group) or not transaction.transports):
                self._drop(transaction, f"the group {group.name!r} failed")

    def on_group_left(self, group: TrainerGroup) -> None:
        """Shortens the deadline, since nothing tells any more whether the group's trainer lives."""
        if not self._open:  # Checked with no lock, as in `fail`.
            return
        with self.lock:
            if self._open and group in self._open.transports:
                self._restart_timer(self._open)

    @contextmanager
    def _working_on(self, transaction: Transaction) -> Iterator[None]:
        """Shows a transaction as pending, and lets it be withdrawn, though it is not open."""
        self._under_way.append(transaction)
        try:
            yield
        finally:
            self._under_way.remove(transaction)

    def _mark_withdrawn(self, label: str | None) -> bool:
        """Makes the commits that are on their way fail. Returns whether there are any."""
        found = [t for t in self._under_way[:] if t is not self._open and t.is_pending(label)]
        for transaction in found:
            transaction.is_withdrawn = True
        return bool(found)

    def _transport(self, action: UpdateWeights) -> Transport:
        source = action.source
        if not isinstance(source, Broadcast):
            return "tensors" if isinstance(source, Payload) else "files"
        if group := self._groups.get(source.group):
            return group
        reason = f"there is no group {source.group!r}: it must join first"
        self.fail(reason)
        raise RefusedError(reason)

    def _replaced_version_id(self, action: UpdateWeights, command: Command) -> str | None:
        """The version that must still be active, for a restore that yields to trainers."""
        if not isinstance(action.source, Restore):
            return None
        if action.source.replaces and command.has_stale_weights:
            return self._registry.active.id  # The caller has named another replica's version.
        return action.source.replaces

    def _must_yield(self, replaced_id: str | None) -> bool:
        """Whether a trainer has come first, for a restore that names the version it replaces."""
        if replaced_id is None:
            return False
        return self._open is not None or self._registry.active.id != replaced_id

    def _enclosing_transaction(
        self, action: UpdateWeights, transport: Transport
    ) -> Transaction | None:
        """The transaction, open or dropped, to which a new call belongs."""
        if self._open:
            return self._open
        if isinstance(action.source, Restore):  # It has all tensors, and so is the rest of nothing.
            return None
        if self._dropped and self._dropped.may_have_used(transport):
            return self._dropped
        return None

    def _receive_call(
        self, transaction: Transaction, call: StagedCall, transport: Transport
    ) -> None:
        """Receives with no lock held, and adds the call. Any error fails the whole transaction.

        Even a call that is bound to fail receives first, or its trainer would hang in a broadcast.
        """
        try:
            self._receiver.receive(call.action.source, transport, call.staging)
            if call.action.refusal:
                raise RefusedError(call.action.refusal, "conflict")
            with self.lock:
                if transaction.error:
                    raise _dropped_error(transaction)
                transaction.calls.append(call)
                if transaction is self._open:
                    transaction.pending = Pending(transaction.label, "staged")
                transaction.staged()  # Tied tensors must agree.
        except Exception as error:
            with self.lock:
                self._receiver.release([call.staging])
                is_only_loss = not (transaction.calls or transaction.error)
                self._fail(transaction, first_line(error))
                if is_only_loss and transaction.num_receiving == 1:
                    self._forget_restores(transaction)
            raise
        finally:
            with self.lock:
                transaction.num_receiving -= 1
                if transaction is self._open:
                    self.staged_label = transaction.label
                    self._restart_timer(transaction)

    def _enter_scope(self, scope: Scope) -> Transaction:
        """Opens a transaction, or joins the open one.

        A failed one makes way for a new attempt: a begin, or a second pause.
        """
        current = self._open
        if not current or (current.error and (scope == "begin" or scope in current.scopes)):
            self._close()
            current = self._open = Transaction(scopes=current.scopes if current else set())
        current.scopes.add(scope)
        try:
            self._registry.open_transaction_file.parent.mkdir(parents=True, exist_ok=True)
            self._registry.open_transaction_file.touch()
        except OSError as error:  # A full disk must not prevent a pause.
            log.warning("A restart would forget the open transaction: %s", first_line(error))
        return current

    def _transaction_of(self, scope: Scope) -> Transaction | None:
        """The transaction that ending this scope concerns. Either scope ends a dropped one."""
        if self._open:
            return self._open if scope in self._open.scopes else None
        return self._dropped

    def _leave_scope(self, transaction: Transaction, scope: Scope) -> bool:
        """Returns whether the transaction is now to be committed. Raises if it has failed."""
        if transaction.num_receiving:
            self._fail(transaction, "it was ended while a call was still receiving")
        transaction.scopes.discard(scope)
        if not transaction.scopes:
            self._close()
        if transaction.error and transaction.transports:
            raise _dropped_error(transaction)
        return not transaction.scopes and bool(transaction.calls)

    def _close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._open = None
        self._dropped = None
        self._timer = None
        self.staged_label = None
        self._registry.open_transaction_file.unlink(missing_ok=True)

    def _fail(self, transaction: Transaction, reason: str) -> None:
        """Frees what a transaction has staged. It stays open, and keeps its first error."""
        if not transaction.error:
            transaction.error = reason
            self._target.metrics.failures.inc()
        self._receiver.release(transaction.stagings)
        transaction.calls = []
        transaction.pending = None
        self.staged_label = None

    def _forget_restores(self, transaction: Transaction) -> None:
        """Lets a failed transaction end with no error, if no trainer has to learn of it."""
        if transaction.has_only_restores:
            transaction.transports.clear()

    def _drop(self, transaction: Transaction, reason: str) -> None:
        """Fails the open transaction, and ends it in its trainer's place."""
        log.error("Dropping the weight update, and serving as before: %s", reason)
        self._fail(transaction, reason)
        if transaction.transports:  # A trainer may have several groups, such as one for each stage.
            transaction.transports.update(list(self._groups.values()))
        else:
            transaction.transports.add("unknown")
        self._dropped = transaction
        self._open = None
        if "pause" in transaction.scopes:
            self._loop.call(self._gate.resume)
        transaction.scopes.clear()

    def _restart_timer(self, transaction: Transaction) -> None:
        """Sets the deadline by which the open transaction's next call must come."""
        seconds = self._timeout_seconds
        circumstance = ""
        groups = {each for each in transaction.transports if isinstance(each, TrainerGroup)}
        if groups and groups.isdisjoint(list(self._groups.values())):
            seconds = min(_GROUPLESS_TIMEOUT_SECONDS, seconds / 2)
            circumstance = " after its group was destroyed"

        def expire() -> None:
            with self.lock:
                # A timer that was cancelled may already have been waiting for the lock.
                is_current = timer is self._timer and transaction is self._open
                if is_current and not transaction.num_receiving:
                    self._drop(transaction, f"no call came for {seconds:g} s{circumstance}")

        if self._timer:
            self._timer.cancel()
        if transaction.scopes == {"pause"} and not transaction.transports:
            self._timer = None  # A pause in which nothing was sent has no deadline.
            return
        timer = self._timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()


def _dropped_error(transaction: Transaction) -> RefusedError:
    return RefusedError(
        f"the whole update was dropped, and the weights are as before ({transaction.error}): "
        "end it or continue, then send all of it again"
    )
