"""Weight updates: stage, verify, commit between two steps, and only then report success."""

import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from appliance.config.errors import first_line
from appliance.distributed.worker_links import answers
from appliance.kernels.download import Fence
from appliance.protocol.commands import Command, RefusedError
from appliance.protocol.weights import (
    Broadcast,
    Continue,
    Files,
    PauseMode,
    Payload,
    Restore,
    UpdateWeights,
    Version,
)
from appliance.protocol.workers import ReceiveParts
from appliance.runner.sleep import ReleasableMemory
from appliance.scheduler.scheduler import Scheduler
from appliance.telemetry.metrics import WeightMetrics
from appliance.weight_sync.checksum import checksum
from appliance.weight_sync.files import names_in, read_files
from appliance.weight_sync.groups import Group
from appliance.weight_sync.loop_calls import LoopCalls
from appliance.weight_sync.pickles import open_on, read_pickle
from appliance.weight_sync.registry import WeightRegistry
from appliance.weight_sync.staging import Staged, Staging
from appliance.weight_sync.transaction import Opener, Sender, Transaction

log = logging.getLogger(__name__)
_TRAINER_FIRST = "a trainer has an update open"
_CANNOT_FINISH = (
    "running requests cannot finish while generation is paused or memory is released: "
    "abort them, or let them go on in place"
)
_PARTING_SECONDS = 10  # For a trainer that has destroyed its groups to end what it began.


@dataclass(frozen=True, kw_only=True)
class UpdateTarget:
    """The parts of an engine that a weight update works on."""

    registry: WeightRegistry
    scheduler: Scheduler
    kv_pool: torch.Tensor  # An update is staged in pages that it borrows from here.
    memory: ReleasableMemory
    max_request_tokens: int
    metrics: WeightMetrics


