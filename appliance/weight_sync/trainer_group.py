"""One rank's membership of a trainer's process group, with a deadline on all that it does."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from appliance.config.errors import first_line
from appliance.protocol.commands import RefusedError
from appliance.protocol.weights import Broadcast, GroupState, JoinGroup
from appliance.weight_sync.member import GroupMember
from appliance.weight_sync.member_process import SubprocessMember
from appliance.weight_sync.wire import FLATTENED_BUCKET, byte_count, parse_dtype, unpack

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25  # Between two pings of the trainer, and two looks at whether the group ended.
_START_SECONDS = 60  # For a subprocess to import torch.
_Member = GroupMember | SubprocessMember


class _Task(NamedTuple):
    """Something for the group's thread to do."""

    work: Callable[[_Member], Any]
    result: Future[Any]


class TrainerGroup:
    """A process group in which a trainer broadcasts weights.

    Torch's calls can block for ever, so a thread of the group's own makes them. If a deadline
    passes, the group fails and that thread is left behind.
    """

    def __init__(
        self,
        options: JoinGroup,
        device: torch.device,
        on_failure: Callable[["TrainerGroup"], None] | None = None,
    ) -> None:
        """`on_failure` is called, in a new thread, if the group fails after it has joined."""
        self.name = options.name
        self.state = GroupState("joining")
        self._options = options
        self._device = device
        self._on_failure = on_failure
        self._member: _Member | None = None  # The group's thread makes it.
        self._tasks: queue.SimpleQueue[_Task] = queue.SimpleQueue()
        self._closed = threading.Event()
        self._receive_lock = threading.Lock()  # Broadcasts have no names, so calls must not mix.

    def join(self) -> None:
        threading.Thread(target=self._run_thread, daemon=True).start()
        self._call(lambda member: None, "starting", _START_SECONDS)
        self._call(lambda member: member.join(), "joining", self._options.timeout_seconds)
        self.state = GroupState("ready")

    def receive(
        self, broadcast: Broadcast, max_bytes: int, put: Callable[[str, Tensor], None]
    ) -> None:
        """Receives the announced tensors, and passes each to `put`.

        If `put` refuses one, the rest are still received, so that the trainer does not hang.
        """
        with self._receive_lock:
            if self.state.status != "ready":
                raise RefusedError(f"the group {self.name!r} is {self.state.status}")
            try:
                dtypes, sizes = _dtypes_and_sizes(broadcast, max_bytes)
            except RefusedError as error:  # What it sends now would be taken for its next call.
                raise self.fail(f"its broadcasts cannot be received, as {error}") from None
            if broadcast.format == FLATTENED_BUCKET and sizes:
                buffers = iter(self._receive_bytes(sum(sizes)).split_with_sizes(sizes))
            else:
                buffers = map(self._receive_bytes, sizes)  # Lazily, so that one is held at a time.

            first_error: Exception | None = None
            tensors = zip(broadcast.names, dtypes, broadcast.shapes, buffers, strict=True)
            for name, dtype, shape, buffer in tensors:
                if first_error:
                    continue
                try:
                    put(name, unpack(buffer, dtype, shape))
                except (RefusedError, RuntimeError) as error:
                    first_error = error
            if first_error:
                raise first_error

    def fail(self, reason: str, *, is_timeout: bool = False) -> RefusedError:
        """Closes the group as failed, unless it is closed. Returns the error for the caller."""
        message = f"the group {self.name!r} failed: {reason}"
        error = RefusedError(message, "late" if is_timeout else "bad")
        if self._closed.is_set():
            return error
        was_ready = self.state.status == "ready"
        self.state = GroupState("failed", reason)
        self.close()
        log.error("%s", error)
        if was_ready and self._on_failure:  # It takes the updater's lock, which may be held long.
            threading.Thread(target=self._on_failure, args=[self], daemon=True).start()
        return error

    def close(self) -> None:
        self._closed.set()
        if self._member:  # NCCL's abort may block.
            threading.Thread(target=self._member.close, daemon=True).start()

    def _receive_bytes(self, num_bytes: int) -> Tensor:
        work = partial(_receive_and_synchronize, num_bytes)
        data: Tensor = self._call(work, "receiving", self._options.timeout_seconds)
        return data

    def _call(self, work: Callable[[_Member], Any], activity: str, timeout_seconds: float) -> Any:
        """Has the group's thread do `work`. An error or a timeout fails the group."""
        result: Future[Any] = Future()
        self._tasks.put(_Task(work, result))
        num_polls = max(round(timeout_seconds / _POLL_SECONDS), 1)
        for _ in range(num_polls):
            try:
                return result.result(_POLL_SECONDS)
            except TimeoutError:
                if self._closed.is_set():
                    raise RefusedError(f"the group {self.name!r} ended while {activity}") from None
            except (RuntimeError, OSError) as error:
                is_timeout = any(word in str(error).lower() for word in ("timed out", "timeout"))
                reason = f"while {activity}, {first_line(error)[:200]}"
                raise self.fail(reason, is_timeout=is_timeout) from None
        raise self.fail(f"{activity} took more than {timeout_seconds:g} s", is_timeout=True)

    def _run_thread(self) -> None:
        is_nccl = self._options.backend == "nccl"
        member: _Member
        if is_nccl:
            member = self._member = GroupMember(self._options, self._device)
            torch.cuda.set_device(self._device)
        else:
            member = self._member = SubprocessMember(self._options)
        with torch.cuda.stream(torch.cuda.Stream()) if is_nccl else nullcontext():
            while not self._closed.is_set():
                self._run_next_task(member)
        member.close()

    def _run_next_task(self, member: _Member) -> None:
        """Runs one task. If none comes, it checks that the trainer still lives."""
        try:
            task = self._tasks.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            self._ping(member)
            return
        try:
            task.result.set_result(task.work(member))
        except (RuntimeError, OSError) as error:
            task.result.set_exception(error)

    def _ping(self, member: _Member) -> None:
        if self.state.status != "ready":
            return
        try:
            member.ping()
        except (RuntimeError, OSError):
            self.fail("its trainer has gone")


def _receive_and_synchronize(num_bytes: int, member: _Member) -> Tensor:
    data = member.receive(num_bytes)
    if data.is_cuda:  # Another thread reads it, on another stream.
        torch.cuda.current_stream().synchronize()
    return data


def _dtypes_and_sizes(broadcast: Broadcast, max_bytes: int) -> tuple[list[torch.dtype], list[int]]:
    """Checks a trainer's announcement, and returns each tensor's dtype and number of bytes."""
    if broadcast.format not in (None, FLATTENED_BUCKET):
        raise RefusedError(f"load_format must be null or {FLATTENED_BUCKET!r}")
    if not len(broadcast.names) == len(broadcast.dtypes) == len(broadcast.shapes):
        raise RefusedError("names, dtypes and shapes differ in length")
    dtypes = [parse_dtype(name) for name in broadcast.dtypes]
    sizes = list(map(byte_count, dtypes, broadcast.shapes))
    if sum(sizes) > max_bytes:
        raise RefusedError("they are far larger than the model")
    return dtypes, sizes