class Updates:
    """Each call has a thread. They receive side by side, and take `lock` for all else."""

    def __init__(
        self,
        target: UpdateTarget,
        loop: LoopCalls,
        groups: dict[str, Group],
        seconds: float,
    ) -> None:
        self.lock = threading.RLock()
        self.staged_label: str | None = None
        self._target = target
        self._registry = target.registry
        self._loop = loop
        self._gate = target.scheduler.gate
        self._groups = groups
        self._seconds = seconds
        self._deadline: threading.Timer | None = None
        self._open: Transaction | None = None
        # After we have dropped a transaction, the rest of its calls must not be taken singly.
        self._dropped: Transaction | None = None
        if self._registry.unfinished.exists():
            self._dropped = Transaction(senders={"anyone"}, error="the engine restarted")

    @property
    def staged(self) -> dict[str, Staged]:
        return self._open.staged if self._open else {}

    def update(self, order: UpdateWeights, command: Command) -> Version | None:
        sender = self._sender(order)
        staging = self._registry.whole.new_staging(self._target.kv_pool, isinstance(sender, Group))
        replaces = order.source.replaces if isinstance(order.source, Restore) else None
        if (
            replaces and command.has_stale_weights
        ):  # The caller has named another replica's version.
            replaces = self._registry.active.id
        with self.lock:
            if self._must_yield(replaces):
                raise RefusedError(_TRAINER_FIRST, "conflict")
            dropped = self._dropped if self._dropped and self._dropped.involves(sender) else None
            if isinstance(order.source, Restore):  # It is whole, and so the rest of nothing.
                dropped = None
            transaction = self._open or dropped or Transaction()
            transaction.senders.add(sender)
            transaction.receiving += 1
            is_alone = transaction is not self._open and not dropped
        try:
            self._receive(order, sender, staging)
            if order.refusal:
                raise RefusedError(order.refusal, "conflict")
            with self.lock:
                if transaction.error:
                    raise _dropped(transaction)
                transaction.calls.append((order, staging))
                _ = transaction.staged  # Tied tensors must agree.
        except Exception as error:
            with self.lock:
                self._give_back([staging])
                self._fail(transaction, first_line(error))
            raise
        finally:
            with self.lock:
                transaction.receiving -= 1
                if transaction is self._open:
                    self.staged_label = transaction.label
                    self._restart_deadline(transaction)
        with self.lock:
            if self._must_yield(replaces):
                self._give_back([staging])
                raise RefusedError(_TRAINER_FIRST, "conflict")
            return self._commit(transaction, command) if is_alone else None

    def fail(self, reason: str) -> None:
        if not self._open:  # A lone update may hold the lock until its deadline.
            return
        with self.lock:
            if (transaction := self._open) and not transaction.error:
                transaction.senders.add("anyone")
                self._fail(transaction, reason)
                self._restart_deadline(transaction)

    def begin(self) -> None:
        with self.lock:
            if self._open and "begin" in self._open.openers and not self._open.error:
                raise RefusedError("an update has begun already: end it first", "conflict")
            self._restart_deadline(self._enter("begin"))

    def pause(self, mode: PauseMode) -> None:
        # First, since the lock's holder may be an update that waits for the running requests.
        self._loop.call(partial(self._gate.pause, mode))
        with self.lock:
            if not self._gate.is_paused:  # The lock's holder was a continue.
                self._loop.call(partial(self._gate.pause, mode))
            self._enter("pause")

    def leave(self, opener: Opener, command: Command) -> Version | None:
        with self.lock:
            transaction, version = self._open or self._dropped, None
            must_resume = opener == "pause"
            is_ours = transaction and (opener in transaction.openers or not self._open)
            try:
                if not (transaction and is_ours):
                    if opener == "begin":
                        raise RefusedError("no update has begun", "conflict")
                    return None
                if transaction.receiving:
                    self._fail(transaction, "it was ended while a call was still receiving")
                transaction.openers.discard(opener)
                if not transaction.openers:
                    self._close()
                if transaction.error and transaction.senders:
                    raise _dropped(transaction)
                if not transaction.openers and transaction.calls:
                    if must_resume and transaction.running == "wait":
                        # The paused requests must run to finish, while the new ones go on waiting.
                        self._loop.call(partial(self._gate.hold, "update"))
                        self._loop.call(self._gate.resume)
                        must_resume = False
                    version = self._commit(transaction, command)
            finally:
                if must_resume:
                    self._loop.call(self._gate.resume)
            return version

    def group_failed(self, group: Group) -> None:
        """Its trainer will never continue what it paused."""
        with self.lock:
            if (transaction := self._open) and (
                transaction.involves(group) or not transaction.senders
            ):
                self._abandon(transaction, f"the group {group.name!r} failed")

    def group_left(self, group: Group) -> None:
        """Nothing tells us any more whether its trainer lives."""
        if not self._open:
            return
        with self.lock:
            if self._open and group in self._open.senders:
                self._restart_deadline(self._open)

    def _must_yield(self, replaces: str | None) -> bool:
        """Whether a trainer has come first, for a restore that names the version it replaces."""
        if replaces is None:
            return False
        return self._open is not None or self._registry.active.id != replaces

    def _sender(self, order: UpdateWeights) -> Sender:
        if not isinstance(source := order.source, Broadcast):
            return "tensors" if isinstance(source, Payload) else "files"
        if source.group in self._groups:
            return self._groups[source.group]
        error = RefusedError(f"there is no group {source.group!r}: it must join first")
        self.fail(str(error))
        raise error

    def _receive(self, order: UpdateWeights, sender: Sender, staging: Staging) -> None:
        def make_room(names: list[str]) -> None:
            staging.borrow(self._loop.call(partial(self._lend, staging.pages_for(names))))
            self._registry.whole.open(staging)

        tensors: Iterable[tuple[str, torch.Tensor]] = ()
        match order.source:
            case Broadcast() as call:
                assert isinstance(sender, Group)
                make_room(call.names)
                most = 16 * sum(tensor.nbytes for tensor in self._registry.shapes.values())
                others = self._registry.whole.workers.start_all(
                    ReceiveParts(staging.number, call, most)
                )
                try:
                    sender.receive(call, most, staging.put)
                finally:
                    wait(others)  # They may be writing to its pages.
                answers(others)
            case Payload(path, pickled=True):
                opener = partial(open_on, self._target.kv_pool.device)
                opened = read_pickle(Path(path).read_bytes(), opener)
                make_room([name for name, _ in opened])
                staging.put_all(opened)
                # Closing a handle waits for the device, and nobody need wait for that.
                threading.Thread(target=opened.clear, daemon=True).start()
            case Payload(path):
                make_room(names_in([path]))
                tensors = read_files([path], self._registry.weights.table_name)
            case Files(_, paths):
                make_room(names_in(paths))
                tensors = read_files(paths, self._registry.weights.table_name)
            case Restore(version):
                make_room(list(self._registry.shapes))
                tensors = self._registry.read(version)
        for name, tensor in tensors:
            staging.put(name, tensor)
        if isinstance(order.source, Restore):
            found = checksum({name: staged.checksum for name, staged in staging.tensors.items()})
            if order.source.version.checksum not in (None, found):
                raise RefusedError("its files have changed since it was made")

    def _lend(self, num_pages: int) -> list[int]:
        """Runs on the engine's loop. A sleeping engine's KV pool may be gone."""
        if self._gate.is_asleep:
            return []
        return self._target.scheduler.kv.lend(num_pages, self._target.max_request_tokens)

    def _commit(self, transaction: Transaction, command: Command) -> Version:
        registry, staged = self._registry, transaction.staged
        scheduler, last = self._target.scheduler, transaction.calls[-1][0]
        running = transaction.running or ("in_place" if self._gate.is_stopped else "wait")
        if not staged and running != "abort":
            running = "in_place"

        def is_due() -> bool:
            return running != "wait" or scheduler.is_drained or self._gate.is_stopped

        def commit() -> None:
            if running == "wait" and not scheduler.is_drained:
                raise RefusedError(_CANNOT_FINISH, "conflict")
            registry.files.replace_latest(version)  # First: it is all that can fail.
            started = time.monotonic()
            registry.commit(version, staged, [staging for _, staging in transaction.calls])
            Fence(self._target.kv_pool.device).wait()
            self._gate.change_weights(running, is_same=not staged)
            self._target.metrics.committed(time.monotonic() - started)

        try:
            if "weights" in self._target.memory.released:
                raise RefusedError("the weights' memory is released: resume it first", "conflict")
            if command.has_stale_weights and len(staged) < len(registry.shapes):
                raise RefusedError("it lacks the newest weights: send a whole update", "conflict")
            if isinstance(last.source, Restore):
                registry.sums({})
                version = last.source.version
            else:
                version = registry.draft(
                    transaction.label, transaction.source, transaction.layers, staged, command.nonce
                )
            registry.files.keep_latest()
            if running == "wait":
                self._loop.call(partial(self._gate.hold, "update"))
            self._loop.call(commit, is_due, self._seconds)
            keeps_pause = any(order.then_pause for order, _ in transaction.calls)
            if keeps_pause and not isinstance(command.action, Continue):
                self.pause("in_place")
        except Exception as error:
            self._count_failure()
            if isinstance(error, TimeoutError):
                raise RefusedError(
                    f"requests were still running after {self._seconds:g} s: "
                    "abort them, or let them go on in place",
                    "late",
                ) from None
            raise
        finally:
            self._give_back(staging for _, staging in transaction.calls)
            if transaction.running == "wait" or running == "wait":
                self._loop.call(partial(self._gate.release, "update"))
        log.info("Serving the weight version %r, from %s", version.label, version.source)
        registry.prune()
        return version

    def _enter(self, opener: Opener) -> Transaction:
        if not self._open or (self._open.error and opener in {"begin", *self._open.openers}):
            openers = self._open.openers if self._open else set()
            self._close()
            self._open = Transaction(openers)
        self._open.openers.add(opener)
        try:
            self._registry.unfinished.parent.mkdir(exist_ok=True)
            self._registry.unfinished.touch()
        except OSError as error:  # A full disk must not prevent a pause.
            log.warning("A restart would forget the open transaction: %s", first_line(error))
        return self._open

    def _close(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._open = self._dropped = self._deadline = self.staged_label = None
        self._registry.unfinished.unlink(missing_ok=True)

    def _fail(self, transaction: Transaction, reason: str) -> None:
        if not transaction.error:
            transaction.error = reason
            self._count_failure()
        self._give_back(staging for _, staging in transaction.calls)
        transaction.calls, self.staged_label = [], None

    def _abandon(self, transaction: Transaction, reason: str) -> None:
        log.error("Dropping the weight update, and serving as before: %s", reason)
        self._fail(transaction, reason)
        transaction.senders |= {*self._groups.values()} if transaction.senders else {"anyone"}
        self._open, self._dropped = None, transaction
        if "pause" in transaction.openers:
            self._loop.call(self._gate.resume)
        transaction.openers.clear()

    def _restart_deadline(self, transaction: Transaction) -> None:
        seconds, since = self._seconds, ""
        groups = {sender for sender in transaction.senders if isinstance(sender, Group)}
        if groups and groups.isdisjoint(self._groups.copy().values()):
            seconds, since = min(_PARTING_SECONDS, seconds / 2), " after its group was destroyed"

        def expire() -> None:
            with self.lock:
                if (
                    timer is self._deadline
                    and transaction is self._open
                    and not transaction.receiving
                ):
                    self._abandon(transaction, f"no call came for {seconds:g} s{since}")

        if self._deadline:
            self._deadline.cancel()
        timer = self._deadline = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()

    def _give_back(self, stagings: Iterable[Staging]) -> None:
        pages: list[int] = []
        self._registry.whole.drop(stagings := list(stagings))
        for staging in stagings:
            pages, staging.pages = pages + staging.pages, []
        if pages:
            Fence(self._target.kv_pool.device).wait()
            self._loop.post(partial(self._target.scheduler.kv.take_back, pages))

    def _count_failure(self) -> None:
        self._target.metrics.failures.inc()


def _dropped(transaction: Transaction) -> RefusedError:
    return RefusedError(
        f"the whole update was dropped, and the weights are as before ({transaction.error}): "
        "end it or continue, then send all of it again"
    )
